//! A filter that asks of Envoy what podpick asks, and does nothing with the answers. It builds as a wasm module and as a
//! native one.
//!
//! It always holds a request until the body has come, and then sets a list of pods. Its configuration is words
//! separated by spaces: the pods' addresses, and any of `properties`, `bodies` and `rematch`.

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "Envoy's dynamic-module ABI is C")]
mod native;
#[cfg(any(target_arch = "wasm32", target_os = "linux"))]
mod settings;
#[cfg(target_arch = "wasm32")]
mod wasm;
