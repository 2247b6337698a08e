//! `podpick import`: the EPP's config as plugin_config, and a list of what could not come along.

mod admission;
mod epp;
mod findings;
mod scheduling;
mod sources;

use std::path::PathBuf;

use anyhow::{Context, ensure};
use podpick_common::text::one_line;
use podpick_istio::ObjectName;
use podpick_render::plugin_config;
use podpick_wire::config::PluginConfig;
use serde_json::json;

use self::epp::EppConfig;
use self::findings::Findings;
use crate::output::emit;

/// The keys of an EndpointPickerConfig that only refer to its plugins, or say nothing of routing.
const HARMLESS_KEYS: [&str; 6] = ["apiVersion", "kind", "metadata", "parser", "requestHandler", "dataLayer"];

#[derive(clap::Args)]
pub struct Args {
    /// An EndpointPickerConfig, its ConfigMap, manifests with the EPP's Deployment, or llm-d's Helm values in their order
    #[arg(value_name = "FILE", required_unless_present = "deployment", conflicts_with = "deployment")]
    files: Vec<PathBuf>,
    /// Read the config of this running EPP from the cluster
    #[arg(long, value_name = "NS/NAME")]
    deployment: Option<ObjectName>,
    /// The entry of a ConfigMap that the EPP runs with, if there are several
    #[arg(long, value_name = "NAME")]
    key: Option<String>,
    /// Write the settings for this pool alone
    #[arg(long, value_name = "NS/NAME")]
    pool: Option<String>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let epp = match &args.deployment {
        Some(name) => sources::from_cluster(name).await.with_context(|| format!("the Deployment {name}"))?,
        None => sources::from_files(&args.files, args.key.as_deref())?,
    };
    let (config, findings) = convert(&epp)?;
    let mut result = plugin_config::compact(&config);
    if let Some(pool) = args.pool {
        result = json!({"pools": {pool: result}});
    }
    // What the filter would reject must not be printed as if it were fine.
    PluginConfig::parse(result.to_string().as_bytes())
        .map_err(anyhow::Error::msg)
        .context("a value is out of podpick's range")?;
    emit(format!("{result:#}\n"))?;
    for line in findings.lines() {
        eprintln!("{}", one_line(&line));
    }
    ensure!(
        !findings.has_differences(),
        "podpick would behave differently, as the lines above say. If that will do, use the result"
    );
    Ok(())
}

fn convert(epp: &EppConfig) -> anyhow::Result<(PluginConfig, Findings)> {
    epp.check_references()?;
    let (mut config, mut findings) = (PluginConfig::default(), Findings::default());
    scheduling::carry_over(epp, &mut config, &mut findings)?;
    admission::carry_over(epp, &mut config, &mut findings);
    for key in epp.rest.keys().filter(|key| !HARMLESS_KEYS.contains(&key.as_str())) {
        findings.differs(format!("podpick does not know the key {key}"));
    }
    Ok((config, findings))
}
