//! A cgroup's CPU time. The file stays open, since it is read a hundred times a second.

use std::{fs::File, os::unix::fs::FileExt, path::Path, time::Duration};

use super::cgroups::{Cgroups, Knob};

pub(super) struct Usage {
    file: File,
    is_v1: bool,
    last: Duration,
}

impl Usage {
    pub fn open(cgroups: &Cgroups, group: &Path) -> Option<Self> {
        let file = File::open(cgroups.path(group, Knob::USAGE)).ok()?;
        let mut usage = Self { file, is_v1: cgroups.is_v1(), last: Duration::ZERO };
        usage.take().map(|_| usage)
    }

    /// Returns the time used since the last call, or `None` once the group has gone.
    pub fn take(&mut self) -> Option<Duration> {
        let mut buffer = [0; 64];
        let mut words = read_start(&self.file, &mut buffer)?.split_ascii_whitespace();
        // The first line of v2's `cpu.stat` is `usage_usec`.
        let total = match self.is_v1 {
            true => Duration::from_nanos(words.next()?.parse().ok()?),
            false => Duration::from_micros(words.nth(1)?.parse().ok()?),
        };
        Some(total.saturating_sub(std::mem::replace(&mut self.last, total)))
    }
}

/// Reads as much of an open file's present text as fits.
pub(super) fn read_start<'a>(file: &File, buffer: &'a mut [u8]) -> Option<&'a str> {
    let length = file.read_at(buffer, 0).ok()?;
    str::from_utf8(&buffer[..length]).ok()
}
