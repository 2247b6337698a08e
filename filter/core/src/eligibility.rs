//! Which of a pool's pods may get a request at all.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use podpick_wire::routing::Selector;
use podpick_wire::state::MAX_ENDPOINTS;

pub use crate::shared::Subset;

pub const ROLE_LABEL: &str = "llm-d.ai/role";

/// The stages that a pod may run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Role {
    pub decode: bool,
    pub prefill: bool,
}

impl Role {
    /// A pod that `selector` leaves out has no role.
    pub fn of(labels: &BTreeMap<String, String>, selector: &Selector) -> Self {
        let (decode, prefill) = match labels.get(ROLE_LABEL).map_or("", String::as_str) {
            _ if !selector.matches(labels) => (false, false),
            "" | "decode" => (true, false),
            "prefill" | "encode-prefill" => (false, true),
            "prefill-decode" | "encode-prefill-decode" | "both" => (true, true),
            _ => (false, false),
        };
        Self { decode, prefill }
    }
}

impl Subset {
    /// Each item may be a list with commas. What is no address allows nothing.
    pub fn new(items: &[String]) -> Self {
        let spell = |entry: &str| match (entry.parse::<SocketAddr>(), entry.trim_matches(['[', ']']).parse())
        {
            (Ok(address), _) => Some(address.to_string()),
            (_, Ok(IpAddr::V4(ip))) => Some(ip.to_string()),
            (_, Ok(IpAddr::V6(ip))) => Some(format!("[{ip}]")),
            _ => None,
        };
        let entries = items.iter().flat_map(|item| item.split(',')).map(str::trim).filter_map(spell);
        let mut entries: Vec<_> = entries.take(MAX_ENDPOINTS).collect();
        entries.sort_unstable();
        Self { entries }
    }

    pub fn allows(&self, address: &str) -> bool {
        let lists = |wanted: &str| self.entries.binary_search_by(|entry| entry.as_str().cmp(wanted)).is_ok();
        lists(address) || address.rsplit_once(':').is_some_and(|(ip, _)| lists(ip))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::portable_test;

    #[portable_test]
    fn a_subset_respects_ports_and_takes_any_spelling() {
        let subset = Subset::new(&[
            "10.0.0.1:80, 10.0.0.2".into(),
            "[FD00:0::1]:80".into(),
            "fd00::2".into(),
            "junk".into(),
        ]);
        for address in ["10.0.0.1:80", "10.0.0.2:9", "[fd00::1]:80", "[fd00::2]:9"] {
            assert!(subset.allows(address), "{address}");
        }
        for address in ["10.0.0.1:81", "10.0.0.20:80", "[fd00::1]:81", "junk"] {
            assert!(!subset.allows(address), "{address}");
        }
    }
}
