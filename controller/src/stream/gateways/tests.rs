use podpick_wire::counters::Count;
use podpick_wire::state::{Endpoint, Pool};

use super::*;

fn state(version: u64) -> State {
    let endpoints = vec![Endpoint { address: "a".into(), ..Endpoint::default() }];
    State {
        version,
        pools: vec![Pool { name: "p".into(), endpoints, ..Pool::default() }],
        ..State::default()
    }
}

fn connect(gateways: &mut Gateways, epoch: u64) -> Option<StreamId> {
    gateways
        .handle_hello(
            &Hello { gateway: "g".into(), epoch, config: "{}".into(), ..Hello::default() },
            Credential::default(),
        )
        .map(|(stream, _)| stream)
}

fn report(series: u64, served: u64, in_flight: u32) -> Vec<podpick_wire::proto::Report> {
    let mut counters = Counters::default();
    counters.add(Count::Served, served);
    vec![
        Report {
            pool: "p".into(),
            subject: Subject::Endpoint("a".into()),
            levels: Levels { in_flight, ..Levels::default() },
            counters,
            series,
        }
        .into(),
    ]
}

#[test]
fn counters_add_up_once_across_reconnects_and_owners() {
    let mut gateways = Gateways::default();
    gateways.handle_state(&state(1));
    for (epoch, reports) in [
        (1, report(1, 5, 9)),
        (1, report(1, 6, 9)),
        (2, report(1, 7, 9)),
        (2, report(1, 6, 9)),
        (3, report(2, 10, 1)),
    ] {
        let stream = connect(&mut gateways, epoch).unwrap();
        gateways.handle_message("g", stream, ToController { reports, ..ToController::default() });
    }
    let key = ("p".into(), Subject::Endpoint("a".into()));
    assert_eq!(gateways.totals.get(&key).get(Count::Served), 17);
    assert_eq!(Vec::from_iter(gateways.levels(&key).map(|levels| levels.in_flight)), [1]);
    assert_eq!(connect(&mut gateways, 1), None);
}

#[test]
fn a_stream_that_was_given_up_does_not_displace_the_live_one() {
    let mut gateways = Gateways::default();
    gateways.handle_state(&state(1));
    let [live, given_up] = [(); 2].map(|()| connect(&mut gateways, 1).unwrap());
    let ack = Some(Ack { version: 1, rejection: String::new() });
    gateways.handle_message("g", live, ToController { ack, ..ToController::default() });
    gateways.handle_close("g", given_up);
    assert!(gateways.by_id["g"].is_connected() && gateways.by_id["g"].version() == Some(1));
}

#[test]
fn a_gateway_that_is_between_two_streams_can_still_be_asked() {
    let mut gateways = Gateways::default();
    gateways.handle_state(&state(1));
    let stream = connect(&mut gateways, 1).unwrap();
    assert!(gateways.one_to_ask(None).is_none());
    let ack = Some(Ack { version: 1, rejection: String::new() });
    gateways.handle_message("g", stream, ToController { ack, ..ToController::default() });
    gateways.handle_close("g", stream);
    assert_eq!(gateways.one_to_ask(None).map(|(id, _)| id), Some("g"));
}

#[test]
fn a_later_version_counts_as_having_reached_an_earlier_one_and_history_is_bounded() {
    let mut gateways = Gateways::default();
    let stream = connect(&mut gateways, 1).unwrap();
    for version in 1..=50 {
        gateways.handle_state(&state(version));
        let ack = Some(Ack { version, rejection: String::new() });
        gateways.handle_message("g", stream, ToController { ack, ..ToController::default() });
    }
    gateways.handle_state(&state(51));
    let gateway = &gateways.by_id["g"];
    assert_eq!(
        [3, 50, 51, 999].map(|version| gateways.has_reached(gateway, version)),
        [true, true, false, false]
    );
    assert_eq!(gateway.history.len(), HISTORY);
}

#[test]
fn a_tenants_gateway_can_report_nothing_of_anothers_pool() {
    let mut gateways = Gateways::default();
    gateways.handle_state(&state(1));
    let hello = Hello { gateway: "g".into(), ..Hello::default() };
    let (stream, _) =
        gateways.handle_hello(&hello, Credential { tenant: Some("b".into()), is_previous: false }).unwrap();
    gateways.handle_message(
        "g",
        stream,
        ToController { reports: report(1, 5, 9), ..ToController::default() },
    );
    let key = ("p".into(), Subject::Endpoint("a".into()));
    assert_eq!((gateways.totals.get(&key).get(Count::Served), gateways.levels(&key).count()), (0, 0));
}

#[test]
fn a_tenant_has_a_bounded_number_of_gateways_and_those_that_have_left_make_room() {
    let mut gateways = Gateways::default();
    let join = |gateways: &mut Gateways, tenant: &str, number: usize| {
        let hello = Hello { gateway: format!("{tenant}/{number}"), ..Hello::default() };
        let accepted =
            gateways.handle_hello(&hello, Credential { tenant: Some(tenant.into()), is_previous: false });
        accepted.map(|(stream, _)| stream)
    };
    let streams: Vec<_> =
        (0..=MOST_OF_A_TENANT).filter_map(|number| join(&mut gateways, "a", number)).collect();
    assert!(streams.len() == MOST_OF_A_TENANT && join(&mut gateways, "b", 0).is_some());
    gateways.handle_close("a/0", streams[0]);
    assert!(join(&mut gateways, "a", 999).is_some() && !gateways.by_id.contains_key("a/0"));
}
