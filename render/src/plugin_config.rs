//! Reads plugin_config from a user's file, and writes it for Envoy.

use std::path::Path;

use anyhow::{Context, ensure};
use podpick_common::document;
use podpick_wire::config::PluginConfig;
use podpick_wire::routing::check_fallbacks;
use serde_json::{Value, json};

/// `defaults` has the command's own values for keys that the text leaves out.
pub fn parse(text: &str, defaults: &Value) -> anyhow::Result<PluginConfig> {
    let given: Value = document::parse(text)?;
    ensure!(!given["pools"].is_array(), "this is a pools file: in plugin_config, `pools` is a map by name");
    // Parsed from the text, so that an error has its line.
    let mut config = json!(document::parse::<Option<PluginConfig>>(text)?.unwrap_or_default());
    for (key, value) in defaults.as_object().into_iter().flatten() {
        if given.get(key).is_none() {
            config[key] = value.clone();
        }
    }
    let config: PluginConfig = serde_json::from_value(config)?;
    let fallbacks =
        config.pools.iter().filter_map(|(name, pool)| Some((&**name, &*pool.fallback.as_ref()?.pool)));
    check_fallbacks(&fallbacks.collect()).map_err(anyhow::Error::msg)?;
    Ok(config)
}

/// Like [`parse`]. Without a file, only the defaults hold.
pub fn read(path: Option<&Path>, defaults: &Value) -> anyhow::Result<PluginConfig> {
    let Some(path) = path else { return parse("{}", defaults) };
    parse(&document::read(path)?, defaults).with_context(|| path.display().to_string())
}

/// Only the keys that differ from the filter's defaults.
pub fn compact(config: &PluginConfig) -> Value {
    let defaults = json!(PluginConfig::default());
    let mut value = json!(config);
    if let Value::Object(members) = &mut value {
        members.retain(|key, member| defaults[key] != *member);
    }
    value
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_misspelt_key_gets_its_line_and_the_known_keys() {
        let error = parse("{\n  \"maxEndpionts\": 2\n}", &json!({})).unwrap_err().to_string();
        assert!(error.starts_with("line 2, column 3: unknown field `maxEndpionts`"), "{error}");
        assert!(error.contains("maxEndpoints"), "{error}");
    }

    #[test]
    fn expose_served_takes_the_commands_default_only_when_it_is_left_out() {
        assert!(parse("{}", &json!({"exposeServed": true})).unwrap().expose_served);
        assert!(parse("# nothing yet\n", &json!({"exposeServed": true})).unwrap().expose_served);
        assert!(!parse(r#"{"exposeServed": false}"#, &json!({"exposeServed": true})).unwrap().expose_served);
    }

    #[test]
    fn json_may_have_comment_lines_and_errors_keep_their_line() {
        let read = |key| parse(&format!("// ours\r\n{{\n  // why: two\n  \"{key}\": 2\n}}"), &json!({}));
        assert_eq!(read("maxEndpoints").unwrap().max_endpoints, 2);
        assert!(read("other").unwrap_err().to_string().starts_with("line 4,"));
    }
}
