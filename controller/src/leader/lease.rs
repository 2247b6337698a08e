//! Elects the one replica that gateways talk to, by a Kubernetes Lease.
//!
//! A leader that cannot renew does not know whether another has taken over. Stepping down for good would leave the
//! gateways without a controller whenever the API server is away. So it turns them away for a moment, again and again:
//! if another replica leads they find it and stay there, and otherwise they come back.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, ResourceExt};
use tokio::time::{Instant, sleep, timeout};

use super::{Leadership, Role};
use crate::Controller;

/// How often the Lease is read or renewed. A standby takes over within this time after a leader resigns.
const POLL: Duration = Duration::from_millis(500);
/// A holder that has not renewed for this long, by our own clock, has gone.
const DURATION: Duration = Duration::from_secs(4);
/// For how long gateways are turned away: long enough for a gateway to try several times, and too short for its load figures to expire.
const TURN_AWAY: Duration = Duration::from_millis(1500);
/// The time between two such pauses, in which gateways that came back get fresh load figures.
const SERVE_UNCONFIRMED: Duration = Duration::from_secs(5);
/// The holder's admin address.
const ADMIN_ANNOTATION: &str = "podpick/admin";
const POD_IP_VARIABLE: &str = "POD_IP";

/// The Lease's last version, and when we first saw that.
struct Seen {
    version: Option<String>,
    since: Instant,
}

#[derive(Clone)]
pub struct Candidate {
    api: Api<Lease>,
    name: String,
    identity: String,
    /// Where the other replicas can reach this one.
    admin: Option<String>,
    controller: Arc<Controller>,
}

impl Candidate {
    /// `lease` is `NAMESPACE/NAME`, or a name in the client's own namespace. `admin` is this replica's admin address.
    /// The replica is a standby from now on, until [`Self::run`] has won the Lease.
    pub fn new(controller: Arc<Controller>, client: kube::Client, lease: &str, admin: SocketAddr) -> Self {
        controller.leadership.set_role(Role::Standby(None));
        let own = client.default_namespace().to_owned();
        let (namespace, name) = lease.split_once('/').unwrap_or((&own, lease));
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "podpick".to_owned());
        let pod_ip = std::env::var(POD_IP_VARIABLE).ok().and_then(|ip| ip.parse().ok());
        let ip = if admin.ip().is_unspecified() { pod_ip } else { Some(admin.ip()) };
        Self {
            api: Api::namespaced(client, namespace),
            name: name.to_owned(),
            identity: format!("{host}_{:08x}", fastrand::u32(..)),
            admin: ip.map(|ip| SocketAddr::new(ip, admin.port()).to_string()),
            controller,
        }
    }

    pub async fn run(self) -> anyhow::Result<()> {
        // A replica that does not know the pools would have nothing to lead with.
        self.controller.states().wait_for(Option::is_some).await?;
        tokio::select! {
            never = self.campaign() => never,
            never = turn_gateways_away_while_unconfirmed(&self.controller.leadership) => never,
        }
    }

    async fn campaign(&self) -> anyhow::Result<()> {
        let Controller { leadership, diagnostics, .. } = &*self.controller;
        let (mut seen, mut renewed) = (Seen { version: None, since: Instant::now() }, Instant::now());
        loop {
            let cause = match timeout(DURATION / 2, self.try_to_hold(&mut seen)).await {
                Ok(Ok(None)) => {
                    renewed = Instant::now();
                    leadership.set_role(Role::Leader);
                    diagnostics.set_warning("lease", None);
                    None
                }
                Ok(Ok(Some(lease))) => {
                    leadership.set_role(Role::Standby(lease.annotations().get(ADMIN_ANNOTATION).cloned()));
                    let holder = holder(&lease).cloned().unwrap_or_default();
                    diagnostics
                        .set_warning("lease", Some(format!("this is a standby: gateways are with {holder}")));
                    None
                }
                // Another replica wrote first.
                Ok(Err(kube::Error::Api(status))) if status.code == 409 => None,
                Ok(Err(error)) => Some(error.to_string()),
                Err(_) => Some("no answer in time".to_owned()),
            };
            if cause.is_some() {
                // The holder may have been unable to renew for the same reason, so its time starts again.
                seen.since = Instant::now();
                if leadership.role() == Role::Leader && renewed.elapsed() >= DURATION {
                    leadership.set_role(Role::Unconfirmed);
                }
            }
            diagnostics.set_error(
                "lease",
                cause.map(|cause| format!("cannot use the Lease {}: {cause}", self.name)),
            );
            sleep(POLL).await;
        }
    }

    /// Lets a standby take over at once.
    pub async fn resign(&self) {
        let release = async {
            let mut lease = self.api.get(&self.name).await?;
            if holder(&lease) == Some(&self.identity) {
                lease.spec.get_or_insert_default().holder_identity = None;
                self.api.replace(&self.name, &PostParams::default(), &lease).await?;
            }
            kube::Result::Ok(())
        };
        let _: Result<kube::Result<()>, _> = timeout(Duration::from_secs(1), release).await;
    }

    /// Returns the Lease if another replica holds it.
    async fn try_to_hold(&self, seen: &mut Seen) -> kube::Result<Option<Lease>> {
        let Some(lease) = self.api.get_opt(&self.name).await? else {
            let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
            self.api.create(&PostParams::default(), &self.held(Lease { metadata, spec: None })).await?;
            return Ok(None);
        };
        if lease.resource_version() != seen.version {
            *seen = Seen { version: lease.resource_version(), since: Instant::now() };
        }
        if holder(&lease).is_some_and(|other| *other != self.identity) && seen.since.elapsed() < DURATION {
            return Ok(Some(lease));
        }
        self.api.replace(&self.name, &PostParams::default(), &self.held(lease)).await?;
        Ok(None)
    }

    /// `lease` as it is once we have taken or renewed it.
    fn held(&self, mut lease: Lease) -> Lease {
        let (now, is_renewal) = (Some(MicroTime(Timestamp::now())), holder(&lease) == Some(&self.identity));
        let spec = lease.spec.get_or_insert_default();
        if !is_renewal {
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.holder_identity = Some(self.identity.clone());
        spec.lease_duration_seconds = Some(DURATION.as_secs() as i32);
        spec.renew_time = now;
        match &self.admin {
            Some(admin) => lease.annotations_mut().insert(ADMIN_ANNOTATION.to_owned(), admin.clone()),
            None => lease.annotations_mut().remove(ADMIN_ANNOTATION),
        };
        lease
    }
}

async fn turn_gateways_away_while_unconfirmed(leadership: &Leadership) -> anyhow::Result<()> {
    loop {
        if leadership.role() != Role::Unconfirmed {
            sleep(POLL).await;
            continue;
        }
        leadership.is_serving.send_replace(false);
        sleep(TURN_AWAY).await;
        if leadership.role() == Role::Unconfirmed {
            leadership.is_serving.send_replace(true);
            sleep(SERVE_UNCONFIRMED).await;
        }
    }
}

fn holder(lease: &Lease) -> Option<&String> {
    lease.spec.as_ref()?.holder_identity.as_ref().filter(|holder| !holder.is_empty())
}
