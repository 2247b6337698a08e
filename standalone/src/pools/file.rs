//! The pools file, which can hold all of a machine's set-up.

use std::collections::{BTreeSet, HashSet};
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use podpick_common::document;
use podpick_common::net::listen_address;
use podpick_wire::config::PluginConfig;
use podpick_wire::lenient::boolean;
use podpick_wire::routing::check_fallbacks;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;
use serde_saphyr::Spanned;

use super::entry::PoolEntry;
use super::keys::{self, KeyEntry};

/// What `--file` reads.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(title = "PoolsFile")]
pub struct Written {
    /// Where `run` takes requests, as for `--listen`. `:8080` is every interface.
    #[serde(default, deserialize_with = "address")]
    #[schemars(with = "Option<String>")]
    listen: Option<SocketAddr>,
    /// `run` takes requests over TLS.
    tls: Option<CertificateFiles>,
    /// Let `run` listen beyond loopback without `keys`, as when something ahead of it checks clients.
    #[serde(default, deserialize_with = "boolean")]
    allow_any_client: bool,
    /// Sets of interchangeable model servers.
    #[schemars(with = "Vec<PoolEntry>")]
    pools: Vec<Spanned<PoolEntry>>,
    /// With this list, even an empty one, each request needs one of its keys. `podpick key` adds to it.
    #[serde(default, deserialize_with = "even_if_empty")]
    #[schemars(with = "Option<Vec<KeyEntry>>")]
    keys: Option<Vec<Spanned<KeyEntry>>>,
    /// For `run`: any key of plugin_config, in place of `--config`.
    #[schemars(with = "Option<serde_json::Map<String, Value>>")]
    settings: Option<PluginConfig>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct CertificateFiles {
    /// The certificate chain, as PEM.
    pub cert_file: PathBuf,
    /// Its private key, as PEM.
    pub key_file: PathBuf,
}

/// A file that has been checked.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolsFile {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listen: Option<SocketAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<CertificateFiles>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub allow_any_client: bool,
    pub pools: Vec<PoolEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keys: Option<Vec<KeyEntry>>,
    /// Only the keys that were written, since `run` has defaults of its own for the others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settings: Option<Value>,
}

impl PoolsFile {
    /// For the commands that start no Envoy, and so could only ignore these keys.
    pub fn refuse_keys_of_run(&self) -> anyhow::Result<()> {
        ensure!(
            self.listen.is_none() && self.tls.is_none() && self.settings.is_none(),
            "`listen`, `tls` and `settings` are for `podpick run`. For your own Envoy, pass them as flags to `podpick render envoy`"
        );
        Ok(())
    }
}

fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SocketAddr>, D::Error> {
    let text = String::deserialize(deserializer)?;
    listen_address(text.trim()).map(Some).map_err(de::Error::custom)
}

/// Taking the last key out of the list must not let everyone in.
fn even_if_empty<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<Spanned<KeyEntry>>>, D::Error> {
    Ok(Some(Option::deserialize(deserializer)?.unwrap_or_default()))
}

pub fn parse(text: &str) -> anyhow::Result<PoolsFile> {
    let Some(written) = document::parse::<Option<Written>>(text)? else {
        bail!("line 1: the file is empty. For no pools at all, write `pools: []`");
    };
    let Written { listen, tls, allow_any_client, pools, keys, settings } = written;
    let settings = match settings {
        Some(config) => Some(written_settings(text, &config)?),
        None => None,
    };
    let (pools, keys) = (checked_pools(pools)?, keys.map(keys::checked).transpose()?);
    Ok(PoolsFile { listen, tls, allow_any_client, pools, keys, settings })
}

fn written_settings(text: &str, config: &PluginConfig) -> anyhow::Result<Value> {
    let (file, all) = (document::parse::<Value>(text)?, serde_json::json!(config));
    let names = file["settings"].as_object().into_iter().flat_map(|settings| settings.keys());
    Ok(Value::Object(names.filter_map(|name| Some((name.clone(), all.get(name)?.clone()))).collect()))
}

fn checked_pools(written: Vec<Spanned<PoolEntry>>) -> anyhow::Result<Vec<PoolEntry>> {
    let mut names = BTreeSet::new();
    for Spanned { value: pool, referenced, .. } in &written {
        let (line, name) = (referenced.line(), &pool.name);
        if !(1..=63).contains(&name.len())
            || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-._:".contains(c))
        {
            bail!("line {line}: the pool name {name:?} must be 1 to 63 letters, digits and `-._:`");
        }
        if !names.insert(name) {
            bail!("line {line}: there is already a pool named {name:?}");
        }
        pool.check_urls().with_context(|| format!("line {line}"))?;
    }
    let (mut pools, lines): (Vec<_>, Vec<_>) =
        written.into_iter().map(|pool| (pool.value, pool.referenced.line())).unzip();
    for (pool, line) in pools.iter().zip(lines) {
        pool.check_fallback(&pools).with_context(|| format!("line {line}"))?;
    }
    let fallbacks = pools.iter().filter_map(|pool| Some((&*pool.name, &*pool.fallback.as_ref()?.pool)));
    check_fallbacks(&fallbacks.collect()).map_err(anyhow::Error::msg)?;
    for pool in &mut pools {
        let mut seen = HashSet::new();
        pool.endpoints.retain(|endpoint| seen.insert(endpoint.address.address.clone()));
    }
    Ok(pools)
}

