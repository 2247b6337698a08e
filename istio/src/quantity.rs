//! Amounts as Kubernetes writes them.

/// A whole number, such as `10Gi` or `5k`.
pub fn parse(text: &str) -> Option<u64> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let base: u64 = if unit.ends_with('i') { 1024 } else { 1000 };
    let power = ["", "K", "M", "G", "T"]
        .iter()
        .position(|prefix| prefix.eq_ignore_ascii_case(unit.trim_end_matches('i')))?;
    digits.parse::<u64>().ok()?.checked_mul(base.pow(power as u32))
}
