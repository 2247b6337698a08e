//! `podpick check`: validates the files that users write.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use podpick_admin::status::advice;
use podpick_common::document;
use podpick_common::text::one_line;
use podpick_common::watched::Sources;
use podpick_engines::EnginesFile;
use podpick_standalone::own_address;
use podpick_standalone::pools::loaded::Loaded;
use podpick_standalone::pools::{file, listed};
use podpick_standalone::settings::{Flags, Settings};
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
        match document::read(path)
            .and_then(|text| check(path, &text).with_context(|| path.display().to_string()))
        {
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

fn check(path: &Path, text: &str) -> anyhow::Result<Checked> {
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
        || ["endpoints", "listen", "keys", "settings"].iter().any(|key| document.get(key).is_some())
    {
        return check_pools_file(path, text, &document);
    }
    let config = plugin_config::parse(text, &Value::Null)?;
    warn([advice::on_config(&config), keys_without_a_value(&document)].concat());
    Ok(Checked { summary: "a plugin_config".to_owned(), content: Some(plugin_config::compact(&config)) })
}

fn check_pools_file(path: &Path, text: &str, document: &Value) -> anyhow::Result<Checked> {
    let (loaded, mut settings) = (Loaded::new(path, text, &mut Sources::default())?, Settings::default());
    Flags::default().apply_file(&loaded, &mut settings)?;
    settings.check()?;
    if let Some(complaint) = listed::surplus(&loaded) {
        bail!(complaint);
    }
    let mut specs = listed::unresolved_specs(&loaded);
    for spec in &mut specs.pools {
        if let Some(error) = &spec.routing_error {
            bail!("pool {}: {error}", spec.pool.name);
        }
        own_address::leave_out(spec, loaded.file.listen.as_slice());
    }
    own_address::refuse(&specs.pools)?;
    let without_a_list = |name| {
        format!(
            "`endpoints` of the pool {name:?} has no value. A reload needs `endpoints: []` to empty a pool"
        )
    };
    warn(file::pools_without_a_list(text)?.into_iter().map(without_a_list));
    warn(keys_without_a_value(&document["settings"]));
    warn(advice::before_start(&specs, &settings.config));

    let file = loaded.file;
    let endpoints: usize = file.pools.iter().map(|pool| pool.endpoints.len()).sum();
    let keys = file.keys.as_ref().map(|keys| format!(", keys: {}", keys.len())).unwrap_or_default();
    let summary = format!("a pools file (pools: {}, endpoints: {endpoints}{keys})", file.pools.len());
    Ok(Checked { summary, content: Some(json!(file)) })
}

/// `config` is a plugin_config as it is written.
fn keys_without_a_value(config: &Value) -> Vec<String> {
    let mut warnings = Vec::new();
    let scopes = || config["pools"].as_object().into_iter().flat_map(|pools| pools.values()).chain([config]);
    if scopes().any(|scope| scope.get("flowControl").is_some_and(Value::is_null)) {
        warnings.push("flowControl without a value has no effect. `flowControl: {}` turns it on".to_owned());
    }
    if scopes().any(|scope| scope["flowControl"].get("sessions").is_some_and(Value::is_null)) {
        warnings.push(
            "flowControl.sessions without a value has no effect. `sessions: {}` turns it on".to_owned(),
        );
    }
    warnings
}

fn warn(warnings: impl IntoIterator<Item = String>) {
    for warning in warnings {
        eprintln!("warning: {}", one_line(&warning));
    }
}
