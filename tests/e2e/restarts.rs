//! One podpick takes over from another, and no client notices.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;

use http_body_util::BodyExt;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use podpick_harness::client::{Connection, chat, streamed_chat};
use podpick_harness::process::is_running;
use podpick_harness::traffic::Traffic;
use podpick_harness::{PATIENCE, envoy, pods, pods_with};
use podpick_sim::Options;
use serde_json::json;

use crate::keys::{bearing, entry, with_keys};
use crate::*;

/// A podpick that another has started. It is killed when this is dropped.
struct Successor(u32);

impl Successor {
    fn of(podpick: &Podpick) -> Self {
        Self(podpick.ask(&["restart"]).ok().split(' ').nth(1).unwrap().parse().unwrap())
    }

    async fn until_gone(self) {
        eventually(async || if is_running(self.0) { Err("it still runs".into()) } else { Ok(()) }).await;
        std::mem::forget(self);
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        let _ = kill(Pid::from_raw(self.0 as i32), Signal::SIGKILL);
    }
}

/// A stream that lasts for as long as a test does.
struct LongStream {
    _connection: Connection,
    events: hyper::body::Incoming,
}

impl LongStream {
    async fn begin(address: SocketAddr) -> Self {
        let mut connection = Connection::open(address, false).await.unwrap();
        let response = connection.begin(bearing("steady", streamed_chat("otters", 100_000))).await.unwrap();
        assert_eq!(response.status(), 200);
        Self { _connection: connection, events: response.into_body() }
    }

    /// Reads past all that has come so far.
    async fn assert_it_flows(&mut self) {
        while let Some(frame) = futures::FutureExt::now_or_never(self.events.frame()) {
            frame.unwrap().unwrap();
        }
        for _ in 0..20 {
            tokio::time::timeout(PATIENCE, self.events.frame()).await.unwrap().unwrap().unwrap();
        }
    }
}

fn slow_pods(count: usize) -> Vec<Pod> {
    pods_with(count, Options { time_scale: 1.0, ..Options::default() })
}

