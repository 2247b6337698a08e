//! Finds the EPP's config in what operators have.

use std::path::PathBuf;

use anyhow::{Context, anyhow, bail, ensure};
use podpick_common::document;
use podpick_controller::kube::{client, custom_api};
use podpick_istio::{ObjectName, items};
use serde::Deserialize;
use serde_json::{Value, json};

use super::epp::{EppConfig, KIND};

/// llm-d's chart puts both in every ConfigMap, beside the operator's own.
const DEFAULT_FILE: &str = "default-plugins.yaml";
const AGNOSTIC_FILE: &str = "payload-agnostic.yaml";

pub async fn from_cluster(name: &ObjectName) -> anyhow::Result<EppConfig> {
    let client = client().await?;
    let get = async |kind: (_, _, &'static str), own: &str| {
        let object = custom_api(&client, kind, Some(&name.namespace)).get_opt(own).await?;
        object.map(|object| object.data).with_context(|| format!("there is no {} {own}", kind.2))
    };
    match Place::in_deployment(&get(("apps", "v1", "Deployment"), &name.name).await?)? {
        Place::Text(text) => document::parse(&text),
        Place::Entry { config_map, key } => {
            of_config_map(&get(("", "v1", "ConfigMap"), &config_map).await?, Some(&key))
        }
        Place::Nowhere => of_helm_values(&Value::Null),
    }
}

pub fn from_files(paths: &[PathBuf], key: Option<&str>) -> anyhow::Result<EppConfig> {
    let mut objects = Vec::new();
    for path in paths {
        let (text, name) = (document::read(path)?, || path.display().to_string());
        let documents: Vec<Value> = document::parse_each(&text).with_context(name)?;
        // Parsed from the text, so that an error has its line.
        if paths.len() == 1 && matches!(&documents[..], [only] if only["kind"] == KIND) {
            return document::parse(&text).with_context(name);
        }
        for document in documents {
            if document["kind"] == "List" {
                objects.extend_from_slice(items(&document["items"]));
            } else {
                objects.push(document);
            }
        }
    }
    let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
    of_objects(&objects, key).with_context(|| names.join(", "))
}

fn of_objects(objects: &[Value], key: Option<&str>) -> anyhow::Result<EppConfig> {
    let of_kind = |kind: &'static str| objects.iter().filter(move |object| object["kind"] == kind);
    if let Some(config) = only(of_kind(KIND), KIND)? {
        return Ok(EppConfig::deserialize(config)?);
    }
    if let Some(deployment) =
        only(of_kind("Deployment").filter(|object| epp_container(object).is_some()), "EPP")?
    {
        return match Place::in_deployment(deployment)? {
            Place::Text(text) => document::parse(&text),
            Place::Entry { config_map, key } => {
                let found = of_kind("ConfigMap").find(|object| object["metadata"]["name"] == config_map);
                let missing = || {
                    format!("its config is in the ConfigMap {config_map}. Give that too, or use --deployment")
                };
                of_config_map(found.with_context(missing)?, Some(&key))
            }
            Place::Nowhere => of_helm_values(&Value::Null),
        };
    }
    if let Some(map) =
        only(of_kind("ConfigMap").filter(|map| !config_keys(map).is_empty()), "ConfigMap with a config")?
    {
        return of_config_map(map, key);
    }
    let mut values = Value::Null;
    for object in objects.iter().filter(|object| object["kind"].is_null()) {
        merge(&mut values, object);
    }
    ensure!(
        values["router"].is_object() || values["inferenceExtension"].is_object(),
        "found no `kind: {KIND}`, no ConfigMap or Deployment with one, and no Helm values with `router`"
    );
    of_helm_values(&values)
}

fn only<'a>(mut found: impl Iterator<Item = &'a Value>, what: &str) -> anyhow::Result<Option<&'a Value>> {
    let first = found.next();
    ensure!(found.next().is_none(), "found more than one {what}. Import each by itself, with --pool");
    Ok(first)
}

/// As Helm joins values files.
fn merge(values: &mut Value, later: &Value) {
    match (values, later) {
        (Value::Object(members), Value::Object(later)) => {
            for (key, value) in later {
                merge(members.entry(key).or_insert(Value::Null), value);
            }
        }
        (values, later) => values.clone_from(later),
    }
}

/// Where a Deployment has its config.
enum Place {
    Text(String),
    Entry {
        config_map: String,
        key: String,
    },
    /// The EPP then uses the same plugins as its chart's default.
    Nowhere,
}

impl Place {
    fn in_deployment(deployment: &Value) -> anyhow::Result<Self> {
        let container =
            epp_container(deployment).context("no container has the EPP's --pool-name or --config-file")?;
        if let Some(text) = flag(container, "config-text") {
            return Ok(Self::Text(text.to_owned()));
        }
        let Some(path) = flag(container, "config-file") else { return Ok(Self::Nowhere) };
        let volumes = items(&deployment["spec"]["template"]["spec"]["volumes"]);
        let in_mount = |mount: &Value| {
            let rest = path.strip_prefix(mount["mountPath"].as_str()?.trim_end_matches('/'))?;
            let file = if rest.is_empty() { mount["subPath"].as_str()? } else { rest.strip_prefix('/')? };
            let map = &volumes.iter().find(|volume| volume["name"] == mount["name"])?["configMap"];
            let renamed = items(&map["items"]).iter().find(|item| item["path"] == file);
            let key = renamed.and_then(|item| item["key"].as_str()).unwrap_or(file);
            Some(Self::Entry { config_map: map["name"].as_str()?.to_owned(), key: key.to_owned() })
        };
        let place = items(&container["volumeMounts"]).iter().find_map(in_mount);
        place.with_context(|| {
            format!("its config {path} comes from no ConfigMap. Copy that file out, and import it")
        })
    }
}

