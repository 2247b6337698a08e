//! `podpick render`: configuration for the proxies that podpick runs in.

mod chart;
mod envoy;
mod reference;

use std::io::IsTerminal;

use anyhow::{Context, bail};
use podpick_common::access::{read_token, tenant_token};
use podpick_render::envoy_gateway;

use crate::output::emit;
use podpick_render::module::Module;

#[derive(clap::Subcommand)]
pub enum What {
    /// A bootstrap file for a plain Envoy beside `podpick controller`
    Envoy(envoy::Args),
    /// An EnvoyFilter that puts podpick in place of the EPP on an Istio Gateway
    Istio(podpick_istio::filter::Args),
    /// The policies that put podpick on an HTTPRoute of Envoy Gateway
    EnvoyGateway(envoy_gateway::Args),
    /// The filter itself
    Module {
        /// The build of it
        #[arg(long, default_value = "wasm")]
        module: Module,
    },
    /// The JSON Schema of a kind of file
    Schema { kind: reference::Kind },
    /// The JSON Schema of the Helm chart's values
    #[command(hide = true)]
    ChartSchema,
    /// The Helm chart's template of the EnvoyFilter's patches
    #[command(hide = true)]
    ChartPatches,
    /// The token that opens only one namespace's pools to a picker, made from $PODPICK_TOKEN
    TenantToken {
        #[arg(value_parser = podpick_render::gateway_flags::name)]
        namespace: String,
    },
    /// Completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Every key of every kind of file, as Markdown
    Reference,
}

/// `command_line` describes the whole program, for completions.
pub fn print(what: What, mut command_line: clap::Command) -> anyhow::Result<()> {
    match what {
        What::Envoy(args) => emit(args.into_bootstrap()?.to_yaml()?),
        What::Module { module } if std::io::stdout().is_terminal() => {
            bail!("the module is binary: add `> {}`", module.file_name())
        }
        What::Module { module } => emit(module.bytes()?),
        What::Istio(args) => emit(args.to_yaml()?),
        What::EnvoyGateway(args) => emit(args.to_yaml()?),
        What::Schema { kind } => emit(format!("{:#}\n", reference::schema(kind).as_value())),
        What::ChartSchema => emit(format!("{:#}\n", chart::values_schema())),
        What::ChartPatches => emit(podpick_istio::chart::patches_template()?),
        What::TenantToken { namespace } => {
            let token = read_token(None)?.context("set PODPICK_TOKEN to the controller's token")?;
            emit(tenant_token(&token, &namespace) + "\n")
        }
        What::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command_line, "podpick", &mut script);
            emit(script)
        }
        What::Reference => emit(reference::markdown()),
    }
}
