//! The gRPC stream between one gateway and the controller. `proto/podpick/v1/stream.proto` describes the messages.

pub use crate::proto::{
    Ack, CostTerm, Explanation, Hello, Question, Ranked, Relayed, ToController, ToGateway, Warnings,
};

/// What gateways say in their hello. It grows when the controller can no longer do its whole job with an older gateway.
pub const PROTOCOL: u32 = 2;
/// An older gateway would let every client in.
pub const CHECKS_KEYS_SINCE: u32 = 2;
/// The controller says something at least this often, so that silence means it is gone.
pub const KEEPALIVE_MS: u64 = 250;
/// Neither side accepts a larger message.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

impl ToGateway {
    /// `bytes` is `None` for a message that was too large to take in.
    pub fn read(bytes: Option<&[u8]>) -> Result<Self, String> {
        let bytes = bytes.ok_or("the message is too large")?;
        prost::Message::decode(bytes).map_err(|error| format!("the message is corrupt: {error}"))
    }
}
