//! Generates the types of `shared.proto`.

const PROTO: &str = "../wire/proto";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PROTO}");
    let files = protox::compile(["podpick/v1/shared.proto"], [PROTO])?;
    Ok(prost_build::Config::new().extern_path(".podpick.v1", "::podpick_wire::proto").compile_fds(files)?)
}
