//! One pool of the pools file.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use anyhow::{bail, ensure};
use podpick_wire::lenient::{Whole, boolean};
use podpick_wire::routing::Fallback;
use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use podpick_common::reach::{FallbackTarget, Metrics, Tls};
use podpick_controller::model::rewrite::Rule;
use podpick_render::address::{Scheme, Server};
use podpick_render::transport::Transport;

/// A set of interchangeable model servers.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct PoolEntry {
    /// Letters, digits and `-._:`, up to 63 of them.
    pub name: String,
    /// What the pods speak.
    #[serde(default)]
    pub app_protocol: AppProtocol,
    /// With several pools: the models whose requests come here. A pool that lists none takes the rest.
    #[serde(default)]
    pub models: Vec<String>,
    /// Each is an address, or an object with one. Repeats count once.
    #[serde(deserialize_with = "endpoints")]
    #[schemars(with = "Vec<EndpointForm>")]
    pub endpoints: Vec<EndpointEntry>,
    /// Further names that clients may ask for, each with the model that it stands for.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub aliases: BTreeMap<String, String>,
    /// A file with the API key of its servers. podpick sends it with requests and scrapes, in place of a client's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_key_file: Option<PathBuf>,
    /// Priorities by objective name. Higher goes first, and negative can be shed.
    #[serde(default)]
    pub objectives: BTreeMap<String, Priority>,
    /// The rules of an InferenceModelRewrite.
    #[serde(default)]
    pub rewrites: Vec<Rule>,
    /// Where its pods' metrics are. Each key replaces the `--metrics-*` flag of that name.
    #[serde(default)]
    pub metrics: Metrics,
    /// Reach the pods over TLS, as `https://` addresses do. It replaces the `--endpoint-*` flags.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<Tls>,
    /// Its policy, scorers, selector, saturation, flow control and prefill settings, as in plugin_config's `pools`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<serde_json::Map<String, serde_json::Value>>")]
    pub routing: Option<serde_json::Value>,
    /// The pool that takes this one's requests while it has no usable pod. If that lists no `models`, it gets no others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Fallback>,
    /// For a fallback pool without `models`: the variable in Envoy's environment that has its API key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_key_env: Option<String>,
}

/// What [`Written`] takes, for the schema.
#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code)]
enum EndpointForm {
    Address(String),
    Object(EndpointEntry),
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Priority(#[serde(with = "Whole::<{ i32::MIN as i64 }, { i32::MAX as i64 }>")] pub i32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum AppProtocol {
    #[default]
    #[serde(rename = "http")]
    Http,
    #[serde(rename = "kubernetes.io/h2c", alias = "h2c")]
    H2c,
}

/// One model server.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct EndpointEntry {
    /// `HOST:PORT`, or an `http://` or `https://` base URL. A host name stands for all of its addresses.
    #[schemars(with = "String")]
    pub address: Server,
    /// Shown in status and metrics. The default is the address.
    pub name: Option<String>,
    /// As on a Kubernetes pod.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// Replaces the pool's `apiKeyFile`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_key_file: Option<PathBuf>,
    /// Replaces the pool's `metrics.port`.
    #[serde(default, with = "Whole::<1, 65535>", skip_serializing_if = "Option::is_none")]
    pub metrics_port: Option<u16>,
    /// It gets no new conversations, and keeps those that it has.
    #[serde(default, deserialize_with = "boolean", skip_serializing_if = "std::ops::Not::not")]
    pub cordoned: bool,
}

impl From<Server> for EndpointEntry {
    fn from(address: Server) -> Self {
        Self {
            address,
            name: None,
            labels: BTreeMap::new(),
            api_key_file: None,
            metrics_port: None,
            cordoned: false,
        }
    }
}

