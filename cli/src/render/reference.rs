//! JSON Schemas of the files that users write, and the reference page made from those.

use podpick_engines::EnginesFile;
use podpick_standalone::pools::file::Written;
use podpick_wire::config::PluginConfig;
use schemars::Schema;
use schemars::generate::SchemaSettings;
use serde_json::Value;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kind {
    PluginConfig,
    Pools,
    Engines,
}

pub fn schema(kind: Kind) -> Schema {
    let generator =
        SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true).into_generator();
    match kind {
        Kind::PluginConfig => generator.into_root_schema_for::<PluginConfig>(),
        Kind::Pools => generator.into_root_schema_for::<Written>(),
        Kind::Engines => generator.into_root_schema_for::<EnginesFile>(),
    }
}

const INTRODUCTION: &str = "\
# Configuration

Made by `podpick render reference`. Each file is YAML or JSON, but Envoy itself takes plugin_config as JSON only.
An unknown key is an error. Numbers and booleans may be quoted. `podpick check FILE` validates a file, and
[`schemas/`](../schemas) has a JSON Schema for each.
";

/// Keys and values that earn nothing. Stored files may have them, so the schemas do too.
const LEFT_OUT: [&str; 3] = ["accessLog", "pickTimeoutMs", "passthrough"];

pub fn markdown() -> String {
    let mut page = INTRODUCTION.to_owned();
    for (title, kind) in [
        ("plugin_config", Kind::PluginConfig),
        ("The pools file", Kind::Pools),
        ("Engine mappings", Kind::Engines),
    ] {
        page += &format!("\n## {title}\n\n| Key | Type | Default | Meaning |\n|---|---|---|---|\n");
        rows(schema(kind).as_value(), "", &Value::Null, &mut page);
    }
    page
}

/// Adds a row for each key within `schema`. `defaults` is the value that its parent gives it.
fn rows(schema: &Value, path: &str, defaults: &Value, page: &mut String) {
    for (key, property) in schema["properties"].as_object().into_iter().flatten() {
        if LEFT_OUT.contains(&key.as_str()) {
            continue;
        }
        let path = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
        let is_required =
            schema["required"].as_array().is_some_and(|keys| keys.contains(&key.as_str().into()));
        let default = defaults.get(key).unwrap_or(&property["default"]);
        let shown = match default {
            _ if is_required => "required".to_owned(),
            Value::Null | Value::Object(_) => String::new(),
            _ => format!("`{}`", default.to_string().replace(',', ", ")),
        };
        let meaning = property["description"].as_str().unwrap_or_default().replace('\n', " ");
        *page += &format!(
            "| `{path}` | {} | {shown} | {}. |\n",
            type_name(property),
            meaning.trim_end_matches('.')
        );
        if !meaning.starts_with("Replaces") {
            rows(property, &path, default, page);
        }
    }
    if let Some(items) = schema.get("items") {
        rows(items, &format!("{path}[]"), &Value::Null, page);
    }
    if let Some(values) = schema.get("additionalProperties") {
        rows(values, &format!("{path}.NAME"), &Value::Null, page);
    }
    for choice in schema["anyOf"].as_array().into_iter().flatten() {
        rows(choice, path, defaults, page);
    }
}

fn type_name(schema: &Value) -> String {
    let each = |key: &str| {
        schema[key].as_array().map(|all| all.iter().filter(|one| !one.is_null() && one["type"] != "null"))
    };
    if let Some(names) = each("enum") {
        return names
            .filter_map(Value::as_str)
            .filter(|name| !LEFT_OUT.contains(name))
            .map(|name| format!("`{name}`"))
            .collect::<Vec<_>>()
            .join(", ");
    }
    if let Some(choices) = each("anyOf") {
        return choices.map(type_name).collect::<Vec<_>>().join(" or ");
    }
    match schema["type"].as_str().or(schema["type"][0].as_str()).unwrap_or_default() {
        "array" => format!("list of {}", type_name(&schema["items"])),
        "object" if schema["additionalProperties"].is_object() => {
            format!("map to {}", type_name(&schema["additionalProperties"]))
        }
        other => other.to_owned(),
    }
}
