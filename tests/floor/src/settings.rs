//! What the filter is to ask of Envoy.

use std::sync::atomic::{AtomicUsize, Ordering};

pub const DESTINATION: &str = "x-gateway-destination-endpoint";
const LIST_LENGTH: usize = 3;

pub struct Settings {
    /// Let every request pass untouched.
    pub is_idle: bool,
    /// Read the route's cluster, the subset hint and the pod that served.
    pub reads_properties: bool,
    /// Fetch the request's body, and each chunk of the response.
    pub fetches_bodies: bool,
    /// Have Envoy match the route again. For wasm, it does that after any change to a header.
    #[cfg(not(target_arch = "wasm32"))]
    pub rematches_route: bool,
    lists: Vec<String>,
    turn: AtomicUsize,
}

impl Settings {
    pub fn parse(text: &[u8]) -> Self {
        let text = String::from_utf8_lossy(text);
        let (pods, words): (Vec<_>, Vec<_>) = text.split_whitespace().partition(|word| word.contains(':'));
        let list =
            |first| Vec::from_iter(pods.iter().copied().cycle().skip(first).take(LIST_LENGTH)).join(",");
        Self {
            is_idle: words.contains(&"idle"),
            reads_properties: words.contains(&"properties"),
            fetches_bodies: words.contains(&"bodies"),
            #[cfg(not(target_arch = "wasm32"))]
            rematches_route: words.contains(&"rematch"),
            lists: (0..pods.len()).map(list).collect(),
            turn: AtomicUsize::new(0),
        }
    }

    /// Each pod leads in its turn.
    pub fn next_list(&self) -> &str {
        &self.lists[self.turn.fetch_add(1, Ordering::Relaxed) % self.lists.len()]
    }
}
