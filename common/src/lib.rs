//! What several of podpick's programs need: users' files, ports, the token, and how to reach a pod.

pub mod access;
pub mod document;
pub mod grpc_health;
pub mod http;
pub mod net;
pub mod port;
pub mod reach;
pub mod text;
pub mod watched;
