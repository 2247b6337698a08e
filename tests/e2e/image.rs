//! The images and the chart, through a real registry.

use std::path::Path;
use std::process::Command;

use podpick_harness::client::try_send;
use podpick_harness::kube::objects::{object, pool};
use podpick_harness::kube::{CONTROLLER, Cluster};
use podpick_harness::netns::isolated;
use podpick_harness::podpick::Finished;
use podpick_harness::process::Process;
use podpick_harness::{free_address, given, repository};
use serde_json::{Value, json};

use crate::*;

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn shell(folder: &Path, script: &str) -> String {
    let path = format!("{}:{}", std::env::var("PATH").unwrap(), repository().join(".tools/bin").display());
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(folder).env("PATH", path).env("HOME", folder);
    command.env("SCRIPTS", repository().join("scripts")).env("BINARY", env!("CARGO_BIN_EXE_podpick"));
    Finished::from(command.output().unwrap()).ok()
}

async fn until_ok(address: SocketAddr, path: &str, process: &Process) {
    eventually(async || match try_send(address, get(path)).await {
        Ok(reply) if reply.status == 200 => Ok(()),
        _ => Err(process.log()),
    })
    .await;
}

#[test]
#[ignore = "needs a registry server and umoci: make test-image"]
fn what_is_pushed_can_be_pulled_and_the_charts_command_runs_in_the_images_root() {
    isolated(async {
        let (folder, registry) = (tempfile::tempdir().unwrap(), free_address());
        let work = folder.path();
        shell(work, r#""$SCRIPTS/dist_deploy.sh" "$BINARY" dist; "$SCRIPTS/dist_deploy.sh" "$BINARY" again"#);
        shell(work, "for archive in dist/*.oci.tar; do cmp $archive again/${archive#dist/}; done");
        let storage = json!({"filesystem": {"rootdirectory": work.join("storage")}});
        let config = json!({"version": 0.1, "storage": storage, "http": {"addr": registry}});
        std::fs::write(work.join("registry.yaml"), config.to_string()).unwrap();
        let server = Process::start(
            Command::new(given("REGISTRY_SERVER")).arg("serve").arg(work.join("registry.yaml")),
        );
        until_ok(registry, "/v2/", &server).await;
        shell(work, &format!(r#"PLAIN_HTTP=true "$SCRIPTS/push.sh" dist {registry}/llm"#));

        let cluster = Cluster::start().await;
        cluster.install_crds();
        cluster.apply(pool("a/llama", "llama", &[8000])).await;
        let digest = shell(work, &format!("oras resolve --plain-http {registry}/llm/podpick:{VERSION}"));
        let settings =
            format!("--set=image.repository={registry}/llm/podpick,image.digest={}", digest.trim());
        cluster
            .helm(&[
                "install",
                "podpick",
                &format!("oci://{registry}/llm/charts/podpick"),
                "--plain-http",
                &settings,
            ])
            .ok();
        let pod = cluster.get(&object("apps/v1", "Deployment", "podpick/podpick")).await["spec"]["template"]
            ["spec"]
            .take();
        let container = &pod["containers"][0];
        let wasm = format!("{registry}/llm/podpick-wasm:{VERSION}");
        for (name, image) in [("controller", container["image"].as_str().unwrap()), ("wasm", &wasm)] {
            shell(work, &format!("oras cp --from-plain-http --to-oci-layout {image} pulled:{name}"));
            shell(work, &format!("umoci unpack --rootless --image pulled:{name} {name}"));
        }
        shell(work, r#""$BINARY" render module | cmp - wasm/rootfs/plugin.wasm"#);
        shell(work, "grep -q 'BEGIN CERTIFICATE' controller/rootfs/etc/ssl/certs/ca-certificates.crt");
        assert_eq!(
            shell(work, "find controller/rootfs -path '*/bin/*'"),
            "controller/rootfs/usr/local/bin/podpick\n"
        );
        let image: Value =
            serde_json::from_str(&shell(work, "oras manifest fetch-config --oci-layout pulled:controller"))
                .unwrap();
        assert_eq!(image["config"]["User"], "65532:65532");

        let account = work.join("controller/rootfs/var/run/secrets/kubernetes.io/serviceaccount");
        std::fs::create_dir_all(&account).unwrap();
        std::fs::copy(cluster.kubeconfig(CONTROLLER).with_file_name("apiserver.crt"), account.join("ca.crt"))
            .unwrap();
        for (name, text) in [("token", CONTROLLER), ("namespace", "podpick")] {
            std::fs::write(account.join(name), text).unwrap();
        }
        let texts = |list: &Value| {
            Vec::<String>::from_iter(
                list.as_array().unwrap().iter().map(|item| item.as_str().unwrap().into()),
            )
        };
        let mut command = Command::new(shell(work, "command -v unshare").trim());
        command.args(["--map-user=65532", "--map-group=65532", "--root"]).arg(work.join("controller/rootfs"));
        command.args(texts(&image["config"]["Entrypoint"])).args(texts(&container["args"])).env_clear();
        command.envs(texts(&image["config"]["Env"]).iter().map(|variable| variable.split_once('=').unwrap()));
        command
            .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            .env("KUBERNETES_SERVICE_PORT", cluster.address.port().to_string());
        let controller =
            Process::start(command.env("PODPICK_TOKEN", cluster.secret("podpick/podpick-token", "token")));
        until_ok(([127, 0, 0, 1], 9090).into(), "/readyz/controller", &controller).await;
        eventually(async || {
            let log = controller.log();
            if log.contains("this replica leads") && log.contains("pool a/llama") { Ok(()) } else { Err(log) }
        })
        .await;
    });
}
