use nix::sys::signal::Signal;
use podpick_harness::client::send;
use podpick_harness::envoy::{Envoy, static_cluster};
use podpick_harness::kube::objects::{pod, pool};
use podpick_harness::netns::{ipv4, isolated};
use podpick_harness::raw;
use podpick_harness::traffic::Traffic;

use super::*;

#[test]
fn a_standby_checks_the_token_before_it_reads_a_body() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        let setup =
            || following(&cluster).args(["--lease=podpick/podpick"]).env("PODPICK_TOKEN", "correct-horse");
        let leader = setup().controller().await;
        leader.until(|status| status.0["leader"] == true).await;
        let standby = setup().controller().await;
        standby.until(|status| status.0["warnings"].to_string().contains("this is a standby")).await;
        let head = "POST /explain HTTP/1.1\r\nhost: localhost\r\ncontent-length: 60000000\r\n\r\n{";
        let answer = raw::read_head(&mut raw::begin(standby.admin, head).await).await;
        assert!(answer.starts_with("HTTP/1.1 401"), "{answer}");
    });
}

#[test]
fn gateways_gather_on_the_leader_and_follow_it_through_a_stop_and_a_freeze() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        let _servers = [1, 2].map(|n| server(ipv4(n), PORT));
        cluster.apply(pool("a/llama", "llama", &[PORT])).await;
        cluster.apply_with_status(pod("a/one", "llama", ipv4(1))).await;
        let replica = async || following(&cluster).args(["--lease=podpick/podpick"]).controller().await;
        let mut first = replica().await;
        podpick_harness::eventually(async || {
            first.process.log().contains("this replica leads").then_some(()).ok_or("no leader".into())
        })
        .await;
        let mut second = replica().await;

        let (mut envoys, mut traffic) = (Vec::new(), Vec::new());
        for replicas in [[first.address, second.address], [second.address, first.address]] {
            let (mut bootstrap, listen) = first.render_envoy(&[]);
            let cluster =
                bootstrap["static_resources"]["clusters"].as_array_mut().unwrap().last_mut().unwrap();
            cluster["load_assignment"] =
                static_cluster("podpick_controller", &replicas, true)["load_assignment"].take();
            envoys.push((Envoy::start(&bootstrap, 2).await, listen));
        }
        let until_leading = async |leader: &Podpick, members: usize| {
            leader
                .until(|status| {
                    status.0["leader"] == true
                        && status.gateways().len() == 2
                        && status.is_current()
                        && status.pool("llama")["ready"] == members
                })
                .await;
        };
        let until_standby = async |standby: &Podpick| {
            // It gives the leader's view, and has no gateway of its own.
            standby
                .until(|status| {
                    status.0["leader"] == false
                        && status.gateways().len() == 2
                        && status.0["warnings"].to_string().contains("this is a standby")
                })
                .await;
            podpick_harness::eventually(async || {
                let page = send(standby.admin, get("/metrics")).await.text();
                if page.contains("podpick_leader 0")
                    && page.contains("podpick_gateways 0")
                    && !page.contains("=\"llama\"")
                {
                    Ok(())
                } else {
                    Err(page)
                }
            })
            .await;
            standby.ask(&["wait", "--gateways=2"]).ok();
            let question = podpick_harness::client::post("/explain", r#"{"messages": ["hello"]}"#);
            send(standby.admin, question).await.ok();
            send(standby.admin, get("/readyz/controller")).await.ok();
        };
        until_leading(&first, 1).await;
        until_standby(&second).await;
        for (envoy, listen) in &envoys {
            podpick_harness::eventually(async || {
                envoy
                    .stat("cluster.podpick.membership_total")
                    .await
                    .filter(|&hosts| hosts == 1)
                    .ok_or("no endpoints".into())
            })
            .await;
            traffic.push(Traffic::start(*listen));
        }

        first.process.stop();
        until_leading(&second, 1).await;
        first.restart().await;
        until_standby(&first).await;

        second.process.signal(Signal::SIGSTOP);
        cluster.apply_with_status(pod("a/two", "llama", ipv4(2))).await;
        until_leading(&first, 2).await;
        second.process.signal(Signal::SIGCONT);
        until_standby(&second).await;
        for traffic in traffic {
            traffic.stop().await;
        }
    });
}
