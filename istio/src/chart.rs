//! The Helm template for an EnvoyFilter whose module is pinned. It is made from the same patches as all others.
//!
//! The patches are rendered with markers for what the chart's values decide, and each marker then becomes an action.

use podpick_render::envoy::memory::{buffer_limit, retry_buffer_limit};
use podpick_render::envoy::retries::Retries;
use podpick_render::gateway_flags::{RemoteModule, Service};
use podpick_render::{plugin_config, yaml};
use podpick_wire::config::PluginConfig;
use serde_json::{Value, json};

use crate::patches::{self, Code, Patches};

pub fn patches_template() -> anyhow::Result<String> {
    let (controller, config) = (Service::of_chart("$HOST"), PluginConfig::default());
    let defaults = patches::config_defaults(Retries::default(), &controller).to_string();
    let (own_url, most_bytes) = (controller.module_url("$SHA256"), config.max_body_bytes);
    let (limit, retry_limit) = (buffer_limit(&config), retry_buffer_limit(&config));
    let config_text = Value::from(plugin_config::compact(&config).to_string());
    let code = Code::Wasm(RemoteModule { url: "$URL".to_owned(), sha256: "$SHA256".to_owned() });
    let patches =
        json!({"configPatches": Patches { controller, code, config, pool_rules: None }.to_values()});
    let body = yaml::document(&patches, &[])?
        .replace(&config_text.to_string(), "{{ toJson $config | toJson }}")
        .replace(&retry_limit.to_string(), &format!("{{{{ mul {} $limit }}}}", retry_limit / limit))
        .replace(&limit.to_string(), "{{ $limit }}")
        .replace("$HOST", "{{ $host }}")
        .replace("$URL", "{{ quote $url }}")
        .replace("$SHA256", "{{ quote $sha256 }}");
    Ok(format!(
        r#"{{{{/* Made by `podpick render chart-patches`. */}}}}
{{{{- define "podpick.pinnedPatches" }}}}
{{{{- $host := include "podpick.host" . }}}}
{{{{- $sha256 := lower .Values.envoyFilter.sha256 }}}}
{{{{- $url := .Values.envoyFilter.moduleUrl | default ({own_url:?} | replace "$HOST" $host | replace "$SHA256" $sha256) }}}}
{{{{- $defaults := `{defaults}` | replace "$HOST" $host | fromJson }}}}
{{{{- $config := mergeOverwrite $defaults (.Values.envoyFilter.pluginConfig | default dict) }}}}
{{{{- $limit := add ($config.maxBodyBytes | default {most_bytes}) {} }}}}
{body}{{{{- end }}}}
"#,
        limit - most_bytes
    ))
}
