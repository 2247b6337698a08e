//! What each part of podpick's Envoy configuration costs. Most are too small to be timed, so instructions are counted.

use podpick_harness::empty_ext_proc::{self, Callers};
use podpick_harness::{free_address, pods_with};
use podpick_sim::Options;

use super::instructions;
use super::load::CASES;
use crate::contenders::{Kind, Programs, Variant};

const BUFFER_KEYS: &[&str] = &["request_body_buffer_limit", "per_connection_buffer_limit_bytes"];
const GUARD_KEYS: &[&str] =
    &["early_header_mutation_extensions", "request_headers_to_remove", "overload_manager"];

pub async fn run(programs: &Programs) -> anyhow::Result<()> {
    let pods = pods_with(8, Options { hollow: true, ..Options::default() });
    // Envoy does the same work for a gRPC server that turns its spans down.
    let collector = free_address();
    tokio::spawn(empty_ext_proc::serve(collector, Callers::PlainEnvoy));
    let folder = tempfile::tempdir()?;
    let config = folder.path().join("config.yaml");
    std::fs::write(&config, "annotations: true")?;

    let without = |without_keys| Variant { without_keys, ..Variant::default() };
    let doing = |floor_words| Variant { floor_words, ..Variant::default() };
    let with = |flag: String| Variant { flags: vec![flag], ..Variant::default() };
    let of_envoy = vec![
        ("without retries", without(&["retry_policy"])),
        ("without large buffers", without(BUFFER_KEYS)),
        ("without override_host", without(&["load_balancing_policy"])),
        ("without header removals and the heap limit", without(GUARD_KEYS)),
    ];
    let of_wasm = vec![("with properties", doing("properties")), ("with bodies fetched", doing("bodies"))];
    let of_native = [&of_wasm[..], &[("with the route matched again", doing("rematch"))]].concat();
    let of_podpick = vec![
        ("without the gate", Variant::without_gate()),
        ("with an empty filter in the gate's place", Variant { has_empty_gate: true, ..Variant::default() }),
        ("with annotations", with(format!("--config={}", config.display()))),
        ("with a JSON access log", with("--access-log".to_owned())),
        ("with a span for each request", with(format!("--otlp={collector}"))),
    ];

    println!(
        "\nThousands of instructions in Envoy's process for each request of 16 KB, with simulated pods.\n"
    );
    println!("| Contender | Change | Instructions |\n|---|---|---|");
    for (kind, variants) in [
        (Kind::Bare, of_envoy),
        (Kind::WasmHolding, of_wasm),
        (Kind::NativeHolding, of_native),
        (Kind::Wasm, of_podpick.clone()),
        (Kind::Native, of_podpick),
    ] {
        let count = async |variant| {
            let programs = Programs { variant, ..programs.clone() };
            anyhow::Ok(instructions::count(kind, &programs, &pods, &CASES[1..2]).await?[0])
        };
        let base = count(Variant::default()).await?;
        println!("| {} | | {base:.0} |", kind.name());
        for (name, variant) in variants {
            println!("| | {name} | {:+.0} |", count(variant).await? - base);
        }
    }
    Ok(())
}
