//! Envoy's configuration: what `podpick render` prints and `podpick run` serves, and the modules that it loads.

pub mod address;
pub mod envoy;
pub mod envoy_gateway;
pub mod gateway_flags;
pub mod module;
pub mod plugin_config;
pub mod transport;
pub mod yaml;
