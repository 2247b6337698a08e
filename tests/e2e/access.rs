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

#[tokio::test]
async fn admin_routes_that_change_things_or_take_a_prompt_need_the_token() {
    let pods = pods(1);
    let podpick = podpick()
        .pools(pool_of(&pods))
        .file("token", format!("{TOKEN}\n"))
        .args(["--token-file=token"])
        .run(1)
        .await;
    podpick.send(chat("otters", 1)).await.ok();
    for path in ["/resync", "/explain"] {
        for (token, status) in [("", 401), ("correct-horsf", 401), (TOKEN, 200)] {
            assert_eq!(
                send(
                    podpick.admin,
                    with_header(post(path, "{}"), "authorization", format!("Bearer {token}"))
                )
                .await
                .status,
                status
            );
        }
    }
    assert!(podpick.ask(&["resync"]).error().contains("set PODPICK_TOKEN"));
    crate::podpick()
        .env("PODPICK_TOKEN", TOKEN)
        .output(["resync", "--admin", &podpick.admin.to_string()])
        .ok();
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
        open().args(["--allow-unauthenticated"]).controller().await;
        open().env("PODPICK_TOKEN", TOKEN).controller().await;
    });
}
