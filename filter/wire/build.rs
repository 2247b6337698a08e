//! Generates the message types from `proto/`.

const PROTO: &str = "proto";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PROTO}");
    let files = protox::compile(["podpick/v1/stream.proto"], [PROTO])?;
    // Ordered maps give equal states equal bytes, and so equal versions.
    Ok(prost_build::Config::new().btree_map(["."]).compile_fds(files)?)
}
