//! A second listener's requests go by that listener's settings.

use super::*;
use crate::event::Choice;

const ONE_AT_A_TIME: &str = r#"{"saturation": {"maxRequests": 1}, "flowControl": {"timeoutMs": 4000}}"#;

impl Rig {
    fn decide_under(&mut self, config: &str, pick: Pick) -> (RequestId, Decision) {
        self.next_id += 1;
        let config = PluginConfig::parse(config.as_bytes()).unwrap();
        let pick = Pick { may_wait: true, ..pick };
        (self.next_id, self.router.pick_under(Some(&config), self.now, self.next_id, pick))
    }

    fn choice_under(&mut self, config: &str, pick: Pick) -> Choice {
        self.decide_under(config, pick).1.into_choice().unwrap()
    }
}

#[portable_test]
fn its_tenants_are_charged_for_their_output() {
    let mut rig = Rig::new(1);
    let mut ask = |tenant| rig.decide_under(ONE_AT_A_TIME, Pick { tenant: Some(tenant), ..pick([1]) }).0;
    let [running, wordy, _next_of_wordy, brief, next_of_brief] = [9, 1, 1, 2, 2].map(&mut ask);
    let mut finish = |id, output| {
        let usage = Some(Usage { output: Some(output), ..Usage::default() });
        rig.tell(id, Progress { usage, finished: true, ..Progress::default() });
        rig.router.poll_decision().unwrap().0
    };
    assert_eq!([finish(running, 1), finish(wordy, 100_000), finish(brief, 1)], [wordy, brief, next_of_brief]);
}

#[portable_test]
fn a_wait_goes_on_from_where_an_earlier_router_left_it() {
    for config in [ONE_AT_A_TIME, "{}"] {
        let mut rig = Rig::with_config(1, config);
        rig.wait(10 * SECOND);
        rig.decide_under(ONE_AT_A_TIME, long(0));
        let (id, _) = rig.decide_under(ONE_AT_A_TIME, Pick { waited: 3 * SECOND, ..long(1) });
        rig.wait(SECOND - 1);
        assert_eq!(rig.router.poll_decision(), None);
        rig.wait(1);
        assert_eq!(rig.router.poll_decision(), Some((id, Decision::Refuse(Rejection::Expired))));
    }
}

#[portable_test]
fn it_names_ranks_or_not_as_its_own_settings_say() {
    const TO_RANKS: &str = r#"{"routeToRanks": true}"#;
    const TO_PODS: &str = r#"{"routeToRanks": false}"#;
    for (own, other) in [(TO_RANKS, TO_PODS), (TO_PODS, TO_RANKS)] {
        let mut rig = Rig::with_config(2, own);
        rig.choice_under(other, long(0));
        rig.set_loads(vec![Load { ranks: vec![RankLoad::default(); 4], ..fresh(0, 0) }; 2]);
        for (config, names_rank) in [(TO_RANKS, true), (TO_PODS, false)] {
            let choice = rig.choice_under(config, long(1));
            assert_eq!(choice.rank.is_some(), names_rank, "{config} beside {own}");
            assert_eq!(
                BTreeSet::from_iter(choice.endpoints),
                PODS[..2].iter().map(|pod| pod.to_string()).collect()
            );
        }
    }
}

#[portable_test]
fn its_selector_does_not_touch_the_other_listeners_requests() {
    let mut rig = Rig::new(2);
    rig.set_roles(&["decode", ""]);
    let only_labelled = r#"{"selector": {"matchLabels": {"llm-d.ai/role": "decode"}}}"#;
    assert_eq!(rig.choice_under(only_labelled, long(0)).endpoints, [PODS[0]]);
    assert_eq!(rig.peek(long(1)).len(), 2);
}

#[portable_test]
fn requests_keep_their_order_under_a_new_router_in_whatever_order_they_ask_again() {
    let config = r#"{"saturation": {"maxRequests": 1}, "flowControl": {"maxRequests": 3}}"#;
    let (mut old, mut new) = (Rig::with_config(1, config), Rig::with_config(1, config));
    let request = |waited| Pick { may_wait: true, waited, ..long(0) };
    let [running, first, second, third] = [(); 4].map(|()| {
        old.wait(MILLISECOND);
        old.decide(request(0)).0
    });
    new.now = old.now;
    new.inherit_from(&mut old);
    // A worker knows only roughly how long its request has waited.
    for id in [third, second, first] {
        assert_eq!(new.router.pick(new.now, id, request(1)), Decision::Queued);
    }
    new.router.pick(new.now, 99, Pick { priority: 1, ..request(0) });
    assert_eq!(new.router.poll_decision(), Some((third, Decision::Refuse(Rejection::QueueFull))));
    for (ended, next) in [(running, 99), (99, first), (first, second)] {
        new.tell(ended, Progress::finished());
        assert_eq!(new.router.poll_decision().map(|(id, _)| id), Some(next));
    }
}
