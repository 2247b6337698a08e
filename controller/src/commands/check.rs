//! `podpick check`.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};

use super::emit;
use crate::admin::advice;
use crate::document;
use crate::hub::one_line;
use crate::render::compact_config;
use crate::scrape::engines;
use crate::source::{file, listed};

#[derive(clap::Args)]
pub struct Args {
    /// Print what a pools file or plugin_config was read as, in JSON
    #[arg(long)]
    print: bool,
    /// Each is told by its content
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut failed = 0;
    for path in &args.files {
        match document::read(path).and_then(|text| check(&text).with_context(|| path.display().to_string())) {
            Ok((_, Some(content))) if args.print => emit(content + "\n")?,
            Ok((summary, _)) => emit(ok(path, &summary))?,
            Err(error) => {
                eprintln!("{}", one_line(&format!("{error:#}")));
                failed += 1;
            }
        }
    }
    ensure!(failed == 0, "{failed} of {} files cannot be used", args.files.len());
    Ok(())
}

fn ok(path: &Path, summary: &str) -> String {
    one_line(&format!("{}: ok, {summary}", path.display())) + "\n"
}

/// Returns what the file is, and its content.
fn check(text: &str) -> anyhow::Result<(String, Option<String>)> {
    let document: Value = document::parse(text)?;
    ensure!(!document.is_null(), "line 1: the file is empty");
    ensure!(
        document.get("kind").is_none(),
        "this is a Kubernetes manifest. For an EndpointPickerConfig, see `podpick import`"
    );
    // By shape, so that a misspelt top-level key still gets the right suggestion.
    let lists_objects_with =
        |key: &str| document.as_object().into_iter().flatten().any(|(_, list)| list[0].get(key).is_some());
    if document.get("engines").is_some() || lists_objects_with("waiting") {
        return Ok((format!("mappings for {} engines", engines::parse(text)?.len()), None));
    }
    if document["pools"].is_array()
        || lists_objects_with("name")
        || lists_objects_with("endpoints")
        || document.get("endpoints").is_some()
    {
        let pools = file::parse(text)?;
        if let Some(complaint) = listed::surplus(&pools) {
            bail!(complaint);
        }
        for name in file::pools_without_a_list(text)? {
            eprintln!(
                "warning: `endpoints` of the pool {name:?} has no value. A reload needs `endpoints: []` to empty a pool"
            );
        }
        let endpoints: usize = pools.iter().map(|pool| pool.endpoints.len()).sum();
        return Ok((
            format!("a pools file (pools: {}, endpoints: {endpoints})", pools.len()),
            Some(json!({"pools": pools}).to_string()),
        ));
    }
    let config = document::plugin_config(text, &Value::Null)?;
    let mut warnings = advice::on_config(&config);
    let mut scopes =
        document["pools"].as_object().into_iter().flat_map(|pools| pools.values()).chain([&document]);
    if scopes.any(|scope| scope.get("flowControl").is_some_and(Value::is_null)) {
        warnings.push("flowControl without a value has no effect. `flowControl: {}` turns it on".to_owned());
    }
    warnings.iter().for_each(|warning| eprintln!("warning: {}", one_line(warning)));
    Ok(("a plugin_config".to_owned(), Some(compact_config(&config))))
}
