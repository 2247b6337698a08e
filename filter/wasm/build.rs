//! Generates the types of `vms.proto`.

const PROTO: &str = "../wire/proto";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PROTO}");
    let files = protox::compile(["podpick/v1/vms.proto"], [PROTO])?;
    Ok(prost_build::Config::new()
        .extern_path(".podpick.shared", "::podpick_core::shared")
        .compile_fds(files)?)
}
