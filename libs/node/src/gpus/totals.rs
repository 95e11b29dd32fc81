//! Each GPU's running totals. The GPUs agent writes them, and the cores agent reads them as a job's progress.

use std::{collections::BTreeMap, path::Path, time::Duration};

use gleaner_policy::cores::guard::Reading;
use serde::{Deserialize, Serialize};

use super::{Counters, Gpu, Total};
use crate::{Result, stored};

const FILE: &str = "busy.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuCounter {
    /// Counts the bytes sent over all NVLinks.
    NvlinkBytes,
    /// Counts the bytes sent and received over PCIe.
    PcieBytes,
    /// Counts the SM cycles in which tensor cores were active. GPUs before Hopper lack it.
    TensorActivity,
    /// Counts the seconds in which a kernel ran.
    Utilisation,
}

/// The totals start again from zero when the GPUs agent restarts or loads NVML again.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct GpuTotals {
    /// `seconds` is summed up to this time since the Unix epoch.
    at: Duration,
    /// Each GPU's utilisation is summed over time, and keyed by UUID.
    seconds: BTreeMap<String, f64>,
    /// The other totals are keyed by UUID too. An older agent does not write them.
    #[serde(default)]
    counters: BTreeMap<String, Counters>,
    /// GKE names a GPU by its minor number, which only NVML can match with a UUID.
    #[serde(default)]
    minors: BTreeMap<String, u32>,
}

impl GpuTotals {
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
        self.counters = gpus.iter().map(|gpu| (gpu.uuid.clone(), gpu.readings.counters)).collect();
        self.minors = gpus.iter().filter_map(|gpu| Some((gpu.uuid.clone(), gpu.minor?))).collect();
    }

    pub fn uuid_of_minor(&self, minor: u32) -> Option<&str> {
        self.minors.iter().find(|(_, own)| **own == minor).map(|(uuid, _)| uuid.as_str())
    }

    /// Returns the sum over these GPUs, or `None` if there are none or any of them lacks the counter.
    ///
    /// Each GPU is read at its own moment. The sum goes with the mean of those, which is exact for equal rates.
    pub fn of(&self, counter: GpuCounter, uuids: &[&str]) -> Option<Reading> {
        let totals: Vec<_> = uuids.iter().map(|uuid| self.total(counter, uuid)).collect::<Option<_>>()?;
        let at = totals.iter().map(|total| total.at).sum::<Duration>().checked_div(totals.len() as u32)?;
        Some(Reading { at, total: totals.iter().map(|total| total.value).sum() })
    }

    fn total(&self, counter: GpuCounter, uuid: &str) -> Option<Total> {
        match counter {
            GpuCounter::NvlinkBytes => self.counters.get(uuid)?.nvlink_bytes,
            GpuCounter::PcieBytes => self.counters.get(uuid)?.pcie_bytes,
            GpuCounter::TensorActivity => self.counters.get(uuid)?.tensor_cycles,
            GpuCounter::Utilisation => Some(Total { at: self.at, value: *self.seconds.get(uuid)? }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpus::Readings;

    fn gpu(uuid: &str, readings: Readings) -> Gpu {
        Gpu { uuid: uuid.into(), readings, ..Gpu::default() }
    }

    fn reading(second: u64, total: f64) -> Option<Reading> {
        Some(Reading { at: Duration::from_secs(second), total })
    }

    fn written_and_read(totals: &GpuTotals) -> GpuTotals {
        let folder = tempfile::tempdir().unwrap();
        totals.write(folder.path()).unwrap();
        GpuTotals::read(folder.path()).unwrap()
    }

    #[test]
    fn sums_utilisation_for_the_gpus_that_report_it() {
        let half_busy = Readings { utilisation: Some(0.5), ..Readings::default() };
        let mut totals = GpuTotals::default();
        for second in [100, 102, 106] {
            totals.advance(Duration::from_secs(second), &[gpu("a", half_busy), gpu("b", Readings::default())]);
        }
        let totals = written_and_read(&totals);
        assert_eq!(totals.of(GpuCounter::Utilisation, &["a"]), reading(106, 3.0));
        assert_eq!(totals.of(GpuCounter::Utilisation, &["b"]), None);
    }

    #[test]
    fn sums_a_counter_only_if_every_gpu_has_it() {
        let sent = |second, value| {
            let nvlink_bytes = Some(Total { at: Duration::from_secs(second), value });
            Readings { counters: Counters { nvlink_bytes, ..Counters::default() }, ..Readings::default() }
        };
        let gpus = [gpu("a", sent(100, 5.0)), gpu("b", sent(102, 7.0)), gpu("c", Readings::default())];
        let mut totals = GpuTotals::default();
        totals.advance(Duration::from_secs(200), &gpus);
        let totals = written_and_read(&totals);
        assert_eq!(totals.of(GpuCounter::NvlinkBytes, &["a", "b"]), reading(101, 12.0));
        for uuids in [&["a", "c"][..], &["a", "unknown"], &[]] {
            assert_eq!(totals.of(GpuCounter::NvlinkBytes, uuids), None, "{uuids:?}");
        }
        assert_eq!(totals.of(GpuCounter::PcieBytes, &["a"]), None);
    }

    #[test]
    fn reads_an_older_agents_file_and_keeps_its_fields() {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../e2e/released/version-1/node/gpus");
        let totals = GpuTotals::read(&fixtures).unwrap();
        let uuids = ["GPU-00000000-0000-0000-0000-000000000000"];
        let busy = totals.of(GpuCounter::Utilisation, &uuids).unwrap();
        assert_eq!(busy.at, Duration::new(1_798_695_610, 670_579_766));
        assert!((busy.total - 130.211_940_588).abs() < 1e-9, "{busy:?}");
        assert_eq!(totals.of(GpuCounter::NvlinkBytes, &uuids), None);

        let older: serde_json::Value = stored::read(&fixtures.join(FILE)).unwrap().unwrap();
        let newer = serde_json::to_value(&totals).unwrap();
        assert_eq!([&newer["at"], &newer["seconds"]], [&older["at"], &older["seconds"]]);
    }
}
