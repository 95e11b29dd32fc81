//! The prompts that have no first token yet. A server does not publish them, so they are told from what it holds.

use std::collections::VecDeque;

use super::activity::Activity;

/// With more than this many, no clock but the top will do anyway.
const MOST: usize = 64;

#[derive(Clone, Debug, Default)]
pub(super) struct Prompts {
    /// Each has waited about this many seconds. The oldest is first.
    pub ages: VecDeque<f64>,
    /// This much time has been lost against the top clock since there were last none.
    pub delay: f64,
}

impl Prompts {
    /// `speed` is that of prefill meanwhile, as a share of the top clock's.
    pub fn observe(&mut self, activity: &Activity, speed: f64) {
        let waiting = self.ages.len() as f64;
        // A request that is aborted leaves with no answer, and hides one arrival. The limits keep that from lasting.
        let arrived = activity.growth.map_or(0.0, |growth| growth + activity.answered);
        let most = activity.queue + activity.running.unwrap_or(0.0);
        let count = (waiting + arrived - activity.first.count).clamp(activity.queue, most).min(MOST as f64) as usize;

        let served = activity.first.count.min(waiting) as usize;
        self.ages.drain(..served);
        self.ages.truncate(count);
        let lost = activity.seconds * (1.0 - speed);
        self.delay = match (count, self.ages.len()) {
            (0, _) => 0.0,
            (_, 0) if waiting == 0.0 => lost / 2.0,
            _ => self.delay + lost,
        };
        self.ages.iter_mut().for_each(|age| *age += activity.seconds);
        self.ages.resize(count, activity.seconds / 2.0);
    }

    /// Forgets the prompts that cannot be there, since the steps have been too quick for any prefill. A preempted
    /// sequence, or a page that was caught between two counters, would otherwise count until the server is empty.
    pub fn keep_only(&mut self, queue: f64) {
        self.ages.truncate(queue as usize);
    }
}

#[test]
fn a_prompt_is_seen_from_its_arrival_to_its_first_token() {
    let mut prompts = Prompts::default();
    let mut held = 0.0;
    let mut observe = |running: f64, first_tokens, answered| {
        let growth = Some(running - std::mem::replace(&mut held, running));
        let first = super::activity::Times { count: first_tokens, ..Default::default() };
        let activity = Activity { seconds: 1.0, first, answered, growth, running: Some(running), ..Default::default() };
        prompts.observe(&activity, 0.5);
        (Vec::from(prompts.ages.clone()), prompts.delay)
    };
    assert_eq!(observe(1.0, 0.0, 0.0), (vec![0.5], 0.25));
    assert_eq!(observe(2.0, 0.0, 0.0), (vec![1.5, 0.5], 0.75));
    assert_eq!(observe(2.0, 2.0, 1.0), (vec![0.5], 1.25));
    // The last is aborted, and one more decodes.
    assert_eq!(observe(1.0, 0.0, 0.0), (vec![], 0.0));
}
