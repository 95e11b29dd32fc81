//! When the energy plan is solved again, and whether a pass waits for that.

use std::time::Duration;

use gleaner_policy::fleet::energy::{Counts, Effort, Fleet, Service, solve};
use tokio::task::JoinHandle;

const PERIOD: Duration = Duration::from_secs(10);
/// With more services, a solve takes long enough to delay replicas that have lost their cores.
const MOST_SERVICES_WAITED_FOR: usize = 10;

/// An attempt holds the time at which it began, the fleet that it is for, and its result.
type Attempt<T> = (Duration, Fleet, T);

#[derive(Default)]
pub(super) struct Solver {
    solved: Option<Attempt<Counts>>,
    solving: Option<Attempt<JoinHandle<Counts>>>,
}

impl Solver {
    /// Returns the plan for this fleet. The last plan is reused for a while, as long as only rates and counts have
    /// changed.
    pub async fn plan(&mut self, now: Duration, fleet: &Fleet) -> Counts {
        self.solved.take_if(|(_, solved, _)| !have_same_shape(solved, fleet));
        self.solving.take_if(|(_, solving, _)| !have_same_shape(solving, fleet));
        if let Some((.., counts)) = self.solved.as_ref().filter(|(at, ..)| now.abs_diff(*at) < PERIOD) {
            return counts.clone();
        }
        let (at, solving, task) = self.solving.take().unwrap_or_else(|| {
            let own = fleet.clone();
            (now, fleet.clone(), tokio::task::spawn_blocking(move || solve(&own, Effort::default()).counts))
        });
        let is_slow = fleet.services.len() > MOST_SERVICES_WAITED_FOR && !task.is_finished();
        if let Some((.., counts)) = self.solved.as_ref().filter(|_| is_slow) {
            self.solving = Some((at, solving, task));
            return counts.clone();
        }
        let counts = task.await.unwrap_or_else(|error| {
            tracing::error!(%error, "the solver failed; keeping the replicas as they are");
            fleet.counts(|offer| offer.running)
        });
        self.solved.insert((at, solving, counts)).2.clone()
    }
}

fn have_same_shape(one: &Fleet, other: &Fleet) -> bool {
    let shape = |it: &Service| {
        let offers: Vec<_> = it.offers.iter().map(|offer| (offer.pool, offer.most)).collect();
        (it.fewest, it.most, it.priority, it.rate > 0.0, offers)
    };
    one.pools == other.pools && one.services.iter().map(shape).eq(other.services.iter().map(shape))
}
