# The controller. From the top of the repository: docker build -f deploy/Dockerfile -t podpick .
FROM rust:1.95-slim-bookworm AS build
RUN rustup target add wasm32-unknown-unknown
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package podpick

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/podpick /usr/local/bin/
USER 65532:65532
EXPOSE 9002 9090
ENTRYPOINT ["podpick"]
