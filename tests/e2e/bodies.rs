//! Requests of every shape route, and none hangs.

use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Frame;
use podpick_harness::client::{
    CHAT, Connection, chat, chat_body, post, post_frames, streamed_chat, try_send, with_header,
};
use podpick_harness::process::memory_mib;
use podpick_harness::{PATIENCE, envoy, pods, pods_with};
use podpick_sim::{Fault, Options};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::*;

const MIB: usize = 1 << 20;

/// A valid chat request of exactly `size` bytes, mostly in a key that the pod does not count as prompt.
fn padded_chat(size: usize) -> Bytes {
    let start = format!("{},\"user\":\"", chat_body("otters", 1).to_string().trim_end_matches('}'));
    format!("{start}{}\"}}", "x".repeat(size - start.len() - 2)).into()
}

fn in_frames(body: Bytes, size: usize) -> impl futures::Stream<Item = Frame<Bytes>> {
    stream::iter(
        (0..body.len())
            .step_by(size)
            .map(move |start| Frame::data(body.slice(start..body.len().min(start + size)))),
    )
}

fn slowly(frames: impl futures::Stream<Item = Frame<Bytes>>) -> impl futures::Stream<Item = Frame<Bytes>> {
    frames.then(|frame| async {
        tokio::time::sleep(Duration::from_millis(3)).await;
        frame
    })
}

#[tokio::test]
async fn odd_requests_reach_a_pod_unchanged() {
    let pods = pods(2);
    let podpick = run(&pods).await;
    podpick.send(get("/v1/models")).await.ok();
    podpick
        .send(with_header(with_header(chat("otters", 1), "x-odd", b"\xff\xfe"), DESTINATION, b"\xff"))
        .await
        .ok();
    let deep = format!("{{\"messages\":{}1{}}}", "[{\"content\":".repeat(100_000), "}]".repeat(100_000));
    for body in [&b""[..], b"{\"messages\": [", b"\xff\xfe\x00", b"{\"model\": \"\\ud800\"}", deep.as_bytes()]
    {
        let reply = podpick.send(post(CHAT, body.to_vec())).await;
        assert_eq!(reply.status, 400, "the pod is the judge");
        assert_eq!(pod_at(&pods, reply.pod()).last_request().unwrap().body, body);
    }
}

#[tokio::test]
async fn a_chunked_upload_is_read_like_any_other() {
    let pods = pods(4);
    let podpick = run(&pods).await;
    let body = Bytes::from(chat_body("otters", 3).to_string());
    let home = podpick.send(post(CHAT, body.clone())).await.ok().pod();
    assert_eq!(podpick.send(post_frames(CHAT, slowly(in_frames(body.clone(), 100)))).await.ok().pod(), home);
    assert_eq!(pod_at(&pods, home).last_request().unwrap().body, body);
}

#[tokio::test]
async fn http2_with_trailers_is_read_like_any_other() {
    let pods = pods(4);
    let podpick = run(&pods).await;
    let body = Bytes::from(chat_body("otters", 3).to_string());
    let home = podpick.send(post(CHAT, body.clone())).await.ok().pod();
    let mut http2 = Connection::open(podpick.address, true).await.unwrap();
    let trailers = || {
        stream::iter([Frame::trailers(
            [("x-sum".parse().unwrap(), "1".parse().unwrap())].into_iter().collect(),
        )])
    };
    assert_eq!(
        http2
            .send(post_frames(CHAT, in_frames(body.clone(), 500).chain(trailers())))
            .await
            .unwrap()
            .ok()
            .pod(),
        home
    );
    assert_eq!(pod_at(&pods, home).last_request().unwrap().body, body);
    assert_eq!(http2.send(post_frames(CHAT, trailers())).await.unwrap().status, 400);
    http2.send(post_frames("/v1/audio/transcriptions", trailers())).await.unwrap().ok();
}

#[tokio::test]
async fn an_upload_to_an_unread_path_arrives_whole() {
    let pods = pods(2);
    let podpick = run(&pods).await;
    let body: Bytes = (0..3 * MIB).map(|index| (index % 251) as u8).collect();
    for request in [
        post("/v1/audio/transcriptions", body.clone()),
        post_frames("/v1/audio/transcriptions", slowly(in_frames(body.clone(), MIB / 4))),
    ] {
        let seen = pod_at(&pods, podpick.send(request).await.ok().pod()).last_request().unwrap();
        assert!(seen.body == body && !seen.headers.keys().any(|name| name.as_str().starts_with("x-podpick")));
    }
}

