//! Elects the one replica that gateways talk to, by a Kubernetes Lease.
//!
//! The leader leads until it sees another holder. While the API server is away nobody can take over, so
//! stepping down would only leave the gateways with no controller at all.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, ResourceExt};
use tokio::time::{Instant, sleep, timeout};

use crate::hub::Hub;

const POLL: Duration = Duration::from_millis(500);
/// A holder that has not renewed for this long, by our own clock, has gone.
const DURATION: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct Candidate {
    api: Api<Lease>,
    name: String,
    identity: String,
}

impl Candidate {
    /// `lease` is `NAMESPACE/NAME`, or a name in the client's own namespace.
    pub fn new(client: kube::Client, lease: &str) -> Self {
        let own = client.default_namespace().to_owned();
        let (namespace, name) = lease.split_once('/').unwrap_or((&own, lease));
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "podpick".to_owned());
        let identity =
            format!("{host}_{:08x}", std::process::id() ^ Timestamp::now().subsec_nanosecond() as u32);
        Self { api: Api::namespaced(client, namespace), name: name.to_owned(), identity }
    }

    pub async fn run(self, hub: Arc<Hub>) -> anyhow::Result<()> {
        // A replica that does not know the pools would have nothing to lead with.
        hub.subscribe().wait_for(Option::is_some).await?;
        let mut seen = (None, Instant::now());
        loop {
            let cause = match timeout(DURATION / 2, self.try_to_hold(&mut seen)).await {
                Ok(Ok(holder)) => {
                    let leads = holder == self.identity;
                    hub.set_leading(leads);
                    hub.set_warning(
                        "lease",
                        (!leads).then(|| format!("this is a standby: gateways are with {holder}")),
                    );
                    None
                }
                // Another replica wrote first.
                Ok(Err(kube::Error::Api(status))) if status.code == 409 => None,
                Ok(Err(error)) => Some(error.to_string()),
                Err(_) => Some("no answer in time".to_owned()),
            };
            if cause.is_some() {
                // The holder may have been unable to renew for the same reason, so its time starts again.
                seen.1 = Instant::now();
            }
            hub.set_problem(
                "lease",
                cause.map(|cause| format!("cannot use the Lease {}: {cause}", self.name)),
            );
            sleep(POLL).await;
        }
    }

    /// Lets a standby take over at once.
    pub async fn resign(&self) {
        let release = async {
            let lease = self.api.get(&self.name).await?;
            if holder(&lease) == Some(&self.identity) {
                self.api
                    .replace(
                        &self.name,
                        &PostParams::default(),
                        &Lease { spec: Some(LeaseSpec::default()), ..lease },
                    )
                    .await?;
            }
            kube::Result::Ok(())
        };
        let _: Result<kube::Result<()>, _> = timeout(Duration::from_secs(1), release).await;
    }

    /// Returns the holder. `seen` is the Lease's last version, and when we first saw that.
    async fn try_to_hold(&self, seen: &mut (Option<String>, Instant)) -> kube::Result<String> {
        let spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        });
        let Some(lease) = self.api.get_opt(&self.name).await? else {
            let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
            self.api.create(&PostParams::default(), &Lease { metadata, spec }).await?;
            return Ok(self.identity.clone());
        };
        if lease.resource_version() != seen.0 {
            *seen = (lease.resource_version(), Instant::now());
        }
        match holder(&lease) {
            Some(other) if *other != self.identity && seen.1.elapsed() < DURATION => Ok(other.clone()),
            _ => self
                .api
                .replace(&self.name, &PostParams::default(), &Lease { spec, ..lease })
                .await
                .map(|_| self.identity.clone()),
        }
    }
}

fn holder(lease: &Lease) -> Option<&String> {
    lease.spec.as_ref()?.holder_identity.as_ref().filter(|holder| !holder.is_empty())
}
