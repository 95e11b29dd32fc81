//! Whether a client's connection is in use.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

#[derive(Default)]
pub struct Activity {
    /// This grows whenever a request begins or ends, and whenever the client takes more of an answer.
    steps: AtomicU64,
    /// This many requests wait for something other than the client's reading.
    working: AtomicUsize,
}

/// Marks a connection as in use for as long as this lives, except while the answer waits for the client.
pub struct Presence {
    activity: Arc<Activity>,
    is_working: bool,
}

impl Activity {
    pub fn begin(self: &Arc<Self>) -> Presence {
        let mut presence = Presence { activity: self.clone(), is_working: false };
        presence.set_working(true);
        presence
    }

    pub fn steps(&self) -> u64 {
        self.steps.load(Relaxed)
    }

    pub fn is_working(&self) -> bool {
        self.working.load(Relaxed) > 0
    }
}

impl Presence {
    pub fn set_working(&mut self, is_working: bool) {
        if std::mem::replace(&mut self.is_working, is_working) != is_working {
            let Activity { steps, working } = &*self.activity;
            steps.fetch_add(1, Relaxed);
            _ = if is_working { working.fetch_add(1, Relaxed) } else { working.fetch_sub(1, Relaxed) };
        }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.set_working(false);
    }
}
