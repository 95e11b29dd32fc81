//! What a node records of each window, and how the records of a job's nodes are joined.

use std::time::Duration;

use super::Signal;

/// A window has at least this many steps, since a prefetch queue hides shorter pauses.
const STEPS_PER_WINDOW: u32 = 20;
const LONGEST_WINDOW: Duration = Duration::from_millis(1 << 21);
/// Rates are compared across up to this many stalled windows, so that a slowdown that begins during a checkpoint is
/// seen.
pub(super) const STALLS_BRIDGED: usize = 4;

/// A load says what borrowers did during a window. Each field is from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    /// Offline work ran in this share of the window.
    pub offline: f64,
    /// Offline work used this share of the node's CPUs.
    pub offline_cpus: f64,
    /// Offline work ran on training's cores in this share of the window.
    pub soak: f64,
    /// This rises with online replicas' use, and reaches 1 at half a CPU.
    pub online: f64,
    /// Online replicas used this share of the node's CPUs.
    pub online_cpus: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Window {
    pub start: Duration,
    pub load: Load,
    /// The change is the logarithm of the factor by which steps were longer than in the window before, if both were
    /// timed. Up to [`STALLS_BRIDGED`] stalled windows between the two are passed over.
    pub change: Option<f64>,
    /// A window is stalled if the signal stood still for most of it.
    pub is_stalled: bool,
    /// This share of the idle core-time was off training's cores.
    pub apart_yield: f64,
}

/// Observations are what one node has seen of one job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observations {
    /// The best steady signal comes with the length of a step, as far as that signal shows it.
    pub signal: Option<(Signal, Duration)>,
    /// The latest windows are listed oldest first.
    pub windows: Vec<Window>,
}

/// Returns a window length that is a power of two in milliseconds, so that jobs with similar steps share their pauses.
/// The current length stays while it fits.
pub(super) fn length_for(step: Duration, current: Option<Duration>) -> Duration {
    let needed = (step * STEPS_PER_WINDOW).min(LONGEST_WINDOW);
    let fitting = Duration::from_millis((needed.as_millis() as u64).next_power_of_two());
    current.filter(|window| (needed.mul_f64(0.8)..needed * 3).contains(window)).unwrap_or(fitting)
}

pub(super) fn is_measurable(step: Duration) -> bool {
    step * STEPS_PER_WINDOW <= LONGEST_WINDOW
}

/// Joins the windows from `since` on that every node has finished. A distributed job moves at its slowest
/// rank, so its nodes all see the same change, and the node with the most borrowing decides it.
pub(super) fn pool(nodes: &[Observations], since: Duration, length: Duration) -> Vec<Window> {
    let latest = || nodes.iter().filter_map(|node| Some(node.windows.last()?.start));
    let newest = latest().max().unwrap_or_default();
    // A node that has fallen far behind is not waited for.
    let finished = latest().filter(|start| *start + length * 2 >= newest).min().unwrap_or_default();
    let views = nodes.iter().flat_map(|node| &node.windows);
    let mut views: Vec<_> = views.filter(|view| (since..=finished).contains(&view.start)).collect();
    views.sort_by_key(|view| view.start);
    views.chunk_by(|a, b| a.start == b.start).map(join).collect()
}

fn join(views: &[&Window]) -> Window {
    let most = |part: fn(&Load) -> f64| views.iter().map(|view| part(&view.load)).fold(0.0, f64::max);
    let changes = || views.iter().filter_map(|view| view.change);
    let change = changes().reduce(|a, b| a + b).map(|sum| sum / changes().count() as f64);
    Window {
        start: views[0].start,
        load: Load {
            offline: most(|load| load.offline),
            offline_cpus: most(|load| load.offline_cpus),
            soak: most(|load| load.soak),
            online: most(|load| load.online),
            online_cpus: most(|load| load.online_cpus),
        },
        change,
        is_stalled: change.is_none() && views.iter().any(|view| view.is_stalled),
        apart_yield: views.iter().map(|view| view.apart_yield).sum::<f64>() / views.len() as f64,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_holds_twenty_steps_and_does_not_flap() {
        let millis = Duration::from_millis;
        assert_eq!(length_for(millis(500), None), millis(16_384));
        assert_eq!(length_for(millis(400), Some(millis(16_384))), millis(16_384));
        assert_eq!(length_for(millis(1500), Some(millis(16_384))), millis(32_768));
        assert!(is_measurable(millis(100_000)) && !is_measurable(millis(110_000)));
    }

    #[test]
    fn one_node_may_see_the_progress_while_another_has_the_offline_work() {
        let second = Duration::from_secs(1);
        let node = |last: u32, window: Window| Observations {
            signal: None,
            windows: (0..=last).map(|number| Window { start: second * number, ..window }).collect(),
        };
        let load = Load { offline: 1.0, ..Load::default() };
        let leader = node(3, Window { change: Some(0.1), ..Window::default() });
        let worker = node(2, Window { load, ..Window::default() });
        let expected = Window { start: second * 2, load, change: Some(0.1), ..Window::default() };
        assert_eq!(pool(&[leader, worker], second * 2, second), [expected]);
    }
}
