//! The waiting items, earliest deadline first: which are admitted, and which run together.

use std::{collections::VecDeque, time::Duration};

use super::costs::Advice;

/// A request is planned to use this share of the target. The rest absorbs bad estimates and the time
/// that the answer takes to travel.
const PLANNED_SHARE: f64 = 0.8;
/// However short a request is, room must be left for this share of the target. Under overload, short requests would
/// otherwise take all the room as it came free, and long ones would never be served.
const LEAST_SHARE: f64 = 0.15;
/// A request is due at this share of its time, so that batches which jump the queue leave time for its answer to travel.
const DUE_SHARE: f64 = 0.9;
/// A request too large for the target gets this multiple of its own running time instead.
const BULK_ALLOWANCE: f64 = 3.0;

#[derive(Debug)]
pub struct Entry<T> {
    pub length: usize,
    /// Running the item alone is estimated to take this long.
    pub cost: Duration,
    /// Offline work has no deadline, and runs oldest first.
    pub deadline: Option<Duration>,
    pub item: T,
}

/// Describes the instances at this moment.
#[derive(Clone, Copy, Debug)]
pub struct Outlook {
    pub now: Duration,
    pub instances: usize,
    /// The running batches have this much time left, in all.
    pub running: Duration,
    /// The pace is recent real time over estimated time. Batching lowers it, and contention raises it.
    pub pace: f64,
}

impl Outlook {
    fn finish(&self, work: Duration) -> Duration {
        self.now + (self.running + work.mul_f64(self.pace)) / self.instances.max(1) as u32
    }
}

#[derive(Debug, PartialEq)]
pub struct Refusal {
    /// The work ahead of the request takes this long to clear.
    pub retry_after: Duration,
}

