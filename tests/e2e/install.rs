//! One binary, outside the checkout.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use podpick_harness::client::chat;
use podpick_harness::podpick::Finished;
use podpick_harness::{pods, repository};

use crate::*;

fn shell(folder: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command
        .args(["-ec", script])
        .current_dir(folder)
        .env("SOURCE", repository())
        .env("BINARY", env!("CARGO_BIN_EXE_podpick"));
    // Cargo sets this from the checkout's configuration, which an installation does not have.
    Finished::from(command.env_remove("PODPICK_MODULE_TARGET_DIR").output().unwrap()).ok()
}

async fn routes_a_request(binary: &Path) {
    let pods = pods(1);
    let podpick = Setup::new(binary).args(["--endpoint", &pods[0].address().to_string()]).run(2).await;
    assert_eq!(podpick.send(chat("otters", 1)).await.ok().pod(), pods[0].address());
}

#[tokio::test]
async fn the_archive_has_checksums_and_a_binary_that_routes() {
    let folder = tempfile::tempdir().unwrap();
    let checked = shell(
        folder.path(),
        r#""$SOURCE/scripts/dist.sh" "$BINARY" .; sha256sum -c SHA256SUMS; tar -xzf *.tar.gz --strip-components=1; sha256sum -c SHA256SUMS"#,
    );
    assert_eq!(checked.matches(": OK").count(), 4);
    routes_a_request(&folder.path().join("podpick")).await;
}

#[test]
fn the_packaged_chart_renders_and_the_oci_image_holds_the_module() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"
        "$SOURCE/scripts/dist_deploy.sh" "$BINARY" .
        sha256sum -c SHA256SUMS
        "$SOURCE/.tools/bin/helm" template podpick podpick-*.tgz --set auth.mode=mesh | grep -q 'kind: Deployment'
        tar -xf podpick-wasm-*.oci.tar"#;
    shell(folder.path(), script);
    let read = |path: &str| std::fs::read(folder.path().join(path)).unwrap();
    let blob =
        |entry: &serde_json::Value| format!("blobs/{}", entry["digest"].as_str().unwrap().replace(':', "/"));
    let index: serde_json::Value = serde_json::from_slice(&read("index.json")).unwrap();
    let manifest: serde_json::Value = serde_json::from_slice(&read(&blob(&index["manifests"][0]))).unwrap();
    let layer = blob(&manifest["layers"][0]);
    assert!(shell(folder.path(), &format!("sha256sum {layer}")).starts_with(&layer["blobs/sha256/".len()..]));
    shell(folder.path(), &format!(r#"tar -xzf {layer}; "$BINARY" render module | cmp - plugin.wasm"#));
}

#[tokio::test]
#[ignore = "builds the last commit from nothing: make test-install"]
async fn cargo_install_from_a_git_url_gives_a_binary_that_routes() {
    let folder = tempfile::tempdir().unwrap();
    shell(folder.path(), r#"cargo install --locked --debug --root . --git "file://$SOURCE" podpick"#);
    routes_a_request(&folder.path().join("bin/podpick")).await;
}

#[test]
fn an_envoy_that_is_too_old_is_named_with_what_to_do() {
    let folder = tempfile::tempdir().unwrap();
    let old = folder.path().join("envoy");
    shell(
        folder.path(),
        "printf '#!/bin/sh\necho envoy  version: abc/1.33.2/Clean/RELEASE/BoringSSL' > envoy",
    );
    std::fs::set_permissions(&old, PermissionsExt::from_mode(0o755)).unwrap();
    let error = podpick().output(["run", "--endpoint=127.0.0.1:1", "--envoy", old.to_str().unwrap()]).error();
    assert!(error.contains("is Envoy 1.33, which is too old") && error.contains("1.36 or later"), "{error}");
}