/// Refuses a text that may have been caught half written. `before` is the file that is in force.
pub fn check_reload(text: &str, file: &PoolsFile, before: &PoolsFile) -> anyhow::Result<()> {
    let had_endpoints =
        |name: &str| before.pools.iter().any(|old| old.name == name && !old.endpoints.is_empty());
    if let Some(name) = pools_without_a_list(text)?.into_iter().find(|name| had_endpoints(name)) {
        bail!("`endpoints` of the pool {name:?} has no value. To empty the pool, write `endpoints: []`");
    }
    ensure!(
        file.keys.is_some() || before.keys.is_none() || file.allow_any_client,
        "`keys` has gone, which would let every client in. If that is meant, write `allowAnyClient: true`"
    );
    Ok(())
}

/// The names of the pools that have nothing after `endpoints:`.
pub fn pools_without_a_list(text: &str) -> anyhow::Result<Vec<String>> {
    #[derive(Deserialize)]
    struct File {
        pools: Vec<Outline>,
    }
    #[derive(Deserialize)]
    struct Outline {
        name: String,
        endpoints: Option<de::IgnoredAny>,
    }
    let File { pools } = document::parse(text)?;
    Ok(pools.into_iter().filter(|pool| pool.endpoints.is_none()).map(|pool| pool.name).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pools::entry::AppProtocol;

    const CLEAN: &str = "pools:
  - name: llama
    appProtocol: kubernetes.io/h2c
    models: [llama-3-8b]
    endpoints:
      - 127.0.0.1:8001
      - {address: \"127.0.0.1:8002\", name: pod-b, labels: {llm-d.ai/role: prefill, rank: 1}}
    objectives: {chat: 10, batch: -1}
";

    #[test]
    fn yaml_and_json_as_people_save_them_read_the_same() {
        let clean = parse(CLEAN).unwrap();
        assert_eq!(
            (clean.pools[0].app_protocol, &clean.pools[0].endpoints[1].labels["rank"]),
            (AppProtocol::H2c, &"1".into())
        );
        let json = r#"{"pools": [{"name": "llama", "appProtocol": "kubernetes.io/h2c", "models": ["llama-3-8b"],
            "objectives": {"chat": "10", "batch": -1}, "endpoints": ["http://127.0.0.1:8001/",
            {"address": "127.0.0.1:8002", "name": "pod-b", "labels": {"llm-d.ai/role": "prefill", "rank": "1"}}]}]}"#;
        for text in [&CLEAN.replace('\n', "  # note\r\n"), &format!("---\n{CLEAN}"), json] {
            assert_eq!(parse(text).unwrap(), clean, "{text}");
        }
    }

    #[test]
    fn an_error_names_its_line_and_its_cause() {
        for (from, to, line, cause) in [
            ("127.0.0.1:8001", "127.0.0.1", 6, "needs a port"),
            ("127.0.0.1:8001", "8001", 6, "HOST:PORT"),
            ("127.0.0.1:8002", "a b:1", 7, "neither"),
            ("endpoints:", "endpoint:", 5, "unknown field `endpoint`, expected one of `name`"),
            ("name: pod-b", "nmae: pod-b", 7, "unknown field `nmae`, expected one of `address`"),
            ("kubernetes.io/h2c", "grpc", 3, "kubernetes.io/h2c"),
            ("name: llama", "name: a/b", 2, "pool name"),
            ("-1}\n", "-1}\n  - {name: llama, endpoints: []}\n", 9, "already a pool"),
            ("      - 127", "\t- 127", 6, "tab"),
            (CLEAN, "", 1, "empty"),
            ("-1}\n", "-1}\nlisten: 1.2.3.4\n", 9, "IP:PORT"),
            ("-1}\n", "-1}\nsettings:\n  polcy: weighted\n", 10, "unknown field `polcy`"),
            ("-1}\n", "-1}\nkeys:\n- {team: a, sha256: pp-secret}\n", 10, "`podpick key`"),
        ] {
            let error = format!("{:#}", parse(&CLEAN.replace(from, to)).unwrap_err());
            assert!(error.starts_with(&format!("line {line}")) && error.contains(cause), "{to}: {error}");
            assert!(!error.contains("pp-secret"), "{error}");
        }
    }

    #[test]
    fn a_list_of_keys_that_is_emptied_or_lost_lets_nobody_in() {
        let with_none = parse(&format!("keys:\n{CLEAN}")).unwrap();
        assert_eq!((&with_none.keys, parse(CLEAN).unwrap().keys), (&Some(Vec::new()), None));
        let reload = |text: &str| check_reload(text, &parse(text).unwrap(), &with_none);
        assert!(reload(CLEAN).unwrap_err().to_string().contains("allowAnyClient"));
        reload(&format!("allowAnyClient: true\n{CLEAN}")).unwrap();
    }
}
