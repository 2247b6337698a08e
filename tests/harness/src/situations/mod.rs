//! Pools with sick pods, and what podpick must make of them. Each is an end-to-end test and a row of `make chaos`.
//!
//! A situation panics if podpick does not do what it should, and otherwise returns what it saw in a few words.

mod absent;
mod broken;
mod crowded;
mod mixed;

use std::net::SocketAddr;

use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt, stream};
use podpick_sim::Pod;

pub use self::absent::*;
pub use self::broken::*;
pub use self::crowded::*;
pub use self::mixed::*;
use crate::client::{Reply, streamed_chat, try_send};
use crate::podpick::{Podpick, Setup, pool_of};

const WORKERS: usize = 4;
const CLIENTS: usize = 4;

type Situation = fn(Setup) -> LocalBoxFuture<'static, String>;

pub const ALL: [(&str, Situation); 13] = [
    ("two pods of three fail before the first token", |setup| mixed_faults(setup, 10_000).boxed_local()),
    ("a pod sends only an error event", |setup| error_events(setup).boxed_local()),
    ("a pod's streams break", |setup| broken_streams(setup).boxed_local()),
    ("a pod has another API key", |setup| wrong_key(setup).boxed_local()),
    ("a pod never gives a token", |setup| no_tokens(setup).boxed_local()),
    ("two pods have slow pages, and a third fails", |setup| slow_pages(setup).boxed_local()),
    ("six of eight pods are loading", |setup| loading(setup).boxed_local()),
    ("a pod is asleep", |setup| asleep(setup).boxed_local()),
    ("five of eight pods die together", |setup| mass_death(setup).boxed_local()),
    ("a client's requests fail on any pod", |setup| poison(setup).boxed_local()),
    ("the engines' queues are full", |setup| full_queues(setup).boxed_local()),
    ("an idle SGLang keeps its gauges", |setup| held_gauges(setup).boxed_local()),
    ("every pod refuses connections", |setup| all_refuse(setup).boxed_local()),
];

async fn run(setup: Setup, pods: &[Pod]) -> Podpick {
    setup.pools(pool_of(pods)).run(WORKERS).await
}

fn is_whole(reply: &Reply) -> bool {
    reply.status == 200
        && reply.text().contains("finish_reason\":\"length")
        && reply.text().ends_with("[DONE]\n\n")
}

/// Streams this many new conversations from a few clients at once. Returns how many failed.
async fn failures_among(address: SocketAddr, name: &str, count: usize) -> usize {
    let replies = stream::iter(0..count).map(|n| try_send(address, streamed_chat(format!("{name} {n}"), 4)));
    let replies: Vec<_> = replies.buffer_unordered(CLIENTS).collect().await;
    replies.iter().filter(|reply| !reply.as_ref().is_ok_and(is_whole)).count()
}

/// Waits until status gives the pod this state, and returns the reason.
async fn until_state(podpick: &Podpick, pod: &Pod, state: &str) -> String {
    let status = podpick.until(|status| status.endpoint(pod.address())["state"] == state).await;
    status.endpoint(pod.address())["reason"].as_str().unwrap_or_default().to_owned()
}
