//! Whom a gateway can hear.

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
