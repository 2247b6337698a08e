//! The filter of `tests/floor`, in podpick's place.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Context;
use podpick_harness::envoy::{filters, remove_gate};
use serde_json::{Value, json};

/// `make bench` builds them.
const WASM: &str = "target/floor/wasm32-unknown-unknown/module/podpick_floor.wasm";
const NATIVE: &str = "target/floor/module/libpodpick_floor.so";

/// Changes a bootstrap that was rendered for podpick. `words` are those that the floor filter knows.
pub fn replace_podpick(bootstrap: &mut Value, hosts: &[SocketAddr], words: &str) -> anyhow::Result<()> {
    let text = hosts.iter().fold(words.to_owned(), |text, host| format!("{text} {host}"));
    remove_gate(bootstrap);
    load_floor(&mut filters(bootstrap)[0]["typed_config"], &text)
}

/// Puts a module that does nothing in the gate's place. podpick's filter then knows that it has no gate.
pub fn add_empty_gate(bootstrap: &mut Value) -> anyhow::Result<()> {
    let router = filters(bootstrap).last_mut().context("there is no router")?;
    load_floor(&mut router["typed_config"]["upstream_http_filters"][0]["typed_config"], "idle")
}

fn load_floor(filter: &mut Value, text: &str) -> anyhow::Result<()> {
    if let Some(wasm) = filter.get_mut("config") {
        wasm["configuration"]["value"] = text.into();
        wasm["vm_config"]["code"] = file(WASM)?;
    } else {
        filter["filter_config"]["value"] = text.into();
        filter["dynamic_module_config"]["module"] = file(NATIVE)?;
    }
    Ok(())
}

fn file(path: &str) -> anyhow::Result<Value> {
    let path = Path::new(path).canonicalize().with_context(|| format!("{path}: run make bench-tools"))?;
    Ok(json!({"local": {"filename": path}}))
}
