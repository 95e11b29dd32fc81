//! The arithmetic of quantising one matrix.

/// Smoothing factors are whole multiples of this, so that the last bits in which CPUs differ seldom change one.
const FACTOR_STEP: f32 = 0.25;

/// Raises each of `ranges` to the largest magnitude in its column of `rows`.
pub fn widen(ranges: &mut [f32], rows: &[f32]) {
    for row in rows.chunks_exact(ranges.len()) {
        ranges.iter_mut().zip(row).for_each(|(range, value)| *range = range.max(value.abs()));
    }
}

/// Returns what to divide each channel of a layer's input by, and to multiply its row of the weights by.
///
/// A transformer has a few channels that are far larger than the rest, and one scale for all would round the rest away.
/// As in SmoothQuant (Xiao et al., 2023), the input and the weights each take the square root of a channel's excess.
/// The product stays the same, and nothing is clipped, so an input unlike the samples is still in range.
pub fn smoothing_factors(ranges: &[f32]) -> Vec<f32> {
    let mut active: Vec<_> = ranges.iter().copied().filter(|range| *range > 0.0).collect();
    active.sort_by(f32::total_cmp);
    let median = active.get(active.len() / 2).copied().unwrap_or(1.0);
    ranges.iter().map(|range| ((range / median).max(1.0).sqrt() / FACTOR_STEP).round() * FACTOR_STEP).collect()
}

/// Multiplies each row of a matrix by its factor, and returns it as int8, with a scale for each column.
pub fn quantise(mut matrix: Vec<f32>, factors: &[f32]) -> (Vec<u8>, Vec<f32>) {
    let columns = matrix.len() / factors.len();
    for (row, factor) in matrix.chunks_exact_mut(columns).zip(factors) {
        row.iter_mut().for_each(|weight| *weight *= factor);
    }
    let mut scales = vec![0.0; columns];
    widen(&mut scales, &matrix);
    scales.iter_mut().for_each(|range| *range = (*range / f32::from(i8::MAX)).max(f32::MIN_POSITIVE));
    let mut rounded = Vec::with_capacity(matrix.len());
    for row in matrix.chunks_exact(columns) {
        rounded.extend(row.iter().zip(&scales).map(|(weight, scale)| (weight / scale).round() as i8 as u8));
    }
    (rounded, scales)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_channels_above_the_median_are_smoothed() {
        assert_eq!(smoothing_factors(&[0.0, 0.0, 0.0, 0.5, 2.0, 2.0, 2.1, 200.0]), [1., 1., 1., 1., 1., 1., 1., 10.]);
        assert_eq!(smoothing_factors(&[0.0; 2]), [1.0; 2]);
    }

    #[test]
    fn each_column_uses_the_whole_range_and_an_empty_one_stays_zero() {
        let (rounded, scales) = quantise(vec![127.0, 0.0, 1.0, -10.0, 0.0, -127.0], &[1.0, 2.0]);
        assert_eq!(rounded, [127, 0, 1, -20, 0, -127].map(i8::cast_unsigned));
        assert_eq!([scales[0], scales[2]], [1.0, 2.0]);
    }
}
