//! How the memory that a cap leaves after the model is shared out.

const MIB: usize = 1 << 20;
/// This share of the cap is kept for what is not counted: stacks, connections and the allocator's slack.
const MARGIN: f64 = 0.1;
/// A model that nearly fills its cap still gets this much, so that it can run short items one at a time.
const LEAST_FREE: usize = 32 * MIB;
const MOST_FOR_REQUESTS: usize = 768 * MIB;
const UNCAPPED_SCRATCH: usize = 512 * MIB;
pub const UNLIMITED: usize = 1 << 40;

/// Gives the bytes that each kind of work may take at once. They are kept apart since ONNX Runtime never returns what
/// its runs have used.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    /// Requests take memory for their bodies, their waiting items and their answers.
    pub requests: usize,
    /// Runs take memory for the model's activations.
    pub runs: usize,
    /// Scratch memory is for decoding images, tokenizing long texts, and loading another session.
    pub scratch: usize,
    /// One piece of work that is too large for its share may take this much, and then has that share to itself.
    pub largest: usize,
}

impl Budget {
    pub const UNCAPPED: Self =
        Self { requests: MOST_FOR_REQUESTS, runs: UNLIMITED, scratch: UNCAPPED_SCRATCH, largest: UNLIMITED };

    /// Shares out what is left of `cap` once the loaded model has taken `used`.
    pub fn within(cap: usize, used: usize, decodes_images: bool) -> Self {
        let free = ((cap as f64 * (1.0 - MARGIN)) as usize).saturating_sub(used).clamp(LEAST_FREE, UNLIMITED);
        let percent = |count: usize| free / 100 * count;
        let shares = if decodes_images { [20, 25, 55, 65] } else { [30, 40, 30, 80] };
        let [requests, runs, scratch, largest] = shares.map(percent);
        Self { requests: requests.min(MOST_FOR_REQUESTS), runs, scratch, largest }
    }

    /// Returns how many of these instances can each run an item that takes `item_bytes`.
    pub fn instances(&self, wanted: usize, item_bytes: usize) -> usize {
        wanted.min(self.runs / item_bytes.max(1)).max(1)
    }

    /// Returns how many such items fit in one instance's batch.
    pub fn rows(&self, instances: usize, item_bytes: usize) -> usize {
        (self.runs / instances.max(1) / item_bytes.max(1)).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_and_the_model_fit_in_the_cap() {
        for (cap, used) in [(1024, 150), (512, 300), (65_536, 4000)].map(|(cap, used)| (cap * MIB, used * MIB)) {
            for budget in [false, true].map(|decodes_images| Budget::within(cap, used, decodes_images)) {
                assert!(used + budget.requests + budget.runs + budget.scratch < cap, "{budget:?}");
            }
        }
    }

    #[test]
    fn long_items_get_fewer_instances_and_smaller_batches() {
        let budget = Budget::within(1024 * MIB, 150 * MIB, false);
        assert_eq!([1, 50, 500].map(|size| budget.instances(16, size * MIB)), [16, 6, 1]);
        assert_eq!([1, 50, 500].map(|size| budget.rows(2, size * MIB)), [154, 3, 1]);
        assert_eq!(Budget::UNCAPPED.instances(64, 500 * MIB), 64);
    }
}
