//! `podpick check`: validates the files that users write.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use podpick_admin::status::advice;
use podpick_common::document;
use podpick_common::text::one_line;
use podpick_engines::EnginesFile;
use podpick_standalone::pools::{file, listed};
use serde_json::{Value, json};

use crate::output::emit;
use podpick_render::plugin_config;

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
            Ok(Checked { content: Some(content), .. }) if args.print => emit(format!("{content}\n"))?,
            Ok(checked) => emit(ok(path, &checked.summary))?,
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

struct Checked {
    /// What kind of file it is.
    summary: String,
    /// What it was read as, for `--print`.
    content: Option<Value>,
}

fn check(text: &str) -> anyhow::Result<Checked> {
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
        let summary = format!("mappings for {} engines", document::parse::<EnginesFile>(text)?.engines.len());
        return Ok(Checked { summary, content: None });
    }
    if document["pools"].is_array()
        || lists_objects_with("name")
        || lists_objects_with("endpoints")
        || document.get("endpoints").is_some()
    {
        let pools = file::parse(text)?;
        if let Some(complaint) = listed::surplus(&pools).or_else(|| listed::bad_routing(&pools)) {
            bail!(complaint);
        }
        for name in file::pools_without_a_list(text)? {
            eprintln!(
                "warning: `endpoints` of the pool {name:?} has no value. A reload needs `endpoints: []` to empty a pool"
            );
        }
        let endpoints: usize = pools.iter().map(|pool| pool.endpoints.len()).sum();
        return Ok(Checked {
            summary: format!("a pools file (pools: {}, endpoints: {endpoints})", pools.len()),
            content: Some(json!({"pools": pools})),
        });
    }
    let config = plugin_config::parse(text, &Value::Null)?;
    let mut warnings = advice::on_config(&config);
    let scopes =
        || document["pools"].as_object().into_iter().flat_map(|pools| pools.values()).chain([&document]);
    if scopes().any(|scope| scope.get("flowControl").is_some_and(Value::is_null)) {
        warnings.push("flowControl without a value has no effect. `flowControl: {}` turns it on".to_owned());
    }
    if scopes().any(|scope| scope["flowControl"].get("sessions").is_some_and(Value::is_null)) {
        warnings.push(
            "flowControl.sessions without a value has no effect. `sessions: {}` turns it on".to_owned(),
        );
    }
    for warning in &warnings {
        eprintln!("warning: {}", one_line(warning));
    }
    Ok(Checked { summary: "a plugin_config".to_owned(), content: Some(plugin_config::compact(&config)) })
}
