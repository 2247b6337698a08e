//! What a request needs of the config that it began under.

use std::sync::Arc;

use podpick_wire::config::PluginConfig;

use crate::gateway::Gateway;

pub struct Context {
    /// Names the config among those of its gateway.
    pub serial: u64,
    pub config: PluginConfig,
    pub gateway: Arc<Gateway>,
}
