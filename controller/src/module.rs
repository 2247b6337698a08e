//! The wasm module, embedded by build.rs.

pub static WASM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/podpick.wasm"));

pub fn sha256() -> String {
    use sha2::Digest;
    format!("{:x}", sha2::Sha256::digest(WASM))
}