#[derive(Debug)]
pub struct Queue<T>(VecDeque<Entry<T>>);

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Queue<T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        self.0.retain(|entry| keep(&entry.item));
    }

    /// Returns the deadline of a request whose items have these costs, or a refusal if it cannot be met.
    pub fn admit(
        &self,
        outlook: &Outlook,
        arrived: Duration,
        target: Duration,
        costs: &[Duration],
    ) -> Result<Duration, Refusal> {
        let work: Duration = costs.iter().sum();
        let longest = costs.iter().max().copied().unwrap_or_default();
        let own = (work / outlook.instances.max(1) as u32).max(longest).mul_f64(outlook.pace);
        let planned = target.mul_f64(PLANNED_SHARE);
        // Refusing what not even an idle server could do in time would refuse it for ever.
        let (allowed, planned) =
            if own > planned { [own.mul_f64(BULK_ALLOWANCE).max(target); 2].into() } else { (target, planned) };
        let deadline = arrived + allowed.mul_f64(DUE_SHARE);

        let ahead = self.0.iter().take_while(|entry| entry.deadline <= Some(deadline));
        let start = outlook.finish(ahead.map(|entry| entry.cost).sum());
        let is_idle = self.is_empty() && outlook.running.is_zero();
        if is_idle || start + own.max(target.mul_f64(LEAST_SHARE)) <= arrived + planned {
            Ok(deadline)
        } else {
            Err(Refusal { retry_after: start - outlook.now })
        }
    }

    pub fn push(&mut self, entry: Entry<T>) {
        let place = self.0.partition_point(|queued| queued.deadline <= entry.deadline);
        self.0.insert(place, entry);
    }

    /// Takes the most urgent item, with the items nearest in length that can join it. Nothing waits for a batch to
    /// fill, and no item jumps the queue if that would make another late.
    pub fn next_batch(&mut self, outlook: &Outlook, advise: impl FnOnce(usize) -> Advice) -> Vec<Entry<T>> {
        let Some(head) = self.0.front() else { return Vec::new() };
        let advice = advise(head.length);
        // Other instances get their share, so that a short queue is run in parallel.
        let rows = advice.rows.min(self.len().div_ceil(outlook.instances.max(1)));
        let mut chosen = vec![0];
        if rows > 1 {
            let mut slack = self.slack(outlook);
            let mut longest = head.length;
            let mut total = head.length;
            for index in self.nearest_to_head(rows - 1) {
                let mate = &self.0[index];
                let padded = longest.max(mate.length) * (chosen.len() + 1);
                let is_snug = (padded - total - mate.length) as f64 <= advice.padding * padded as f64;
                let Some(rest) = slack.checked_sub(mate.cost.mul_f64(outlook.pace)).filter(|_| is_snug) else { break };
                (slack, longest, total) = (rest, longest.max(mate.length), total + mate.length);
                chosen.push(index);
            }
        }
        chosen.sort_unstable();
        chosen.into_iter().rev().filter_map(|index| self.0.remove(index)).collect()
    }

    fn nearest_to_head(&self, count: usize) -> impl Iterator<Item = usize> + use<T> {
        let distances = (1..self.len()).map(|index| (self.0[index].length.abs_diff(self.0[0].length), index));
        let mut nearest: Vec<_> = distances.collect();
        if nearest.len() > count {
            nearest.select_nth_unstable(count);
            nearest.truncate(count);
        }
        nearest.sort_unstable();
        nearest.into_iter().map(|(_, index)| index)
    }

    /// Returns the delay that a batch may add without making late any item that is still on time.
    fn slack(&self, outlook: &Outlook) -> Duration {
        let mut work = Duration::ZERO;
        let slacks = self.0.iter().filter_map(|entry| {
            let deadline = entry.deadline?;
            let finish = outlook.finish(work) + entry.cost.mul_f64(outlook.pace);
            work += entry.cost;
            deadline.checked_sub(finish)
        });
        // Only half is used, since the other instances are deciding the same.
        slacks.min().map_or(Duration::MAX, |slack| slack / 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Outlook = Outlook { now: Duration::ZERO, instances: 1, running: Duration::ZERO, pace: 1.0 };

    fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    /// Builds a queue in which each item costs a millisecond for each unit of length.
    fn queue(lengths: &[usize], deadline: Option<u64>) -> Queue<()> {
        let mut queue = Queue::default();
        lengths.iter().for_each(|&length| {
            queue.push(Entry { length, cost: ms(length as u64), deadline: deadline.map(ms), item: () });
        });
        queue
    }

    fn batch(queue: &mut Queue<()>, outlook: Outlook) -> Vec<usize> {
        let mut lengths: Vec<_> =
            queue.next_batch(&outlook, |_| Advice { rows: 4, padding: 0.1 }).iter().map(|entry| entry.length).collect();
        lengths.sort_unstable();
        lengths
    }

    #[test]
    fn the_oldest_item_runs_with_those_nearest_in_length() {
        let mut queue = queue(&[10, 200, 11, 30, 9, 10, 12], None);
        assert_eq!(batch(&mut queue, IDLE), [9, 10, 10, 11]);
        assert_eq!(batch(&mut queue, IDLE), [200]);
    }

    #[test]
    fn a_short_queue_is_shared_between_instances() {
        assert_eq!(batch(&mut queue(&[10; 4], None), Outlook { instances: 2, ..IDLE }), [10, 10]);
    }

    #[test]
    fn no_item_is_made_late_for_the_sake_of_a_batch() {
        assert_eq!(batch(&mut queue(&[10, 50, 10], Some(200)), IDLE), [10, 10]);
        assert_eq!(batch(&mut queue(&[10, 50, 10], Some(75)), IDLE), [10]);
    }

    #[test]
    fn a_request_is_refused_if_the_queue_would_make_it_late() {
        let queue = queue(&[50, 12], Some(90));
        let admit = |outlook: Outlook, cost| queue.admit(&outlook, ms(0), ms(100), &[ms(cost)]);
        assert_eq!(admit(IDLE, 5), Ok(ms(90)));
        assert_eq!(admit(IDLE, 20), Err(Refusal { retry_after: ms(62) }));
        assert!(admit(Outlook { instances: 2, ..IDLE }, 20).is_ok());
        assert!(admit(Outlook { pace: 2.0, ..IDLE }, 5).is_err());
    }

    #[test]
    fn short_requests_do_not_take_the_room_that_longer_ones_need() {
        let admits = |ahead, cost| queue(&[ahead], Some(90)).admit(&IDLE, ms(0), ms(100), &[ms(cost)]).is_ok();
        assert_eq!([admits(64, 1), admits(64, 15), admits(66, 1), admits(66, 15)], [true, true, false, false]);
    }

    #[test]
    fn a_bulk_request_is_let_in_and_short_ones_pass_it() {
        let mut queue = Queue::default();
        let deadline = queue.admit(&IDLE, ms(0), ms(100), &[ms(10); 100]).unwrap();
        (0..100).for_each(|_| queue.push(Entry { length: 10, cost: ms(10), deadline: Some(deadline), item: "bulk" }));
        let deadline = queue.admit(&IDLE, ms(0), ms(100), &[ms(50)]).unwrap();
        queue.push(Entry { length: 50, cost: ms(50), deadline: Some(deadline), item: "short" });
        assert_eq!(queue.next_batch(&IDLE, |_| Advice { rows: 1, padding: 0.0 })[0].item, "short");
    }
}
