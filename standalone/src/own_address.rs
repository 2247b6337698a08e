//! An Envoy that is its own endpoint would pass each request to itself, again and again.

use std::net::{SocketAddr, UdpSocket};

use anyhow::bail;
use podpick_controller::model::PoolSpec;

/// Leaves out the endpoints that are among our own `listeners`.
pub fn leave_out(spec: &mut PoolSpec, listeners: &[SocketAddr]) {
    let is_own = |address| listeners.iter().any(|&listener| leads_to(address, listener));
    let own = spec.pool.endpoints.extract_if(.., |endpoint| endpoint.address.parse().is_ok_and(is_own));
    spec.own_endpoints = own.map(|endpoint| endpoint.name).collect();
    for name in &spec.own_endpoints {
        spec.warnings.push(format!("the endpoint {name} is left out, since it is podpick's own address"));
    }
}

/// In Kubernetes, one tenant's mistake must not stop the gateway, so there such an endpoint is only left out.
pub fn refuse(specs: &[PoolSpec]) -> anyhow::Result<()> {
    let listed = specs.iter().filter(|spec| spec.pool.namespace.is_empty());
    if let Some(name) = listed.flat_map(|spec| &spec.own_endpoints).next() {
        bail!(
            "the endpoint {name} is podpick's own address, so requests would go round in a loop. \
             Choose another with --listen, or give the model server another port"
        );
    }
    Ok(())
}

/// Whether a connection to `target` would arrive at our own `listener`.
fn leads_to(target: SocketAddr, listener: SocketAddr) -> bool {
    if target.port() != listener.port() {
        return false;
    }
    let (target_ip, listener_ip) = (target.ip().to_canonical(), listener.ip().to_canonical());
    if listener_ip.is_unspecified() {
        // Only this machine's own addresses can be bound. A listener on `::` takes IPv4 too.
        (listener_ip.is_ipv6() || target_ip.is_ipv4()) && UdpSocket::bind((target_ip, 0)).is_ok()
    } else {
        target_ip == listener_ip || (target_ip.is_unspecified() && listener_ip.is_loopback())
    }
}