async fn until_it_exits(podpick: &mut Podpick) {
    assert!(eventually(async || podpick.process.exit_status().ok_or("it still runs".into())).await.success());
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_restarts_and_ten_changes_of_keys_refuse_no_connection_and_cut_no_stream() {
    let pods = slow_pods(2);
    let file = |round| {
        with_keys(pool_of(&pods), ["steady", &format!("key-{round}")].map(|key| entry("a", key, json!({}))))
    };
    let mut podpick = podpick().pools(file(0)).run(2).await;
    let traffic = Traffic::with_key(podpick.address, Some("steady"));
    let (mut from_the_start, mut successors) = (LongStream::begin(podpick.address).await, Vec::new());
    for round in 1..=10 {
        let mut stream = LongStream::begin(podpick.address).await;
        podpick.write("pools.yaml", file(round));
        podpick.ask(&["wait"]).ok();
        for (key, status) in [(round - 1, 401), (round, 200)] {
            assert_eq!(podpick.send(bearing(&format!("key-{key}"), chat("otters", 1))).await.status, status);
        }
        successors.push(Successor::of(&podpick));
        traffic.advance(20).await;
        stream.assert_it_flows().await;
    }
    from_the_start.assert_it_flows().await;
    traffic.stop().await;
    drop(from_the_start);
    until_it_exits(&mut podpick).await;
    for replaced in successors.drain(..9) {
        replaced.until_gone().await;
    }
    let log = podpick.process.log();
    assert!(!log.to_lowercase().contains("warn") && !log.contains("ERROR"), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_podpick_takes_over_only_when_told_to_and_conversations_keep_their_servers() {
    let pods = pods(4);
    let mut podpick = podpick().pools(pool_of(&pods)).run(2).await;
    let mut homes = Vec::new();
    for topic in 0..12 {
        homes.push(podpick.send(chat(topic, 9)).await.ok().pod());
    }
    podpick.until(|status| status.total("served") == 12).await;
    let mut by_mistake = podpick.start_another(&[]);
    eventually(async || by_mistake.exit_status().ok_or("it still runs".into())).await;
    assert!(by_mistake.log().contains("pass --take-over"), "{}", by_mistake.log());

    let traffic = Traffic::start(podpick.address);
    let _new = podpick.start_another(&["--take-over"]);
    until_it_exits(&mut podpick).await;
    traffic.stop().await;
    for (topic, home) in homes.into_iter().enumerate() {
        assert_eq!(podpick.send(chat(topic, 10)).await.ok().pod(), home);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_podpick_that_is_draining_says_so_and_gives_its_ports_to_the_next() {
    let pods = slow_pods(1);
    let mut podpick = podpick().pools(pool_of(&pods)).args(["--grace=1h"]).run(1).await;
    let mut stream = LongStream::begin(podpick.address).await;
    podpick.process.signal(Signal::SIGTERM);
    podpick.until(|status| status.0["draining"] == true).await;
    assert!(podpick.ask(&["status"]).ok().contains("draining: "));
    let _new = podpick.start_another(&[]);
    podpick.until_ok("/readyz").await;
    podpick.send(chat("otters", 1)).await.ok();
    stream.assert_it_flows().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_that_fails_and_a_hangup_leave_the_old_one_serving() {
    let pods = pods(1);
    let mut podpick = podpick().pools(pool_of(&pods)).run(1).await;
    let traffic = Traffic::start(podpick.address);
    podpick.process.signal(Signal::SIGHUP);
    podpick.write("pools.yaml", "pools: [broken");
    assert!(podpick.ask(&["restart"]).error().contains("the restart failed"));
    podpick.write("pools.yaml", pool_of(&pods));
    let mut on_busy_port = podpick.start_another(&["--take-over", &format!("--grpc={}", pods[0].address())]);
    eventually(async || on_busy_port.exit_status().ok_or("it still runs".into())).await;
    assert!(on_busy_port.log().contains("choose another with --grpc"), "{}", on_busy_port.log());
    traffic.advance(20).await;
    traffic.stop().await;
    assert_eq!(podpick.process.exit_status(), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_has_lost_its_keys_lets_nobody_in_by_way_of_a_restart() {
    let pods = pods(1);
    let podpick = podpick().pools(with_keys(pool_of(&pods), [])).run(1).await;
    podpick.write("pools.yaml", pool_of(&pods));
    assert!(podpick.ask(&["restart"]).error().contains("the restart failed"));
    assert!(podpick.process.log().contains("this one would let every client in"));
    assert_eq!(podpick.send(chat("otters", 1)).await.status, 401);
}

#[tokio::test(flavor = "multi_thread")]
async fn stopping_podpick_calls_off_a_restart_that_it_has_begun() {
    let (pods, folder) = (pods(1), tempfile::tempdir().unwrap());
    let (slow_envoy, held) = (folder.path().join("envoy"), folder.path().join("held"));
    let script = format!(
        "#!/bin/sh\nif [ -e {held} ]; then echo $PPID > {held}; exec sleep 100; fi\nexec {} \"$@\"\n",
        envoy::program().display(),
        held = held.display()
    );
    std::fs::write(&slow_envoy, script).unwrap();
    std::fs::set_permissions(&slow_envoy, Permissions::from_mode(0o755)).unwrap();
    let mut podpick =
        podpick().pools(pool_of(&pods)).args([format!("--envoy={}", slow_envoy.display())]).run(1).await;
    std::fs::write(&held, "").unwrap();
    podpick.process.signal(Signal::SIGUSR2);
    let pid =
        async || std::fs::read_to_string(&held).unwrap().trim().parse().map_err(|_| "none starts".into());
    let successor = Successor(eventually(pid).await);
    podpick.process.signal(Signal::SIGTERM);
    until_it_exits(&mut podpick).await;
    successor.until_gone().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn systemd_is_told_when_podpick_is_ready_and_which_process_has_taken_over() {
    let (pods, folder) = (pods(1), tempfile::tempdir().unwrap());
    let systemd = UnixDatagram::bind(folder.path().join("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let next_message = || {
        let mut bytes = [0; 64];
        let length = systemd.recv(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes[..length]).trim().to_owned()
    };
    let mut podpick = podpick()
        .pools(pool_of(&pods))
        .env("NOTIFY_SOCKET", folder.path().join("notify").display())
        .spawn_run(1);
    assert_eq!(next_message(), "READY=1");
    podpick.send(chat("otters", 1)).await.ok();
    podpick.process.signal(Signal::SIGUSR2);
    let successor = Successor(next_message().strip_prefix("MAINPID=").unwrap().parse().unwrap());
    until_it_exits(&mut podpick).await;
    podpick.send(chat("otters", 1)).await.ok();
    assert!(is_running(successor.0));
}
