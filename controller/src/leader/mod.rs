//! Which replica gateways talk to.

mod lease;

use tokio::sync::watch;

pub use self::lease::Candidate;

/// What this replica knows of the Lease.
#[derive(Clone, PartialEq)]
pub enum Role {
    /// It holds the Lease, or there is none.
    Leader,
    /// It held the Lease, and has not been able to renew it.
    Unconfirmed,
    /// With the leader's admin address, if that is known.
    Standby(Option<String>),
}

/// Anyone may read it, and only the election changes it. Without an election, this replica leads.
pub struct Leadership {
    role: watch::Sender<Role>,
    /// Whether gateways are served.
    is_serving: watch::Sender<bool>,
}

impl Default for Leadership {
    fn default() -> Self {
        Self { role: watch::Sender::new(Role::Leader), is_serving: watch::Sender::new(true) }
    }
}

impl Leadership {
    pub fn role(&self) -> Role {
        self.role.borrow().clone()
    }

    pub fn until_serving(&self) -> impl Future<Output = ()> + use<> {
        let mut is_serving = self.is_serving.subscribe();
        async move { drop(is_serving.wait_for(|&is_serving| is_serving).await) }
    }

    pub fn until_not_serving(&self) -> impl Future<Output = ()> + use<> {
        let mut is_serving = self.is_serving.subscribe();
        async move { drop(is_serving.wait_for(|&is_serving| !is_serving).await) }
    }

    fn set_role(&self, role: Role) {
        if role == Role::Leader && self.role() != role {
            tracing::info!("this replica leads");
        }
        if role != Role::Unconfirmed {
            self.is_serving.send_replace(role == Role::Leader);
        }
        self.role.send_replace(role);
    }
}