impl PoolEntry {
    /// `flags` are the `--endpoint-*` flags. They do not apply to a pool that is written with `http://`.
    pub fn tls(&self, flags: Option<&Tls>) -> Option<Tls> {
        let from_flags = if self.has_scheme(Scheme::Http) { None } else { flags.cloned() };
        self.tls.clone().or(from_flags).or(self.has_scheme(Scheme::Https).then(Tls::default))
    }

    pub fn transport(&self, flags: Option<&Tls>) -> Transport {
        let hosts = self.endpoints.iter().map(|endpoint| endpoint.address.address.host());
        Transport::new(self.app_protocol == AppProtocol::H2c, self.tls(flags), hosts)
    }

    /// `None` unless it gets only the requests that others among `pools` pass on to it.
    pub fn as_fallback(&self, pools: &[Self]) -> Option<FallbackTarget> {
        let is_named =
            pools.iter().filter_map(|pool| pool.fallback.as_ref()).any(|fallback| fallback.pool == self.name);
        (is_named && self.models.is_empty())
            .then(|| FallbackTarget { key_variable: self.api_key_env.clone() })
    }

    pub fn key_file_of<'a>(&'a self, endpoint: &'a EndpointEntry) -> Option<&'a PathBuf> {
        endpoint.api_key_file.as_ref().or(self.api_key_file.as_ref())
    }

    pub fn key_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.endpoints.iter().filter_map(|endpoint| self.key_file_of(endpoint))
    }

    pub(super) fn check_fallback(&self, pools: &[Self]) -> anyhow::Result<()> {
        if let Some(Fallback { pool: name, .. }) = &self.fallback {
            ensure!(
                pools.iter().any(|pool| pool.name == *name),
                "the fallback pool {name:?} is not in this file"
            );
        }
        if let Some(variable) = &self.api_key_env {
            // It may be a key that was put here by mistake, so the error does not repeat it.
            ensure!(
                !variable.is_empty() && variable.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'),
                "apiKeyEnv must be the name of an environment variable, such as OPENAI_API_KEY"
            );
            ensure!(
                self.key_files().next().is_none(),
                "a pool can have apiKeyEnv or apiKeyFile, and not both"
            );
            ensure!(
                self.as_fallback(pools).is_some(),
                "apiKeyEnv is only for a pool that is another's fallback and lists no models, since any client could spend the key"
            );
        }
        Ok(())
    }

    pub fn base_path(&self) -> &str {
        self.endpoints.first().map_or("", |endpoint| &endpoint.address.base_path)
    }

    /// A pool is one cluster to Envoy, which has TLS or not, and sends each of its pods the same path.
    pub fn check_urls(&self) -> anyhow::Result<()> {
        if let Some(odd) =
            self.endpoints.iter().find(|endpoint| endpoint.address.base_path != self.base_path())
        {
            bail!(
                "the endpoints of the pool {:?} must have the same path, but one has {:?} and {} has {:?}. Give each path a pool of its own",
                self.name,
                self.base_path(),
                odd.address.address,
                odd.address.base_path
            );
        }
        if self.has_scheme(Scheme::Http) && self.tls(None).is_some() {
            bail!("the pool {:?} has TLS, so none of its endpoints can be http://", self.name);
        }
        Ok(())
    }

    fn has_scheme(&self, scheme: Scheme) -> bool {
        self.endpoints.iter().any(|endpoint| endpoint.address.scheme == Some(scheme))
    }
}

fn endpoints<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<EndpointEntry>, D::Error> {
    let written = Option::<Vec<Written>>::deserialize(deserializer)?;
    Ok(written.unwrap_or_default().into_iter().map(|Written(entry)| entry).collect())
}

/// An endpoint in either form. An untagged enum would hide the cause of an error.
struct Written(EndpointEntry);

impl<'de> Deserialize<'de> for Written {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = EndpointEntry;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("HOST:PORT, or an object with an `address`")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<EndpointEntry, E> {
                text.parse::<Server>().map(Into::into).map_err(E::custom)
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<EndpointEntry, A::Error> {
                EndpointEntry::deserialize(MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_any(Either).map(Self)
    }
}
