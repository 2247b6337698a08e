//! What an import has to say of its result.

use std::collections::BTreeSet;

#[derive(Default)]
pub struct Findings {
    notes: BTreeSet<String>,
    differences: BTreeSet<String>,
}

impl Findings {
    /// podpick gets to the same end by other means.
    pub fn changed(&mut self, how: String) {
        self.notes.insert(format!("changed: {how}"));
    }

    /// It only tunes or feeds something that podpick does in its own way.
    pub fn left_out(&mut self, what: String) {
        self.notes.insert(format!("not carried over: {what}"));
    }

    /// Requests would go to other kinds of pod, or wait or be refused by other rules.
    pub fn differs(&mut self, how: String) {
        self.differences.insert(format!("differs: {how}"));
    }

    pub fn has_differences(&self) -> bool {
        !self.differences.is_empty()
    }

    pub fn lines(&self) -> Vec<String> {
        self.notes.iter().chain(&self.differences).cloned().collect()
    }
}