#[tokio::test]
async fn a_body_of_32_mib_routes_and_falls_back() {
    let mut pods = pods(3);
    rank_in_order(&pods);
    let podpick = run_unscraped(&pods).await;
    until_listed_in_order(&podpick, &pods).await;
    pods[0].kill().await;
    pods[1].set_fault(Fault::Status(503));
    let body = padded_chat(32 * MIB);
    for (http2, request) in [
        (false, post(CHAT, body.clone())),
        (true, post(CHAT, body.clone())),
        (false, post_frames(CHAT, in_frames(body.clone(), MIB))),
    ] {
        let reply = Connection::open(podpick.address, http2).await.unwrap().send(request).await.unwrap();
        assert_eq!(reply.ok().pod(), pods[2].address());
        assert!(pods[2].last_request().unwrap().body == body);
    }
}

#[tokio::test]
async fn a_body_past_the_cap_gets_413_without_being_sent_in_full() {
    let pods = pods(1);
    let podpick = podpick().pools(pool_of(&pods)).config(r#"{"maxBodyBytes": 5000}"#).run(WORKERS).await;
    for rest in [
        "content-length: 5001\r\n\r\n".to_owned(),
        format!("transfer-encoding: chunked\r\n\r\n1400\r\n{}\r\n", "x".repeat(0x1400)),
    ] {
        let mut socket = tokio::net::TcpStream::connect(podpick.address).await.unwrap();
        socket.write_all(format!("POST {CHAT} HTTP/1.1\r\nhost: a\r\n{rest}").as_bytes()).await.unwrap();
        let mut response = String::new();
        tokio::time::timeout(PATIENCE, socket.read_to_string(&mut response)).await.unwrap().unwrap();
        assert!(
            response.starts_with("HTTP/1.1 413") && response.contains("5000 bytes (maxBodyBytes)"),
            "{response}"
        );
    }
    podpick.send(post(CHAT, padded_chat(5000))).await.ok();
    podpick.send(post("/v1/audio/transcriptions", vec![0; 9000])).await.ok();
}

/// docs/access.md states this budget.
#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(target_os = "linux"), ignore = "reads /proc")]
async fn a_hundred_large_uploads_at_once_stay_within_the_memory_budget() {
    let pods = pods_with(2, Options { hollow: true, ..Options::default() });
    let podpick = run(&pods).await;
    let pid = envoy::real_pid(podpick.status().await.envoy().unwrap().1);
    // Under ext-proc, the picker holds the bodies, and it runs in podpick's own process.
    let processes = [("Envoy", pid), ("podpick", podpick.process.pid())];
    let (idle, body) = (processes.map(|(_, pid)| memory_mib(pid, "VmRSS")), padded_chat(32 * MIB));
    // No upload ends until all have sent nearly everything, so holding them all would take 3,200 MiB.
    let nearly_sent = std::sync::Arc::new(tokio::sync::Barrier::new(100));
    let uploads = (0..100).map(|index| {
        let (barrier, last) = (nearly_sent.clone(), body.slice(body.len() - 1..));
        let end = stream::once(async move { (barrier.wait().await, Frame::data(last)).1 });
        let request = post_frames(CHAT, in_frames(body.slice(..body.len() - 1), MIB / 4).chain(end));
        let request = if index % 2 == 0 {
            with_header(request, "content-length", body.len().to_string())
        } else {
            request
        };
        tokio::spawn(try_send(podpick.address, request))
    });
    let mut uploads: stream::FuturesUnordered<_> = uploads.collect();
    while let Some(upload) = uploads.next().await {
        upload.unwrap().unwrap().ok();
    }
    for ((name, pid), idle) in processes.into_iter().zip(idle) {
        let growth = memory_mib(pid, "VmHWM") - idle;
        println!("{name} grew by {growth:.0} MiB");
        assert!(growth < 2.0 * 256.0 + 100.0 * 8.0, "{name} grew by {growth} MiB");
    }
}

#[tokio::test]
async fn events_reach_the_client_as_they_are_made() {
    // This response would take ten minutes, so any event that arrives was not held for its end.
    let pods = pods_with(1, Options { time_scale: 1.0, ..Options::default() });
    let podpick = run(&pods).await;
    let mut connection = Connection::open(podpick.address, false).await.unwrap();
    let mut body = connection.begin(streamed_chat("otters", 100_000)).await.unwrap().into_body();
    for _ in 0..5 {
        let frame = tokio::time::timeout(PATIENCE, body.frame()).await.unwrap().unwrap().unwrap();
        assert!(frame.into_data().unwrap().starts_with(b"data: {"));
    }
}
