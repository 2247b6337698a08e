//! Which pod a request goes to.

use std::collections::BTreeSet;

use podpick_harness::client::{CHAT, chat, post, with_header};
use podpick_harness::{eventually, pods};
use podpick_sim::{Options, Pod};

use crate::*;

#[tokio::test]
async fn conversations_on_new_connections_return_to_their_pod_and_use_all_pods() {
    let pods = pods(4);
    let podpick = run(&pods).await;
    let mut homes = Vec::new();
    for topic in 0..24 {
        homes.push(podpick.send(chat(topic, 1)).await.ok().pod());
    }
    assert_eq!(homes.iter().collect::<BTreeSet<_>>().len(), pods.len());
    let mut returned = 0;
    for turn in 2..=6 {
        for (topic, home) in homes.iter_mut().enumerate().rev() {
            let pod = podpick.send(chat(topic, turn)).await.ok().pod();
            returned += usize::from(std::mem::replace(home, pod) == pod);
        }
    }
    assert!(returned * 100 >= 24 * 5 * 95, "{returned} of 120 turns returned");
    let served: Vec<_> = pods.iter().map(Pod::served).collect();
    podpick.until(|status| status.each("served") == served).await;
}

#[tokio::test]
async fn a_prompt_spelt_differently_finds_the_same_pod_and_arrives_byte_for_byte() {
    let pods = pods(4);
    let podpick = run(&pods).await;
    let text = "é/\\n".repeat(200);
    let plain = format!(r#"{{"model":"sim","messages":[{{"role":"user","content":"{text}"}}]}}"#);
    let escaped = text.replace('é', "\\u00E9").replace('/', "\\/");
    let odd = format!(
        "{{ \"messages\" : [{{\"content\":\"{escaped}\",\n\t\"r\\u006fle\":\"user\"}}], \"n\":1.0e0, \"model\":\"sim\"}}\n"
    );
    let home = podpick.send(post(CHAT, plain)).await.ok().pod();
    for _ in 0..3 {
        assert_eq!(podpick.send(post(CHAT, odd.clone())).await.ok().pod(), home);
    }
    assert_eq!(pod_at(&pods, home).last_request().unwrap().body, odd);
}

#[tokio::test]
async fn the_list_is_distinct_bracketed_and_replaces_the_clients_own() {
    let mut pods = pods(3);
    pods.push(Pod::start(Options { listen: "[::1]:0".parse().unwrap(), ..Options::default() }).unwrap());
    let podpick = run(&pods).await;
    let mut served = BTreeSet::new();
    for topic in 0..12 {
        let request = with_header(chat(topic, 1), DESTINATION, pods[0].address().to_string());
        let reply = podpick.send(with_header(request, DESTINATION, "127.0.0.1:1")).await.ok();
        let list = list_seen_by(pod_at(&pods, reply.pod()));
        assert_eq!((list[0], list.iter().collect::<BTreeSet<_>>().len()), (reply.pod(), 3));
        assert_eq!(reply.header(SERVED), Some(reply.pod().to_string().as_str()));
        served.insert(reply.pod());
    }
    assert_eq!(served.len(), 4);
}

#[tokio::test]
async fn a_long_queue_on_its_pod_moves_a_conversation() {
    let pods = pods(2);
    let podpick = run(&pods).await;
    let home = podpick.send(chat("otters", 3)).await.ok().pod();
    pod_at(&pods, home).set_extra_load(40, 8);
    podpick.until(|status| status.endpoint(home)["load"]["waiting"] == 40).await;
    eventually(async || {
        let pod = podpick.send(chat("otters", 4)).await.ok().pod();
        if pod == home { Err("it stays with the queue".into()) } else { Ok(()) }
    })
    .await;
}
