//! The token, on the state stream, xDS and the admin routes.

use podpick_harness::client::{chat, post, send, with_header};
use podpick_harness::envoy::Envoy;
use podpick_harness::netns::isolated;
use podpick_harness::pods;

use crate::*;

const TOKEN: &str = "correct-horse";

#[tokio::test]
async fn an_envoy_with_a_missing_or_wrong_token_gets_neither_state_nor_endpoints() {
    let pods = pods(1);
    let controller = podpick().pools(pool_of(&pods)).env("PODPICK_TOKEN", TOKEN).controller().await;
    for token in [None, Some("battery-staple")] {
        let (bootstrap, listen) = controller.render_envoy(&[]);
        assert!(!bootstrap.to_string().contains(TOKEN));
        let envoy = Envoy::start_with(&bootstrap.to_string(), 1, |command, _| {
            command.env_remove("PODPICK_TOKEN").envs(token.map(|token| ("PODPICK_TOKEN", token)));
        })
        .await;
        let status = controller
            .until(|status| {
                envoy.log().contains("PODPICK_TOKEN is missing or wrong")
                    && status.0["warnings"].to_string().contains("turned away")
            })
            .await;
        assert!(
            status.gateways().is_empty()
                && envoy.stat("cluster.podpick.membership_total").await.unwrap_or(0) == 0
        );
        assert_eq!(send(listen, chat("otters", 1)).await.json()["error"]["code"], "no_state");
    }
    let (_envoy, listen) = controller.gateway(WORKERS, &[]).await;
    send(listen, chat("otters", 1)).await.ok();
}

const PRIVATE: [&str; 6] = ["/status", "/history", "/behind", "/resync", "/explain", "/send"];
const FOR_MONITORS: [&str; 4] = ["/metrics", "/readyz", "/readyz/controller", "/readyz/pools/llama"];
const PUBLIC: [&str; 4] = ["/", "/healthz", "/podpick.wasm", "/podpick.wasm.sha256"];

/// The status for a request that the route would otherwise answer with 200.
async fn status_of(podpick: &Podpick, path: &str, headers: &[(&'static str, &str)]) -> u16 {
    let order = r#"{"method": "GET", "path": "/version", "headers": [], "body": "", "timeoutMs": 9000}"#;
    let request = if PRIVATE[3..].contains(&path) { post(path, order) } else { get(path) };
    let request = headers.iter().fold(request, |request, (name, value)| with_header(request, name, value));
    send(podpick.admin, request).await.status
}

#[tokio::test(flavor = "multi_thread")]
async fn with_a_token_every_route_needs_it_but_for_health_metrics_the_module_and_the_page() {
    let pods = pods(1);
    let setup = podpick().pools(pool_of(&pods)).file("token", format!("{TOKEN}\r\n"));
    let podpick = setup.args(["--token-file=token"]).run(1).await;
    podpick.send(chat("otters", 1)).await.ok();
    for path in PRIVATE {
        for (token, status) in [("", 401), ("correct-horsf", 401), (TOKEN, 200)] {
            let headers = [("authorization", &*format!("Bearer {token}")), ("host", "any.example")];
            assert_eq!(status_of(&podpick, path, &headers).await, status, "{path}");
        }
    }
    for path in FOR_MONITORS.into_iter().chain(PUBLIC) {
        assert_eq!(status_of(&podpick, path, &[]).await, 200, "{path}");
    }
    for command in [&["status"][..], &["wait", "--timeout=1h"], &["resync"], &["send", "GET", "/version"]] {
        assert!(podpick.ask(command).error().contains("set PODPICK_TOKEN"), "{command:?}");
        podpick.ask(&[command, &["--token-file=token"]].concat()).ok();
    }
    let status_with = |token| {
        crate::podpick().env("PODPICK_TOKEN", token).output(["status", "--admin", &podpick.admin.to_string()])
    };
    status_with(TOKEN).ok();
    assert!(status_with("correct-horsf").error().contains("is not the controller's"));
}

#[tokio::test]
async fn a_web_page_can_neither_read_the_admin_port_nor_act_on_it_and_monitors_may_use_any_name() {
    let pods = pods(1);
    let podpick = run(&pods).await;
    let from_browser = ("accept-language", "en");
    for host in ["evil.example:9090", "localhost.evil.example", "127.0.0.1.evil.example"] {
        for path in PRIVATE {
            assert_eq!(status_of(&podpick, path, &[("host", host)]).await, 403, "{host}{path}");
        }
        for path in FOR_MONITORS {
            assert_eq!(status_of(&podpick, path, &[("host", host), from_browser]).await, 403, "{host}{path}");
        }
    }
    for path in FOR_MONITORS.into_iter().chain(PUBLIC) {
        assert_eq!(status_of(&podpick, path, &[("host", "podpick.podpick.svc:9090")]).await, 200, "{path}");
    }
    for host in ["LOCALHOST:1", "[::1]:9090", "10.0.0.1"] {
        assert_eq!(status_of(&podpick, "/status", &[("host", host), from_browser]).await, 200, "{host}");
    }
    assert_eq!(status_of(&podpick, "/resync", &[("origin", "http://evil.example")]).await, 403);
}

#[test]
fn it_listens_beyond_loopback_only_with_a_token_or_when_told_to() {
    isolated(async {
        for flag in ["--grpc=:9002", "--admin=:9090"] {
            assert!(
                podpick()
                    .output(["controller", "--endpoint=127.0.0.1:1", flag])
                    .error()
                    .contains("would be open to the network")
            );
        }
        let open = || podpick().pools(pool_of(&[])).host(podpick_harness::netns::ipv4(1));
        let unguarded = open().args(["--allow-unauthenticated"]).controller().await;
        assert!(unguarded.ask(&["send", "POST", "/sleep"]).error().contains("on loopback only"));
        open().env("PODPICK_TOKEN", TOKEN).controller().await;
    });
}
