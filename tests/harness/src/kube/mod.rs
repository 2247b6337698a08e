//! A real etcd and kube-apiserver. No kubelet or controller runs, so callers write status themselves.

pub mod gateway_api;
pub mod objects;
mod release;

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::podpick::Finished;
use crate::process::Process;
use crate::{eventually, free_address, repository, tool};

/// The user that the shipped RBAC is bound to.
pub const CONTROLLER: &str = "system:serviceaccount:podpick:podpick";
pub const ADMIN: &str = "admin";

pub struct Cluster {
    api_server: Option<Process>,
    _etcd: Process,
    etcd_url: String,
    pub address: SocketAddr,
    client: Option<kube::Client>,
    folder: TempDir,
}

impl Cluster {
    /// A cluster with the namespaces `podpick`, `a` and `b`, and no CRDs.
    pub async fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let write = |name: &str, content: String| fs::write(folder.path().join(name), content).unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        write("sa.key", key.serialize_pem());
        write("sa.pub", key.public_key_pem());
        // Each user's token is its name.
        write("tokens.csv", format!("{ADMIN},{ADMIN},1,system:masters\n{CONTROLLER},{CONTROLLER},2\n"));
        let rule = json!({"level": "Metadata", "users": [CONTROLLER], "omitStages": ["ResponseStarted", "ResponseComplete"]});
        write(
            "audit.json",
            json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}).to_string(),
        );

        let [etcd_url, peer_url] = [(); 2].map(|()| format!("http://{}", free_address()));
        let mut etcd = Command::new(tool("etcd"));
        etcd.current_dir(&folder).args([
            "--listen-client-urls",
            &etcd_url,
            "--advertise-client-urls",
            &etcd_url,
        ]);
        etcd.args([
            "--listen-peer-urls",
            &peer_url,
            "--unsafe-no-fsync",
            "--heartbeat-interval=10",
            "--election-timeout=100",
        ]);
        let mut cluster = Self {
            api_server: None,
            _etcd: Process::start(&mut etcd),
            etcd_url,
            address: free_address(),
            client: None,
            folder,
        };
        cluster.start_api_server(cluster.address).await;
        for name in ["podpick", "a", "b"] {
            cluster.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})).await;
        }
        cluster
    }

    /// A cluster with the CRDs and the shipped RBAC.
    pub async fn start_installed() -> Self {
        let cluster = Self::start().await;
        cluster.install_rbac();
        cluster.install_crds();
        cluster
    }

    /// Replaces the API server with a new one at `address`, over the same etcd.
    pub async fn start_api_server(&mut self, address: SocketAddr) {
        self.kill_api_server();
        self.address = address;
        let mut command = Command::new(tool("kube-apiserver"));
        command
            .current_dir(&self.folder)
            .args([format!("--etcd-servers={}", self.etcd_url), format!("--secure-port={}", address.port())]);
        command.args(
            "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=. \
             --service-account-key-file=sa.pub --service-account-signing-key-file=sa.key --service-account-issuer=test \
             --token-auth-file=tokens.csv --authorization-mode=RBAC --disable-admission-plugins=ServiceAccount \
             --service-cluster-ip-range=10.96.0.0/24,fd00:96::/112 --audit-policy-file=audit.json --audit-log-path=audit.log"
                .split_whitespace(),
        );
        self.api_server = Some(Process::start(&mut command));
        eventually(async || {
            assert_eq!(self.api_server.as_mut().unwrap().exit_status(), None, "the API server stopped");
            let kubeconfig =
                Kubeconfig::read_from(self.kubeconfig(ADMIN)).map_err(|error| error.to_string())?;
            let config =
                kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
            let client = kube::Client::try_from(config.map_err(|error| error.to_string())?)
                .map_err(|error| error.to_string())?;
            self.client = Some(client);
            self.call("GET", "/readyz", "application/json", &json!(null)).await
        })
        .await;
    }

    pub fn kill_api_server(&mut self) {
        if let Some(mut process) = self.api_server.take() {
            process.signal(nix::sys::signal::Signal::SIGKILL);
        }
    }

    /// Writes a kubeconfig for `user`, and returns its path.
    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        self.kubeconfig_through(self.address, user)
    }

    /// The same, for a proxy in front of the API server.
    pub fn kubeconfig_through(&self, address: SocketAddr, user: &str) -> PathBuf {
        let (path, authority) = (
            self.folder.path().join(format!("{}-{}.json", user.replace(':', "-"), address.port())),
            self.folder.path().join("apiserver.crt"),
        );
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": format!("https://{address}"), "certificate-authority": authority}}],
            "users": [{"name": "test", "user": {"token": user}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        crate::replace_file(&path, config.to_string());
        path
    }

    pub fn kubectl(&self, args: &[&str]) -> Finished {
        let mut command = Command::new(tool("kubectl"));
        command
            .env("KUBECONFIG", self.kubeconfig(ADMIN))
            .env("HOME", self.folder.path())
            .args(args)
            .output()
            .unwrap()
            .into()
    }

    /// Applies manifests as a user would, with the API server refusing any field it does not know.
    pub fn apply_manifests(&self, manifests: &str, more: &[&str]) -> Finished {
        let path = self.folder.path().join("manifests.yaml");
        fs::write(&path, manifests).unwrap();
        self.kubectl(
            &[&["apply", "--server-side", "--validate=strict", "-f", path.to_str().unwrap()], more].concat(),
        )
    }

    pub fn install_rbac(&self) {
        self.apply_manifests(&fs::read_to_string(repository().join("deploy/rbac.yaml")).unwrap(), &[]).ok();
    }

    /// Installs the CRDs under `PODPICK_TEST_CRDS`, or else the tests' own.
    pub fn install_crds(&self) {
        match std::env::var_os("PODPICK_TEST_CRDS").filter(|path| !path.is_empty()) {
            Some(path) => self.install_crds_from(Path::new(&path)),
            None => self.install_minimal_crds(&[
                "inference.networking.k8s.io/v1/InferencePool",
                "llm-d.ai/v1alpha2/InferenceObjective",
                "llm-d.ai/v1alpha2/InferenceModelRewrite",
                "inference.networking.x-k8s.io/v1alpha2/InferenceObjective",
                "inference.networking.x-k8s.io/v1alpha2/InferenceModelRewrite",
            ]),
        }
    }

    /// Each is `GROUP/VERSION/KIND`.
    pub fn install_minimal_crds(&self, kinds: &[&str]) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": kinds.iter().map(|kind| objects::crd(kind)).collect::<Vec<_>>()});
        let path = self.folder.path().join("crds.json");
        fs::write(&path, list.to_string()).unwrap();
        self.install_crds_from(&path);
    }

    pub fn install_crds_from(&self, path: &Path) {
        self.kubectl(&[
            "apply",
            "--server-side",
            "--validate=false",
            "--recursive",
            "-f",
            path.to_str().unwrap(),
        ])
        .ok();
        self.kubectl(&["wait", "--for=condition=Established", "crd", "--all"]).ok();
    }

    /// Creates or replaces an object, and returns it as stored.
    pub async fn apply(&self, object: Value) -> Value {
        self.apply_at(&path_of(&object), &object).await
    }

    /// Writes the object, and then its status.
    pub async fn apply_with_status(&self, mut object: Value) -> Value {
        let status = object.as_object_mut().unwrap().remove("status").unwrap();
        self.apply(object.clone()).await;
        self.set_status(&object, status).await
    }

    pub async fn set_status(&self, object: &Value, status: Value) -> Value {
        let patched = self
            .call(
                "PATCH",
                &(path_of(object) + "/status"),
                "application/merge-patch+json",
                &json!({"status": status}),
            )
            .await;
        serde_json::from_str(&patched.unwrap()).unwrap()
    }

    pub async fn get(&self, object: &Value) -> Value {
        serde_json::from_str(
            &self.call("GET", &path_of(object), "application/json", &json!(null)).await.unwrap(),
        )
        .unwrap()
    }

    pub async fn delete(&self, object: &Value) {
        self.call("DELETE", &path_of(object), "application/json", &json!({})).await.unwrap();
    }

    /// The verb and resource of each request that the controller has made.
    pub fn controller_requests(&self) -> Vec<(String, String)> {
        let log = fs::read_to_string(self.folder.path().join("audit.log")).unwrap();
        let events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        events.map(|event| (text(&event["verb"]), text(&event["objectRef"]["resource"]))).collect()
    }

    async fn apply_at(&self, path: &str, object: &Value) -> Value {
        let path = format!("{path}?fieldManager=test&force=true");
        serde_json::from_str(
            &self.call("PATCH", &path, "application/apply-patch+yaml", object).await.unwrap(),
        )
        .unwrap()
    }

    async fn call(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: &Value,
    ) -> Result<String, String> {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", content_type)
            .body(body)
            .unwrap();
        self.client
            .as_ref()
            .unwrap()
            .request_text(request)
            .await
            .map_err(|error| format!("{method} {path}: {error}"))
    }
}

impl Drop for Cluster {
    /// A graceful stop would wait for its watchers.
    fn drop(&mut self) {
        self.kill_api_server();
    }
}

fn path_of(object: &Value) -> String {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
    let version = text("/apiVersion").unwrap();
    let namespace =
        text("/metadata/namespace").map(|namespace| format!("namespaces/{namespace}/")).unwrap_or_default();
    let plural = objects::plural(text("/kind").unwrap());
    format!(
        "/{}/{version}/{namespace}{plural}/{}",
        if version == "v1" { "api" } else { "apis" },
        text("/metadata/name").unwrap()
    )
}
