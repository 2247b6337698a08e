//! What is wrong right now, by the part of the controller that found it. Status shows it, and the log has it once.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use podpick_common::text::one_line;

#[derive(Default)]
pub struct Diagnostics {
    errors: Mutex<BTreeMap<String, String>>,
    warnings: Mutex<BTreeMap<String, String>>,
}

impl Diagnostics {
    /// `None` says that nothing is wrong with `part`.
    pub fn set_error(&self, part: &str, error: Option<String>) {
        let mut errors = self.errors.lock();
        match error {
            Some(error) if errors.get(part) != Some(&error) => {
                tracing::error!("{}", one_line(&error));
                errors.insert(part.to_owned(), error);
            }
            None if errors.remove(part).is_some() => tracing::info!("{part}: in order again"),
            _ => {}
        }
    }

    /// Like [`Self::set_error`], for what needs no action as such.
    pub fn set_warning(&self, part: &str, warning: Option<String>) {
        let mut warnings = self.warnings.lock();
        let before = warnings.remove(part);
        if let Some(warning) = warning {
            if before.as_ref() != Some(&warning) {
                tracing::warn!("{}", one_line(&warning));
            }
            warnings.insert(part.to_owned(), warning);
        }
    }

    pub fn errors(&self) -> Vec<String> {
        self.errors.lock().values().cloned().collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        self.warnings.lock().values().cloned().collect()
    }
}
