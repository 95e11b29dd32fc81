//! How many answers were later than a target, from a server's percentiles.

/// Returns the number of late answers, from a histogram's rising upper bounds and cumulative counts. Within a bucket
/// answers are taken to be spread evenly, except in the first, which may be far wider than they are.
pub fn late_count(buckets: &[(f64, f64)], target: f64) -> Option<f64> {
    let total = buckets.last()?.1;
    let above = buckets.partition_point(|(bound, _)| *bound < target).min(buckets.len() - 1);
    let (high, up_to_high) = buckets[above];
    let Some(&(low, up_to_low)) = buckets[..above].last() else { return Some(total - up_to_high) };
    Some(total - up_to_low - (up_to_high - up_to_low) * ((target - low) / (high - low)).min(1.0))
}

/// Returns the share of late answers, from a summary's rising quantiles and their values. Tails are taken to fall off
/// about exponentially.
pub fn late_share(quantiles: &[(f64, f64)], target: f64) -> Option<f64> {
    let first = quantiles.first()?;
    let last = quantiles.last()?;
    // An idle server's values are NaN.
    if last.1.is_nan() || last.1 <= target {
        return Some(0.0);
    }
    let straddling = quantiles.windows(2).find(|pair| (pair[0].1..pair[1].1).contains(&target));
    Some(match straddling {
        Some(&[(low, fast), (high, slow)]) => {
            (1.0 - low) * ((1.0 - high).max(1e-6) / (1.0 - low)).powf((target - fast) / (slow - fast))
        }
        _ => 1.0 - first.0,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_histogram_is_read_between_its_bounds() {
        let buckets = [(0.3, 80.0), (0.5, 90.0), (f64::INFINITY, 100.0)];
        let late = [0.1, 0.3, 0.4, 0.5, 9.0].map(|target| late_count(&buckets, target).unwrap().round());
        assert_eq!(late, [20.0, 20.0, 15.0, 10.0, 10.0]);
        assert_eq!(late_count(&[], 1.0), None);
    }

    #[test]
    fn a_summary_is_read_between_its_quantiles() {
        let quantiles = [(0.5, 1.0), (0.9, 2.0), (0.999, 4.0)];
        let late = [0.5, 2.0, 3.0, 4.0].map(|target| (late_share(&quantiles, target).unwrap() * 1e3).round());
        assert_eq!(late, [500.0, 100.0, 10.0, 0.0]);
        assert_eq!(late_share(&[(0.99, f64::NAN)], 1.0), Some(0.0));
    }
}
