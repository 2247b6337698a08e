//! The two builds of the filter, embedded by build.rs.

pub static WASM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/wasm"));
static NATIVE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/native"));

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Module {
    /// proxy-wasm, for Envoy 1.36 or later
    Wasm,
    /// A dynamic module, for Envoy 1.40 or later on this kind of machine. It costs less, and has no sandbox
    Native,
}

impl Module {
    pub fn bytes(self) -> anyhow::Result<&'static [u8]> {
        let bytes = if self == Self::Wasm { WASM } else { NATIVE };
        anyhow::ensure!(
            !bytes.is_empty(),
            "a static build of podpick has no native module: use the wasm one"
        );
        Ok(bytes)
    }

    pub fn file_name(self) -> &'static str {
        if self == Self::Wasm { "podpick.wasm" } else { "libpodpick.so" }
    }

    pub fn oldest_envoy(self) -> EnvoyVersion {
        if self == Self::Wasm { (1, 36) } else { (1, 40) }
    }
}

/// That of the wasm module.
pub fn sha256() -> String {
    use sha2::Digest;
    format!("{:x}", sha2::Sha256::digest(WASM))
}

/// Its major and minor numbers.
pub type EnvoyVersion = (u32, u32);

pub fn parse_envoy_version(text: &str) -> Result<EnvoyVersion, &'static str> {
    let mut numbers = text.trim().trim_start_matches('v').split('.').map(|number| number.parse().ok());
    numbers.next().flatten().zip(numbers.next().flatten()).ok_or("expected a version such as 1.37")
}
