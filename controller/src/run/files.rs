//! The files that a child Envoy reads. They are the rendered bootstrap, cut so that the clusters, the
//! routes and the filter are each a file that Envoy watches. Changing those drains no connection.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::{Value, json};

use crate::admin::status::EnvoyStatus;
use crate::document;
use crate::render::envoy::Bootstrap;

const MANAGER: &str = "/static_resources/listeners/0/filter_chains/0/filters/0/typed_config";
const TYPES: &str = "type.googleapis.com/envoy";

pub struct Files {
    folder: PathBuf,
}

/// A bootstrap, and the resources that were cut out of it.
struct Parts {
    bootstrap: Value,
    /// File names and their contents, in the order in which each can rely on the one before.
    resources: [(&'static str, Value); 3],
}

impl Files {
    /// Writes the module and the resources, and points `template` at the module.
    pub fn create(folder: &Path, template: &mut Bootstrap) -> anyhow::Result<Self> {
        let files = Self { folder: folder.to_owned() };
        template.module_path =
            files.write(template.module.file_name(), template.module.bytes()?)?.display().to_string();
        files.write_resources(template)?;
        Ok(files)
    }

    pub fn write_bootstrap(
        &self,
        template: &Bootstrap,
        index: usize,
        envoy: &EnvoyStatus,
    ) -> anyhow::Result<PathBuf> {
        let node = envoy.node.trim_end_matches('#').to_owned();
        let parts = self.cut(&Bootstrap { node, listen: envoy.listen, ..template.clone() })?;
        self.write(&format!("envoy-{index}.json"), parts.bootstrap.to_string().as_bytes())
    }

    pub fn write_resources(&self, template: &Bootstrap) -> anyhow::Result<()> {
        for (name, resources) in self.cut(template)?.resources {
            self.write(name, json!({"resources": resources}).to_string().as_bytes())?;
        }
        Ok(())
    }

    fn cut(&self, bootstrap: &Bootstrap) -> anyhow::Result<Parts> {
        let mut bootstrap: Value = document::parse_generated(&bootstrap.to_yaml())?;
        let source = |name: &str| json!({"path_config_source": {"path": self.folder.join(name)}});
        let typed = |mut resource: Value, kind: &str| {
            resource["@type"] = format!("{TYPES}.{kind}").into();
            resource
        };

        let manager =
            bootstrap.pointer_mut(MANAGER).and_then(Value::as_object_mut).context("no connection manager")?;
        let routes = manager.remove("route_config").context("no routes")?;
        manager.insert(
            "rds".into(),
            json!({"route_config_name": routes["name"], "config_source": source("routes.json")}),
        );
        let filter = manager["http_filters"][0].take();
        let discovery =
            json!({"config_source": source("filter.json"), "type_urls": [filter["typed_config"]["@type"]]});
        manager["http_filters"][0] = json!({"name": filter["name"], "config_discovery": discovery});

        let clusters = bootstrap["static_resources"]["clusters"].as_array_mut().context("no clusters")?;
        let pools = clusters.extract_if(.., |cluster| cluster["type"] == "EDS");
        let pools: Value = pools.map(|cluster| typed(cluster, "config.cluster.v3.Cluster")).collect();
        bootstrap["dynamic_resources"] = json!({"cds_config": source("clusters.json")});
        bootstrap["admin"] =
            json!({"address": {"socket_address": {"address": "127.0.0.1", "port_value": 0}}});
        let resources = [
            ("clusters.json", pools),
            ("routes.json", json!([typed(routes, "config.route.v3.RouteConfiguration")])),
            ("filter.json", json!([typed(filter, "config.core.v3.TypedExtensionConfig")])),
        ];
        Ok(Parts { bootstrap, resources })
    }

    /// Envoy notices a file only when it is renamed into place.
    fn write(&self, name: &str, content: &[u8]) -> anyhow::Result<PathBuf> {
        let (path, draft) = (self.folder.join(name), self.folder.join("draft"));
        if fs::read(&path).ok().as_deref() != Some(content) {
            fs::write(&draft, content)
                .and_then(|()| fs::rename(&draft, &path))
                .with_context(|| path.display().to_string())?;
        }
        Ok(path)
    }
}
