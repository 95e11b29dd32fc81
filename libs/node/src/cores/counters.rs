//! A group's CPU counters. The files stay open, since they are read a hundred times a second.

use std::{fs::File, os::unix::fs::FileExt, path::Path, time::Duration};

use gleaner_policy::demand::CpuTotals;

use super::cgroups::{Cgroups, Knob};

pub(super) struct Counters {
    usage: File,
    is_v1: bool,
    pressure: Option<File>,
}

impl Counters {
    pub fn open(cgroups: &Cgroups, group: &Path, with_waiting: bool) -> Option<Self> {
        let open = |knob| File::open(cgroups.path(group, knob)).ok();
        let pressure = with_waiting.then(|| open(Knob::PRESSURE)).flatten();
        Some(Self { usage: open(Knob::USAGE)?, is_v1: cgroups.is_v1(), pressure })
    }

    /// `None` once the group has gone.
    pub fn read(&self) -> Option<CpuTotals> {
        let used = match self.is_v1 {
            true => Duration::from_nanos(number_after(&self.usage, "")?),
            false => Duration::from_micros(number_after(&self.usage, "usage_usec ")?),
        };
        Some(CpuTotals { used, waited: self.waited() })
    }

    /// Some kernels are booted without PSI.
    pub fn waited(&self) -> Option<Duration> {
        // The first total is that of the `some` line.
        number_after(self.pressure.as_ref()?, "total=").map(Duration::from_micros)
    }
}

fn number_after(file: &File, key: &str) -> Option<u64> {
    let mut buffer = [0; 512];
    let length = file.read_at(&mut buffer, 0).ok()?;
    str::from_utf8(&buffer[..length]).ok()?.split_once(key)?.1.split_ascii_whitespace().next()?.parse().ok()
}
