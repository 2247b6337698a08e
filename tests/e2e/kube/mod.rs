//! `--kube` against a real API server, under the RBAC that we ship. Each test has its own network namespace.

mod attached;
mod doctor;
mod life_cycle;
mod manifests;
mod moving;
mod outages;
mod pools;
mod replicas;
mod resilience;
mod services;
mod tenants;
mod tokens;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use podpick_harness::client::get;
use podpick_harness::kube::{CONTROLLER, Cluster};
use podpick_harness::podpick::{Podpick, Setup, Status};
use podpick_sim::{Options, Pod};

const PORT: u16 = 8000;

fn following(cluster: &Cluster) -> Setup {
    crate::podpick().args(["--kube"]).env("KUBECONFIG", cluster.kubeconfig(CONTROLLER).display())
}

fn server(ip: IpAddr, port: u16) -> Pod {
    Pod::start(Options { listen: (ip, port).into(), time_scale: 0.5, ..Options::default() }).unwrap()
}

/// Waits until the pool has exactly these endpoints, and every gateway knows it.
async fn until_members(podpick: &Podpick, pool: &str, members: &[(IpAddr, u16)]) -> Status {
    let mut expected: Vec<SocketAddr> = members.iter().map(|&member| member.into()).collect();
    expected.sort();
    podpick
        .until(|status| {
            status.pool(pool).is_object() && status.addresses(pool) == expected && status.is_current()
        })
        .await
}

/// Waits until requests reach exactly these endpoints.
async fn until_routed_to(podpick: &Podpick, pool: &str, members: &[(IpAddr, u16)]) {
    until_members(podpick, pool, members).await;
    podpick_harness::eventually(async || {
        let mut reached = BTreeSet::new();
        for _ in 0..3 * members.len() {
            let reply = podpick.send(get("/version")).await;
            reached.insert((reply.status == 200).then(|| reply.pod()));
        }
        if reached == members.iter().map(|&member| Some(member.into())).collect() {
            Ok(())
        } else {
            Err(format!("reached {reached:?}"))
        }
    })
    .await;
}

/// Waits for a warning about the pool, in the status and in the log.
async fn until_warned(podpick: &Podpick, pool: &str, words: &str) {
    podpick
        .until(|status| {
            status.pool(pool)["warnings"].to_string().contains(words) && podpick.process.log().contains(words)
        })
        .await;
    assert!(podpick.ask(&["status"]).ok().contains(words));
}
