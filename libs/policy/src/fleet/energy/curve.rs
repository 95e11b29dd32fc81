//! A replica's power against its rate, as the planner sees it.

const MOST_POINTS: usize = 4;

/// A curve is convex, with a few points from no load to the most that may be planned.
#[derive(Clone, Debug, PartialEq)]
pub struct Curve(Vec<(f64, f64)>);

#[derive(Clone, Copy, Debug)]
pub(super) struct Segment {
    pub rate: f64,
    /// Each request in the segment costs this much energy.
    pub joules: f64,
}

impl Curve {
    /// Returns the lower convex hull of `watts` up to this capacity, or `None` if the figures make no sense.
    pub fn new(capacity: f64, watts: impl Fn(f64) -> f64) -> Option<Self> {
        let mut hull: Vec<(f64, f64)> = Vec::new();
        for rate in (0..=32).map(|step| capacity * f64::from(step) / 32.0) {
            let point = (rate, watts(rate));
            while hull.last_chunk().is_some_and(|&[before, last]| sag(before, last, point) <= 0.0) {
                hull.pop();
            }
            hull.push(point);
        }
        while hull.len() > MOST_POINTS {
            let flattest = hull.windows(3).enumerate().map(|(index, it)| (index + 1, sag(it[0], it[1], it[2])));
            hull.remove(flattest.min_by(|a, b| a.1.total_cmp(&b.1))?.0);
        }
        let is_sane =
            capacity.is_normal() && capacity > 0.0 && hull.iter().all(|(_, watts)| (0.0..1e9).contains(watts));
        is_sane.then_some(Self(hull))
    }

    pub fn capacity(&self) -> f64 {
        self.0[self.0.len() - 1].0
    }

    pub fn watts(&self, rate: f64) -> f64 {
        interpolate(&self.0, rate)
    }

    pub(super) fn points(&self) -> &[(f64, f64)] {
        &self.0
    }

    pub(super) fn segments(&self) -> impl Iterator<Item = Segment> {
        self.0
            .windows(2)
            .map(|it| Segment { rate: it[1].0 - it[0].0, joules: (it[1].1 - it[0].1) / (it[1].0 - it[0].0) })
    }
}

/// Interpolates linearly between points with rising first values. The result is level beyond the ends.
pub fn interpolate(points: &[(f64, f64)], at: f64) -> f64 {
    let after = points.partition_point(|(x, _)| *x < at);
    match (points[..after].last(), points.get(after)) {
        (Some(low), Some(high)) => low.1 + (high.1 - low.1) * (at - low.0) / (high.0 - low.0),
        (only, other) => only.or(other).map_or(0.0, |point| point.1),
    }
}

/// Returns how far the middle point is below the line through the others, less rounding errors.
fn sag(before: (f64, f64), middle: (f64, f64), after: (f64, f64)) -> f64 {
    interpolate(&[before, after], middle.0) - middle.1 * (1.0 + 1e-9)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bumps_are_bridged_and_bends_are_kept() {
        let measured = [(0.0, 100.0), (8.0, 190.0), (16.0, 132.0), (32.0, 292.0)];
        let curve = Curve::new(32.0, |rate| interpolate(&measured, rate)).unwrap();
        assert_eq!(curve.points(), [(0.0, 100.0), (16.0, 132.0), (32.0, 292.0)]);
        assert_eq!(Curve::new(32.0, |rate| rate * rate).unwrap().points().len(), MOST_POINTS);
        assert_eq!([Curve::new(0.0, |_| 1.0), Curve::new(1.0, |_| f64::NAN)], [None, None]);
    }
}
