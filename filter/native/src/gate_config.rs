//! Whether this copy of the module also runs as a gate.

use std::sync::atomic::{AtomicUsize, Ordering};

use podpick_core::host::GateSupport;

/// The gates' configs in this copy of the module.
static CONFIGS: AtomicUsize = AtomicUsize::new(0);

/// Counts as a gate for as long as it lives.
pub struct GateConfig(());

impl GateConfig {
    pub fn new() -> Self {
        CONFIGS.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for GateConfig {
    fn drop(&mut self) {
        CONFIGS.fetch_sub(1, Ordering::Relaxed);
    }
}

pub fn support() -> GateSupport {
    if CONFIGS.load(Ordering::Relaxed) > 0 { GateSupport::ByAnswer } else { GateSupport::Missing }
}
