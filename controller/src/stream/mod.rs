//! The state stream: what gateways are sent, and what they report back.

mod gateways;
mod port;
mod relay;
mod requests;
mod service;
mod totals;

pub use self::gateways::{Command, Gateway, Gateways};
pub use self::port::serve;
pub use self::relay::Relays;
