//! When the budget's status is written.

use std::time::Duration;

use gleaner_crds::{GleanerConfigStatus, HeldBack};
use kube::Resource;

use super::PowerBudgeter;
use crate::pass::Pass;

/// Each write starts a pass of every loop, so figures that decide nothing are written only this often.
const FIGURES_EVERY: Duration = Duration::from_secs(15);

/// Returns all of a status that does not move with the readings.
fn decisions(status: &GleanerConfigStatus) -> impl PartialEq {
    let held_back = status.held_back.iter().map(|it| HeldBack { requests_per_second: None, ..it.clone() });
    let conditions = status.conditions.iter().map(|it| (&it.reason, it.observed_generation));
    let limits = status.power_limits.iter().map(|it| it.watts);
    (
        status.enforced,
        Vec::from_iter(held_back),
        Vec::from_iter(conditions),
        Vec::from_iter(limits),
        &status.offline_paused_on,
    )
}

impl PowerBudgeter {
    /// Writes the status of the last decision, and an Event if it has a new reason.
    pub async fn report(&mut self, pass: &mut Pass<'_>) {
        let snapshot = pass.snapshot.clone();
        let Some((config, status)) = snapshot.all.configs.first().zip(self.status.take()) else { return };
        let stored = config.status.clone().unwrap_or_default();
        let is_due = snapshot.uptime.saturating_sub(self.written_at) >= FIGURES_EVERY;
        if stored == status || (decisions(&stored) == decisions(&status) && !is_due) {
            return;
        }
        self.written_at = snapshot.uptime;
        pass.start("report on", config.clone(), async move |writer, _, config| {
            writer.write_config_status(config, &status).await?;
            for new in status.conditions.iter().filter(|new| stored.conditions.iter().all(|it| it.reason != new.reason))
            {
                writer.announce(&config.object_ref(&()), new.status != "True", &new.reason, new.message.clone()).await;
            }
            Ok(())
        })
        .await;
    }
}
