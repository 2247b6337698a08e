//! Generates the message types from `proto/`.

const PROTO: &str = "proto";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PROTO}");
    let files = protox::compile(["podpick/v1/stream.proto"], [PROTO])?;
    let for_status = r#"#[derive(serde::Deserialize, serde::Serialize)] #[serde(rename_all = "camelCase")]"#;
    let mut generator = prost_build::Config::new();
    // Ordered maps give equal states equal bytes, and so equal versions.
    generator.btree_map(["."]);
    for name in ["EndpointState", "Ranked", "CostTerm"] {
        generator.type_attribute(name, for_status);
    }
    Ok(generator.compile_fds(files)?)
}
