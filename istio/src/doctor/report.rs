//! The findings of `podpick doctor`, as text.

use podpick_common::text::one_line;

#[derive(Default)]
pub struct Report {
    pub lines: Vec<String>,
    pub problems: usize,
}

impl Report {
    /// Starts the findings on another subject.
    pub fn begin(&mut self, subject: String) {
        self.lines.push(subject);
    }

    pub fn ok(&mut self, finding: impl AsRef<str>) {
        self.add("ok", finding.as_ref());
    }

    /// For what may be meant, or does no harm yet.
    pub fn warning(&mut self, finding: impl AsRef<str>, advice: impl AsRef<str>) {
        self.add("warning", finding.as_ref());
        self.add("", advice.as_ref());
    }

    /// For what keeps podpick from working.
    pub fn problem(&mut self, finding: impl AsRef<str>, advice: impl AsRef<str>) {
        self.problems += 1;
        self.add("problem", finding.as_ref());
        self.add("", advice.as_ref());
    }

    fn add(&mut self, verdict: &str, text: &str) {
        self.lines.push(format!("  {verdict:8} {}", one_line(text)));
    }
}
