//! `podpick render`: configuration for the proxies that podpick runs in.

pub mod envoy;
mod gateway;
pub mod memory;
mod reference;
pub mod tls;

use std::io::IsTerminal;
use std::path::Path;

use anyhow::{Context, bail};
use podpick_wire::config::PluginConfig;
use serde_json::Value;

use crate::commands::emit;
use crate::document;
use crate::module::Module;

#[derive(clap::Subcommand)]
pub enum What {
    /// A bootstrap file for a plain Envoy beside `podpick controller`
    Envoy(envoy::Args),
    /// An EnvoyFilter that puts podpick in place of the EPP on an Istio Gateway
    Istio(gateway::IstioArgs),
    /// The policies that put podpick on an HTTPRoute of Envoy Gateway
    EnvoyGateway(gateway::EnvoyGatewayArgs),
    /// The filter itself
    Module {
        /// The build of it
        #[arg(long, default_value = "wasm")]
        module: Module,
    },
    /// The JSON Schema of a kind of file
    Schema { kind: reference::Kind },
    /// Every key of every kind of file, as Markdown
    Reference,
}

pub fn print(what: What) -> anyhow::Result<()> {
    match what {
        What::Envoy(args) => emit(args.into_bootstrap()?.to_yaml()),
        What::Module { module } if std::io::stdout().is_terminal() => {
            bail!("the module is binary: add `> {}`", module.file_name())
        }
        What::Module { module } => emit(module.bytes()?),
        What::Istio(args) => emit(args.to_yaml()?),
        What::EnvoyGateway(args) => emit(args.to_yaml()?),
        What::Schema { kind } => emit(format!("{:#}\n", reference::schema(kind))),
        What::Reference => emit(reference::markdown()),
    }
}

/// The file's plugin_config. `defaults` has the command's own values for keys that the file leaves out.
fn read_config(path: Option<&Path>, defaults: &Value) -> anyhow::Result<PluginConfig> {
    let Some(path) = path else { return document::plugin_config("{}", defaults) };
    document::plugin_config(&document::read(path)?, defaults).with_context(|| path.display().to_string())
}

/// plugin_config as JSON, with only the keys that differ from their defaults.
pub fn compact_config(config: &PluginConfig) -> String {
    let (mut value, defaults) = (serde_json::json!(config), serde_json::json!(PluginConfig::default()));
    if let Value::Object(members) = &mut value {
        members.retain(|key, member| defaults[key] != *member);
    }
    value.to_string()
}

/// Any text as a YAML scalar.
fn quoted(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii() && !c.is_ascii_control()) {
        format!("'{}'", text.replace('\'', "''"))
    } else {
        flow(&text.into())
    }
}

/// JSON that is YAML too. YAML bars some characters that JSON allows, and takes others for line breaks.
fn flow(value: &Value) -> String {
    let escape =
        |c: char| if matches!(c, ' '..='~') { c.to_string() } else { format!("\\U{:08x}", u32::from(c)) };
    value.to_string().chars().map(escape).collect()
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
