//! The clocks at which a GPU can be locked.

/// Below this share of the top clock the voltage has long stopped falling, so work only takes longer.
const LOWEST_USEFUL: f64 = 0.35;

/// The clocks are in rising order, and there is at least one.
#[derive(Clone, Debug, PartialEq)]
pub struct Supported(Vec<u32>);

impl Supported {
    /// Above this share of the top clock the voltage rises, and with it the energy of each request.
    pub const EFFICIENT: f64 = 2.0 / 3.0;

    pub fn new(mut clocks: Vec<u32>) -> Option<Self> {
        clocks.retain(|mhz| *mhz > 0);
        clocks.sort_unstable();
        clocks.dedup();
        (!clocks.is_empty()).then_some(Self(clocks))
    }

    pub fn top(&self) -> u32 {
        self.0[self.0.len() - 1]
    }

    /// Returns the lowest supported clock that is at least `mhz`, or else the top one.
    pub fn at_least(&self, mhz: f64) -> u32 {
        self.0.get(self.0.partition_point(|clock| f64::from(*clock) < mhz)).copied().unwrap_or(self.top())
    }

    /// Returns the clock to lock in place of `wanted`, which is `None` for the default, while a power limit caps it.
    pub fn capped(&self, wanted: Option<u32>) -> u32 {
        self.at_least(f64::from(self.top()) * Self::EFFICIENT).min(wanted.unwrap_or(u32::MAX))
    }

    /// Returns `count` clocks that rise evenly over the useful range. Some repeat if the GPU has few.
    pub fn spread(&self, count: usize) -> impl Iterator<Item = u32> {
        let step = (1.0 - LOWEST_USEFUL) / count.saturating_sub(1).max(1) as f64;
        (0..count).rev().map(move |below| self.at_least(f64::from(self.top()) * (1.0 - step * below as f64)))
    }
}

/// Guesses the voltage at this share of the top clock, as a share of the top's. It is flat up to two thirds.
pub(super) fn voltage(share: f64) -> f64 {
    0.8 + 0.6 * (share - Supported::EFFICIENT).max(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_supported_clocks_are_chosen() {
        let supported = Supported::new((0..=200).rev().map(|step| step * 10).collect()).unwrap();
        assert_eq!([0.0, 901.0, 9000.0].map(|mhz| supported.at_least(mhz)), [10, 910, 2000]);
        assert_eq!(supported.spread(3).collect::<Vec<_>>(), [700, 1350, 2000]);
        assert_eq!([None, Some(1900), Some(700)].map(|wanted| supported.capped(wanted)), [1340, 1340, 700]);
        assert_eq!(Supported::new(vec![0]), None);
    }
}
