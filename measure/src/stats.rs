//! Summaries of samples.

/// The value below which `share` of `samples` lie, by nearest rank.
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * share).ceil() as usize).clamp(1, sorted.len()) - 1]
}

/// The mean, and the half-width of its 95% confidence interval by Student's t.
pub fn mean_and_margin(samples: &[f64]) -> (f64, f64) {
    const T: [f64; 10] = [12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23];
    let count = samples.len() as f64;
    // Beyond the table, this is within 0.02 of it.
    let t = T.get(samples.len().saturating_sub(2)).copied().unwrap_or(1.96 + 2.6 / (count - 1.0));
    let mean = samples.iter().sum::<f64>() / count;
    let variance = samples.iter().map(|sample| (sample - mean).powi(2)).sum::<f64>() / (count - 1.0);
    (mean, t * (variance / count).sqrt())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn summaries_match_a_worked_example() {
        let samples = [4.0, 1.0, 3.0, 2.0, 5.0];
        assert_eq!([0.0, 0.5, 0.99].map(|share| quantile(&samples, share)), [1.0, 3.0, 5.0]);
        let (mean, margin) = mean_and_margin(&samples);
        assert!(mean == 3.0 && (margin - 1.966).abs() < 0.001);
    }
}
