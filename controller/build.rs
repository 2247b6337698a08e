//! Generates the server side of the state stream. Its messages are podpick-wire's.

const PROTO: &str = "../filter/wire/proto";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PROTO}");
    let files = protox::compile(["podpick/v1/stream.proto"], [PROTO])?;
    let generator = tonic_prost_build::configure().build_client(false).build_transport(false);
    Ok(generator.extern_path(".podpick.v1", "::podpick_wire::proto").compile_fds(files)?)
}