fn epp_container(deployment: &Value) -> Option<&Value> {
    let is_epp = |container: &&Value| {
        flag(container, "pool-name").is_some()
            || (container["name"] == "epp" && flag(container, "config-file").is_some())
    };
    items(&deployment["spec"]["template"]["spec"]["containers"]).iter().find(is_epp)
}

/// Go takes a flag with one dash or two, and its value after `=` or as the next argument.
fn flag<'a>(container: &'a Value, name: &str) -> Option<&'a str> {
    let mut words =
        items(&container["command"]).iter().chain(items(&container["args"])).filter_map(Value::as_str);
    while let Some(word) = words.next() {
        match word.strip_prefix('-').and_then(|word| word.trim_start_matches('-').strip_prefix(name)) {
            Some("") => return words.next(),
            Some(rest) if rest.starts_with('=') => return rest.get(1..),
            _ => {}
        }
    }
    None
}

fn config_keys(config_map: &Value) -> Vec<&str> {
    let entries = config_map["data"].as_object().into_iter().flatten();
    let configs = entries.filter(|(_, text)| text.as_str().is_some_and(|text| text.contains(KIND)));
    configs.map(|(key, _)| key.as_str()).collect()
}

fn of_config_map(config_map: &Value, key: Option<&str>) -> anyhow::Result<EppConfig> {
    let keys = config_keys(config_map);
    let unclear =
        || anyhow!("the ConfigMap has {}. Name the one that the EPP runs with --key", keys.join(", "));
    let own: Vec<_> =
        keys.iter().copied().filter(|key| ![DEFAULT_FILE, AGNOSTIC_FILE].contains(key)).collect();
    let key = match (key, &keys[..], &own[..]) {
        (Some(key), ..) | (None, &[key], _) | (None, _, &[key]) => key,
        _ => return Err(unclear()),
    };
    let text = config_map["data"][key].as_str().ok_or_else(unclear)?;
    document::parse(text).with_context(|| format!("the entry {key}"))
}

fn of_helm_values(values: &Value) -> anyhow::Result<EppConfig> {
    let router = &values["router"];
    let epp = if router.is_object() { &router["epp"] } else { &values["inferenceExtension"] };
    let file = epp["pluginsConfigFile"].as_str().unwrap_or(DEFAULT_FILE);
    if let Some(text) = epp["pluginsCustomConfig"][file].as_str() {
        return document::parse(text).with_context(|| format!("pluginsCustomConfig.{file}"));
    }
    let predicts =
        router["latencyPredictor"]["enabled"] == true || epp["latencyPredictor"]["enabled"] == true;
    let weighted: &[(&str, u32)] = match file {
        AGNOSTIC_FILE => &[("active-request-scorer", 1), ("session-affinity-scorer", 1)],
        DEFAULT_FILE if predicts => &[
            ("prefix-cache-affinity-filter", 1),
            ("slo-headroom-tier-filter", 1),
            ("latency-scorer", 1),
            ("latency-slo-admitter", 1),
        ],
        DEFAULT_FILE => {
            &[("queue-scorer", 2), ("kv-cache-utilization-scorer", 2), ("prefix-cache-scorer", 3)]
        }
        _ => bail!("pluginsConfigFile is {file}, which pluginsCustomConfig lacks. Give all the values files"),
    };
    let of_servers = |key: &str| router["modelServers"][key].as_str().map(str::to_lowercase);
    let protocol = of_servers("protocol").unwrap_or_else(|| "http".to_owned());
    ensure!(
        ["http", "grpc"].contains(&protocol.as_str()),
        "modelServers.protocol is {protocol:?}, and must be http or grpc"
    );
    let parsers = if file == AGNOSTIC_FILE || of_servers("type").as_deref() == Some("triton") {
        vec!["passthrough-parser"]
    } else if protocol == "grpc" {
        vec!["vllmgrpc-parser"]
    } else {
        items(&epp["parsers"]).iter().filter_map(Value::as_str).collect()
    };
    let kinds = weighted.iter().map(|&(kind, _)| kind).chain(parsers);
    let source = json!({"type": "metrics-data-source", "parameters": epp["metricsDataSource"]});
    let plugins: Vec<_> = kinds.map(|kind| json!({"type": kind})).chain([source]).collect();
    let used: Vec<_> =
        weighted.iter().map(|(kind, weight)| json!({"pluginRef": kind, "weight": weight})).collect();
    Ok(serde_json::from_value(
        json!({"plugins": plugins, "schedulingProfiles": [{"name": "default", "plugins": used}]}),
    )?)
}
