//! `/metrics`. It is made from the status on each scrape, so series leave with their pod.

mod encoding;
mod flows;
mod tables;

use std::fmt;
use std::sync::Arc;

use podpick_wire::counters::Count;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::registry::Registry;

use self::encoding::{FIRST_TOKEN, Labels, OUTPUT_TOKEN, encode, encode_times};
use self::tables::*;
use super::document::{MissingGateway, PoolStatus, Status};

const RESPONSE_CLASSES: [(&str, Count); 4] = [
    ("2xx", Count::Responses2xx),
    ("3xx", Count::Responses3xx),
    ("4xx", Count::Responses4xx),
    ("5xx", Count::Responses5xx),
];

pub fn page(status: Arc<Status>) -> String {
    let mut registry = Registry::default();
    registry.register_collector(Box::new(Snapshot(status)));
    let mut page = String::new();
    text::encode(&mut page, &registry).expect("writing to a String cannot fail");
    page
}

struct Snapshot(Arc<Status>);

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Snapshot")
    }
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        // A standby knows the pools too, and its series would double every sum.
        let own_pools = if self.0.leader { &self.0.pools[..] } else { &[] };
        let (encoder, pools) = (&mut encoder, || own_pools.iter());
        encode(encoder, CONTROLLER, [(&*self.0, Vec::new())].into_iter())?;
        encode(
            encoder,
            GATEWAY,
            self.0.gateways.iter().map(|gateway| (gateway, vec![("gateway", gateway.id.as_str())])),
        )?;
        let refusals = self.0.refused.iter().map(|(code, count)| (count, vec![("reason", code.as_str())]));
        encode(encoder, GATEWAY_REFUSED, refusals)?;
        let missing = self.0.missing_gateways.iter().map(|missing| {
            let MissingGateway { namespace, gateway, pod, .. } = missing;
            (missing, vec![("namespace", namespace.as_str()), ("gateway", gateway), ("pod", pod)])
        });
        encode(encoder, MISSING_GATEWAY, missing)?;
        for (key, metrics) in [("name", NAMED_POOL), ("inference_pool", FLOW_CONTROL), ("pool", POOL)] {
            encode(encoder, metrics, pools().map(|pool| (pool, labels(key, pool, []))))?;
        }
        encode(
            encoder,
            REFUSED,
            pools().flat_map(|pool| {
                pool.refused.iter().map(|(code, count)| (count, labels("pool", pool, [("reason", code)])))
            }),
        )?;

        let pods = || pools().flat_map(|pool| pool.endpoints.iter().map(move |pod| (pool, pod)));
        let pod_rows = || {
            pods().map(|(pool, pod)| {
                (pod, labels("pool", pool, [("pod", &pod.name), ("address", &pod.address)]))
            })
        };
        let pod_totals = || pod_rows().map(|(pod, labels)| (&pod.totals.counters, labels));
        encode(encoder, ENDPOINT, pod_rows())?;
        encode(encoder, ENDPOINT_TOTALS, pod_totals())?;
        encode_times(encoder, "podpick_first_token_seconds", &FIRST_TOKEN, pod_totals())?;
        encode_times(encoder, "podpick_output_token_seconds", &OUTPUT_TOKEN, pod_totals())?;
        let responses: Vec<_> = pod_totals()
            .flat_map(|(counters, labels)| {
                RESPONSE_CLASSES
                    .map(|(class, count)| (counters.get(count), [&labels[..], &[("class", class)]].concat()))
            })
            .collect();
        encode(encoder, RESPONSES, responses.iter().map(|(count, labels)| (count, labels.clone())))?;
        let stages = pools().flat_map(|pool| {
            pool.saturation
                .iter()
                .map(|(stage, value)| (value, labels("inference_pool", pool, [("stage", stage)])))
        });
        encode(encoder, SATURATION, stages)?;
        flows::encode_flows(encoder, own_pools)?;
        encode(
            encoder,
            PER_POD_QUEUE,
            pods().map(|(pool, pod)| {
                (pod, labels("name", pool, [("model_server_pod", &pod.name), ("address", &pod.address)]))
            }),
        )?;

        let models = || {
            pools().flat_map(|pool| {
                pool.by_model.iter().map(|(model, totals)| {
                    (
                        &totals.counters,
                        labels("pool", pool, [("model_name", model), ("target_model_name", model)]),
                    )
                })
            })
        };
        encode(encoder, MODEL, models())?;
        encode_times(encoder, "llm_d_epp_request_ttft_seconds", &FIRST_TOKEN, models())
    }
}

fn labels<'a, const N: usize>(
    key: &'static str,
    pool: &'a PoolStatus,
    more: [(&'static str, &'a str); N],
) -> Labels<'a> {
    let namespace = (!pool.namespace.is_empty()).then_some(("namespace", pool.namespace.as_str()));
    [(key, pool.name.as_str())].into_iter().chain(namespace).chain(more).collect()
}

#[cfg(test)]
mod tests {
    use podpick_wire::counters::Counters;

    use super::*;
    use crate::status::EndpointStatus;

    #[test]
    fn a_hostile_name_stays_inside_its_label() {
        let mut counters = Counters::default();
        counters.add(Count::Served, 3);
        let pod = EndpointStatus {
            name: "a\"} 1\nevil\\".into(),
            address: "x".into(),
            totals: counters.into(),
            ..Default::default()
        };
        let pool = PoolStatus { name: "p".into(), ready: 1, endpoints: vec![pod], ..PoolStatus::default() };
        let page = page(Arc::new(Status { leader: true, pools: vec![pool], ..Status::default() }));
        assert!(page.contains("inference_pool_ready_pods{name=\"p\"} 1\n"), "{page}");
        assert!(
            page.contains(r#"podpick_served_total{pool="p",pod="a\"} 1\nevil\\",address="x"} 3"#),
            "{page}"
        );
    }
}
