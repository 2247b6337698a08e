//! `podpick render`: configuration for the proxies that podpick runs in.

pub mod envoy;

use std::io::IsTerminal;
use std::path::Path;

use anyhow::{Context, bail};
use podpick_wire::config::PluginConfig;
use serde_json::Value;

use crate::commands::emit;
use crate::{document, module};

#[derive(clap::Subcommand)]
pub enum What {
    /// A bootstrap file for a plain Envoy beside `podpick controller`
    Envoy(envoy::Args),
    /// The wasm module itself
    Module,
}

pub fn print(what: What) -> anyhow::Result<()> {
    match what {
        What::Envoy(args) => emit(args.into_bootstrap()?.to_yaml()),
        What::Module if std::io::stdout().is_terminal() => {
            bail!("the module is binary: add `> podpick.wasm`")
        }
        What::Module => emit(module::WASM),
    }
}

fn read_config(path: Option<&Path>) -> anyhow::Result<PluginConfig> {
    let Some(path) = path else { return Ok(PluginConfig::default()) };
    document::plugin_config(&document::read(path)?, false).with_context(|| path.display().to_string())
}

/// plugin_config as JSON, with only the keys that differ from their defaults.
pub fn compact_config(config: &PluginConfig) -> String {
    fn prune(value: &mut Value, default: &Value) {
        if let Value::Object(members) = value {
            members.retain(|key, member| default.get(key) != Some(member));
            members.iter_mut().for_each(|(key, member)| prune(member, &default[key]));
        }
    }
    let mut value = serde_json::json!(config);
    prune(&mut value, &serde_json::json!(PluginConfig::default()));
    value.to_string()
}

/// Any text as a YAML scalar.
fn quoted(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii() && !c.is_ascii_control()) {
        format!("'{}'", text.replace('\'', "''"))
    } else {
        Value::from(text).to_string()
    }
}

/// Replaces each `${name}` in `template`. Values are never searched for more names.
fn fill(template: &str, values: &[(&str, String)]) -> String {
    let mut parts = template.split("${");
    let mut filled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (name, rest) = part.split_once('}').expect("a template closes its braces");
        filled += &values.iter().find(|(known, _)| *known == name).expect("a template uses known names").1;
        filled += rest;
    }
    filled
}
