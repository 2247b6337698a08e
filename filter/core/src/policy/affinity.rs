//! What ties a request to a pod, apart from its prefix.

use super::sessions::Sessions;
use crate::event::Pick;
use crate::pool::Pool;

/// Whom a gateway can hear.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Reach {
    #[default]
    Connected,
    /// It has lost the controller, which had no other gateway. Its pools may be out of date.
    CutOffAlone,
    /// It has lost the controller, and there may be other gateways. All of them place new conversations by hash, and so
    /// still agree.
    CutOffFromPeers,
}

impl Reach {
    pub fn is_cut_off(self) -> bool {
        self != Self::Connected
    }
}

#[derive(Default)]
pub struct Affinities {
    pub sessions: Sessions,
    pub reach: Reach,
}

/// The identities of the pods that one request has ties to.
#[derive(Clone, Copy, Default)]
pub struct Affinity {
    /// That of a rank.
    pub session: Option<u64>,
    /// It has the response that the request continues. No other pod can serve that.
    pub stored: Option<u64>,
    /// A conversation that we do not know has a home by its hash.
    pub by_hash: bool,
    /// We hear of all sessions, and so know which ranks have room for one.
    pub knows_seats: bool,
}

impl Affinities {
    pub fn of(&self, pool: &Pool, pick: &Pick) -> Affinity {
        Affinity {
            session: self.sessions.get(pool.salt(), pick.session),
            stored: self.sessions.get(pool.salt(), pick.continues),
            by_hash: self.reach == Reach::CutOffFromPeers,
            knows_seats: !self.reach.is_cut_off(),
        }
    }
}
