//! How closely int8's results follow fp32's. Each measure is 1 if they are the same.

/// Returns the mean cosine between each item's two embeddings.
pub fn of_embeddings(exact: &[Vec<f32>], rounded: &[Vec<f32>]) -> f64 {
    let cosine = |(a, b): (&Vec<f32>, &Vec<f32>)| {
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum::<f64>();
        dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
    };
    exact.iter().zip(rounded).map(cosine).sum::<f64>() / exact.len() as f64
}

/// Returns one minus half the squared error of the logits, as a share of their variance between items. For small errors
/// that is their correlation, but a shift or a stretch counts against it too. Scores would hide errors, as most saturate.
pub fn of_logits(exact: &[Vec<f32>], rounded: &[Vec<f32>]) -> f64 {
    let mut error = 0.0;
    let mut variance = 0.0;
    for label in 0..exact[0].len() {
        let mean = exact.iter().map(|logits| f64::from(logits[label])).sum::<f64>() / exact.len() as f64;
        // Graphs rule a label out with a logit of minus infinity.
        for (a, b) in exact.iter().zip(rounded).filter(|_| mean.is_finite()) {
            error += f64::from(a[label] - b[label]).powi(2);
            variance += (f64::from(a[label]) - mean).powi(2);
        }
    }
    1.0 - error / variance / 2.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn embeddings_agree_by_their_direction() {
        assert_eq!(of_embeddings(&[vec![1.0, 0.0], vec![0.0, 1.0]], &[vec![5.0, 0.0], vec![1.0, 0.0]]), 0.5);
    }

    #[test]
    fn an_error_in_logits_is_set_against_what_tells_items_apart() {
        let logits = |values: [f32; 2]| values.map(|value| vec![value, f32::NEG_INFINITY]);
        assert_eq!(of_logits(&logits([-10.0, 10.0]), &logits([-9.0, 11.0])), 0.995);
        assert_eq!(of_logits(&logits([99.0, 101.0]), &logits([100.0, 102.0])), 0.5);
    }
}
