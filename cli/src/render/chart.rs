//! The schema of the Helm chart's values, by which Helm refuses a bad plugin_config before a gateway sees it.

use schemars::Schema;
use schemars::transform::{RecursiveTransform, Transform};
use serde_json::{Value, json};

use super::reference::{self, Kind};

pub fn values_schema() -> Value {
    let mut config = reference::schema(Kind::PluginConfig);
    RecursiveTransform(allow_what_the_filter_reads).transform(&mut config);
    let mut config = config.to_value();
    config["type"] = json!(["object", "null"]);
    let namespace = "[a-z0-9]([-a-z0-9]*[a-z0-9])?";
    let names = |name: &str| {
        let item = json!({"type": "string", "pattern": format!("^{namespace}/{name}$")});
        json!({"type": "array", "uniqueItems": true, "items": item})
    };
    json!({
        // The latest that Helm 3 knows.
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {
            "auth": {"properties": {"mode": {"enum": ["token", "mesh"]}, "token": {"type": "string", "pattern": "^([!-~]{8,})?$"}}},
            // The other sections took any key in 0.1.0, and values that were stored then must still render.
            "picker": {"additionalProperties": false, "properties": {
                "services": names("[a-z]([-a-z0-9]*[a-z0-9])?"),
                "replicas": {"type": "integer", "minimum": 0},
                "plain": {"type": "boolean"},
                "pluginConfig": config,
                "resources": {},
            }},
            "envoyFilter": {"properties": {
                "gateways": names("[a-z0-9]([-a-z0-9.]*[a-z0-9])?"),
                "sha256": {"type": "string", "pattern": "^([0-9a-fA-F]{64})?$"},
                "pluginConfig": config,
            }},
        },
    })
}

/// The filter also takes quoted numbers and booleans, and one older name.
fn allow_what_the_filter_reads(schema: &mut Schema) {
    let Some(members) = schema.as_object_mut() else { return };
    members.retain(|key, _| !["$schema", "default", "description", "format"].contains(&key.as_str()));
    if let Some(Value::Array(names)) = members.get_mut("enum")
        && names.contains(&json!("objective"))
    {
        names.push(json!("priority"));
    }
    let mut types = match members.get("type") {
        Some(Value::Array(types)) => types.clone(),
        one => one.into_iter().cloned().collect(),
    };
    let quoted = match types.first().and_then(Value::as_str) {
        Some("integer" | "number") => "^ *[-+]?[0-9.][-+0-9.eE]* *$",
        Some("boolean") => "^ *([tT][rR][uU][eE]|[fF][aA][lL][sS][eE]) *$",
        _ => return,
    };
    types.push(json!("string"));
    members.insert("type".to_owned(), types.into());
    members.insert("pattern".to_owned(), quoted.into());
}

#[cfg(test)]
mod tests {
    use podpick_wire::config::PluginConfig;

    use super::*;

    /// Checks each number within `schema`, and returns how many there were. `wrap` puts a value in its place.
    fn check_ranges(schema: &Value, wrap: &dyn Fn(Value) -> Value) -> usize {
        let is_read = |number: f64| PluginConfig::parse(wrap(json!(number)).to_string().as_bytes()).is_ok();
        if let Some(least) = schema["minimum"].as_f64() {
            let most = schema["maximum"].as_f64().unwrap();
            assert_eq!(
                [least - 1.0, least, most, most + 1.0].map(is_read),
                [false, true, true, false],
                "{}",
                wrap(json!(0))
            );
            return 1;
        }
        let mut children: Vec<_> = schema["properties"].as_object().into_iter().flatten().collect();
        let any_name = "name".to_owned();
        children.extend(schema.get("additionalProperties").map(|values| (&any_name, values)));
        children.into_iter().map(|(key, child)| check_ranges(child, &|value| wrap(json!({key: value})))).sum()
    }

    #[test]
    fn every_range_in_the_schema_is_the_one_that_the_filter_enforces() {
        assert!(check_ranges(reference::schema(Kind::PluginConfig).as_value(), &|value| value) > 20);
    }
}
