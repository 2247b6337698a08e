//! The two builds of the filter, embedded by build.rs, and the Envoy that each needs.

use std::fmt;
use std::str::FromStr;

use anyhow::bail;
use sha2::{Digest, Sha256};

pub static WASM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/wasm"));
static NATIVE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/native"));

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Module {
    /// proxy-wasm, for Envoy 1.36 or later
    Wasm,
    /// A dynamic module, for Envoy 1.40 or later on this kind of machine. It costs less, and has no sandbox
    Native,
    /// No module: Envoy calls a picker over ext_proc. It costs the most, and runs outside Envoy
    ExtProc,
}

impl Module {
    pub fn bytes(self) -> anyhow::Result<&'static [u8]> {
        match self {
            Self::Wasm => Ok(WASM),
            Self::Native if NATIVE.is_empty() => {
                bail!("a static build of podpick has no native module: use the wasm one")
            }
            Self::Native => Ok(NATIVE),
            Self::ExtProc => bail!("ext-proc has no module to load: run `podpick picker`"),
        }
    }

    pub fn file_name(self) -> &'static str {
        if self == Self::Native { "libpodpick.so" } else { "podpick.wasm" }
    }

    pub fn oldest_envoy(self) -> Version {
        match self {
            Self::Wasm | Self::ExtProc => Version { major: 1, minor: 36 },
            Self::Native => Version { major: 1, minor: 40 },
        }
    }
}

/// The SHA-256 of the wasm module, in hexadecimal.
pub fn wasm_sha256() -> String {
    format!("{:x}", Sha256::digest(WASM))
}

/// A release of Envoy, Istio or Envoy Gateway.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl FromStr for Version {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut numbers = text.trim().trim_start_matches('v').split(['.', '-']).map(str::parse);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(major)), Some(Ok(minor))) => Ok(Self { major, minor }),
            _ => Err("expected a version such as 1.37"),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}.{}", self.major, self.minor)
    }
}
