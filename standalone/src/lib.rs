//! What podpick needs where Kubernetes and Istio do not do it: a pools file, DNS, xDS, and a supervisor for Envoy.

pub mod handover;
pub mod own_address;
pub mod pools;
pub mod settings;
pub mod supervisor;
pub mod xds;
