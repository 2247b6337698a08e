//! Installs the chart with Helm, and stands in for the kubelet that would start its pods.

use std::net::IpAddr;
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
        let deployment = self.get(&object("apps/v1", "Deployment", "podpick/podpick")).await;
        let container = &deployment["spec"]["template"]["spec"]["containers"][0];
        let args = container["args"].as_array().unwrap().iter().filter_map(Value::as_str).skip(1);
        let mut setup =
            setup.args(args.filter(|arg| !arg.starts_with("--grpc=") && !arg.starts_with("--admin=")));
        for variable in container["env"].as_array().unwrap() {
            let source = &variable["valueFrom"]["secretKeyRef"];
            if let (Some(name), Some(key)) = (source["name"].as_str(), source["key"].as_str()) {
                setup = setup
                    .env(variable["name"].as_str().unwrap(), self.secret(&format!("podpick/{name}"), key));
            }
        }
        setup
            .env("KUBECONFIG", self.kubeconfig(CONTROLLER).display())
            .env("POD_IP", ip)
            .host(ip)
            .controller()
            .await
    }
}
