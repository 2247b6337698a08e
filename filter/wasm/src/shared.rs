//! Typed access to shared data. Envoy cannot delete keys, so there is a fixed set of them.

use std::marker::PhantomData;

use podpick_core::shared::{LoadSummary, Snapshot};
use podpick_wire::config::PluginConfig;
use podpick_wire::state::State;
use prost::Message;

use crate::host::{Host, QueueId};

/// The last good state, which outlives both the owner and the controller.
pub const STATE: Key<State> = Key::new("podpick.state");
pub const LOAD_SUMMARY: Key<LoadSummary> = Key::new("podpick.summary");
/// What an owner leaves for the next.
pub const HANDOVER: Key<Snapshot> = Key::new("podpick.handover");

/// Each failed swap means that another VM's succeeded, so this many allow for as many VMs.
const ATTEMPTS: usize = 512;
/// Envoy takes any number for a missing key, and 0 for any key. This one matches no key that exists.
const ONLY_IF_MISSING: u32 = u32::MAX;

pub struct Key<T> {
    name: &'static str,
    value: PhantomData<T>,
}

impl<T: Message + Default> Key<T> {
    pub const fn new(name: &'static str) -> Self {
        Self { name, value: PhantomData }
    }

    pub fn get(&self, host: &dyn Host) -> Option<T> {
        T::decode(host.get_shared(self.name)?.0.as_slice()).ok()
    }

    pub fn set(&self, host: &dyn Host, value: &T) {
        host.set_shared(self.name, &value.encode_to_vec(), None);
    }

    /// Applies `change` atomically, and returns the new value with what `change` returned for it.
    pub fn update<R>(&self, host: &dyn Host, mut change: impl FnMut(&mut T) -> R) -> Option<(T, R)> {
        (0..ATTEMPTS).find_map(|_| {
            let (before, cas) = host.get_shared(self.name).unwrap_or((Vec::new(), ONLY_IF_MISSING));
            let mut value = T::decode(before.as_slice()).unwrap_or_default();
            let result = change(&mut value);
            let after = value.encode_to_vec();
            (after == before || host.set_shared(self.name, &after, Some(cas))).then_some((value, result))
        })
    }
}

/// Each VM leaves its plugin_config under the number of its queue, for an owner that has another.
pub fn leave_config(host: &dyn Host, queue: QueueId, config: &PluginConfig) {
    host.set_shared(&format!("podpick.config.{queue}"), config.to_json().as_bytes(), None);
}

pub fn find_config(host: &dyn Host, queue: QueueId) -> Option<PluginConfig> {
    PluginConfig::parse(&host.get_shared(&format!("podpick.config.{queue}"))?.0).ok()
}
