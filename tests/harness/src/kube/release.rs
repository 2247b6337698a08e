//! Installs the chart with Helm, and stands in for the kubelet that would start its pods.

use std::net::{IpAddr, SocketAddr};
use std::process::Command;

use serde_json::Value;

use super::objects::object;
use super::{ADMIN, CONTROLLER, Cluster};
use crate::podpick::{Finished, Podpick, Setup};
use crate::{repository, tool};

impl Cluster {
    /// Runs Helm on this cluster, in the namespace `podpick`.
    pub fn helm(&self, args: &[&str]) -> Finished {
        let mut command = Command::new(tool("helm"));
        command
            .current_dir(repository())
            .env("KUBECONFIG", self.kubeconfig(ADMIN))
            .env("HOME", self.folder.path());
        command.args(args).arg("--namespace=podpick").output().unwrap().into()
    }

    /// Installs or upgrades the release `podpick`.
    pub fn install_chart(&self, settings: &str) -> Finished {
        self.helm(&["upgrade", "--install", "podpick", "deploy/helm/podpick", "--set", settings])
    }

    /// The value of a key of a Secret. `place` is `namespace/name`.
    pub fn secret(&self, place: &str, key: &str) -> String {
        let (namespace, name) = place.split_once('/').unwrap();
        let template = format!("--template={{{{.data.{key} | base64decode}}}}");
        self.kubectl(&["get", "secret", name, "--namespace", namespace, &template]).ok()
    }

    /// A controller at `ip`, with the arguments, Secret and RBAC of the release's Deployment. Only its ports differ.
    pub async fn start_release_pod(&self, setup: Setup, ip: IpAddr) -> Podpick {
        let setup = self.as_deployed("podpick/podpick", setup, &["--grpc=", "--admin="]).await;
        setup
            .env("KUBECONFIG", self.kubeconfig(CONTROLLER).display())
            .env("POD_IP", ip)
            .host(ip)
            .controller()
            .await
    }

    /// The release's picker of a namespace, with its arguments, Secret and ConfigMap.
    pub async fn start_release_picker(
        &self,
        setup: Setup,
        namespace: &str,
        controller: SocketAddr,
    ) -> Podpick {
        let place = format!("{namespace}/podpick-picker");
        let config = self.get(&object("v1", "ConfigMap", &place)).await["data"]["config.json"].take();
        let setup =
            self.as_deployed(&place, setup, &["--listen=", "--health=", "--controller=", "--config="]).await;
        setup.config(config.as_str().unwrap()).picker(controller)
    }

    /// Adds a Deployment's arguments, but for those that start with one of `replaced`, and its variables from Secrets.
    async fn as_deployed(&self, place: &str, setup: Setup, replaced: &[&str]) -> Setup {
        let (deployment, (namespace, _)) =
            (self.get(&object("apps/v1", "Deployment", place)).await, place.split_once('/').unwrap());
        let container = &deployment["spec"]["template"]["spec"]["containers"][0];
        let args = container["args"].as_array().unwrap().iter().filter_map(Value::as_str).skip(1);
        let mut setup = setup.args(args.filter(|arg| replaced.iter().all(|start| !arg.starts_with(start))));
        for variable in container["env"].as_array().unwrap() {
            let source = &variable["valueFrom"]["secretKeyRef"];
            if let (Some(name), Some(key)) = (source["name"].as_str(), source["key"].as_str()) {
                setup = setup.env(
                    variable["name"].as_str().unwrap(),
                    self.secret(&format!("{namespace}/{name}"), key),
                );
            }
        }
        setup
    }
}
