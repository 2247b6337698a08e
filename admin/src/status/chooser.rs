//! Who chooses the pods for a pool's requests. The controller sees every InferencePool, also those that are still on the EPP.

use podpick_controller::stream::{Gateway, Gateways};
use podpick_wire::state::Pool;

use crate::Admin;

#[derive(Clone, Copy, PartialEq)]
pub enum Chooser {
    Podpick,
    /// It names the Service of one of our pickers, and none of those is connected.
    LostPicker,
    /// It names another picker, and nothing shows that a gateway has podpick in that one's place.
    Epp,
}

impl Chooser {
    /// `has_cluster` says that some Envoy gets the pool's endpoints from us.
    pub fn of(admin: &Admin, gateways: &Gateways, pool: &Pool, has_cluster: bool) -> Self {
        let id = pool.id();
        let is_its_picker = |gateway: &Gateway| {
            gateway.credential.opens(&id) && gateway.picker_services.contains(&pool.picker)
        };
        // A picker keeps its counts of a pool that has gone back to the EPP.
        let routes_to_it =
            |gateway: &Gateway| gateway.picker_services.is_empty() && gateway.has_had_requests_for(&id);
        let is_routed =
            gateways.present().any(|(_, gateway)| is_its_picker(gateway) || routes_to_it(gateway));
        if pool.picker.is_empty() || has_cluster || is_routed || admin.gateway_pools.borrow().contains(&id) {
            Self::Podpick
        } else if admin.picker_services.contains(&pool.picker) || gateways.remembered().any(is_its_picker) {
            Self::LostPicker
        } else {
            Self::Epp
        }
    }
}
