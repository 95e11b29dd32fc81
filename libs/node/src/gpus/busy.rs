//! Each GPU's utilisation, summed over time. The GPUs agent writes it, and the cores agent reads it
//! as the progress of a job that has one GPU and no counter.

use std::{collections::BTreeMap, path::Path, time::Duration};

use gleaner_policy::guard::Reading;
use serde::{Deserialize, Serialize};

use super::Gpu;
use crate::{Result, stored};

const FILE: &str = "busy.json";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct BusyTimes {
    /// Since the Unix epoch.
    at: Duration,
    /// By UUID.
    seconds: BTreeMap<String, f64>,
}

impl BusyTimes {
    pub fn read(state_folder: &Path) -> Result<Self> {
        Ok(stored::read(&state_folder.join(FILE))?.unwrap_or_default())
    }

    pub fn write(&self, state_folder: &Path) -> Result<()> {
        stored::write(&state_folder.join(FILE), self)
    }

    pub fn advance(&mut self, now: Duration, gpus: &[Gpu]) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.at, now)).as_secs_f64();
        let total = |gpu: &Gpu| {
            let utilisation = gpu.readings.utilisation?;
            Some((gpu.uuid.clone(), self.seconds.get(&gpu.uuid).map_or(0.0, |before| before + utilisation * elapsed)))
        };
        self.seconds = gpus.iter().filter_map(total).collect();
    }

    pub fn of(&self, uuid: &str) -> Option<Reading> {
        Some(Reading { at: self.at, total: *self.seconds.get(uuid)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpus::Readings;

    #[test]
    fn sums_utilisation_for_the_gpus_that_report_it() {
        let gpu = |uuid: &str, utilisation| Gpu {
            uuid: uuid.into(),
            readings: Readings { utilisation, ..Readings::default() },
            ..Gpu::default()
        };
        let (mut times, folder) = (BusyTimes::default(), tempfile::tempdir().unwrap());
        for second in [100, 102, 106] {
            times.advance(Duration::from_secs(second), &[gpu("a", Some(0.5)), gpu("b", None)]);
        }
        times.write(folder.path()).unwrap();
        let times = BusyTimes::read(folder.path()).unwrap();
        assert_eq!([times.of("a"), times.of("b")], [Some(Reading { at: Duration::from_secs(106), total: 3.0 }), None]);
    }
}
