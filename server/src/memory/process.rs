//! What this process may use, and what it does use.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::serving::budget::UNLIMITED;

/// Parses a size as Kubernetes writes one, such as `1Gi` or `500M`. The empty text, which a pod's missing annotation
/// gives, means no limit.
pub fn parse_size(text: &str) -> Result<usize> {
    if text.is_empty() {
        return Ok(usize::MAX);
    }
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = &text[number.len()..];
    let power = |units: [&str; 7]| units.iter().position(|known| *known == unit).map(|power| power as i32);
    let binary = power(["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|power| 1024f64.powi(power));
    let decimal = power(["m", "", "k", "M", "G", "T", "P"]).map(|power| 1000f64.powi(power - 1));
    let bytes = number.parse::<f64>().ok().zip(binary.or(decimal)).map(|(number, unit)| number * unit);
    bytes.filter(|bytes| *bytes >= 1.0).map(|bytes| bytes as usize).context("write it as in 512Mi or 2Gi")
}

/// Returns the lower of `given` and the cgroup's limit.
pub fn cap(given: Option<usize>) -> Option<usize> {
    given.into_iter().chain(cgroup_limit()).min()
}

/// Returns the lowest memory limit of this process's cgroup and of those above it that it can see.
fn cgroup_limit() -> Option<usize> {
    let files = limit_files(&std::fs::read_to_string("/proc/self/cgroup").ok()?);
    let limits = files.iter().filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok());
    limits.filter(|limit| *limit < UNLIMITED).min()
}

fn limit_files(cgroups: &str) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for (controllers, path) in cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        let (mount, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => continue,
        };
        files.extend(Path::new(path).ancestors().map(|cgroup| Path::new(mount).join(cgroup).join(file)));
    }
    files
}

/// Returns what the process holds once it has given back what it has freed.
pub fn used() -> Result<usize> {
    return_freed();
    held()
}

/// Gives back to the kernel what has been freed in small blocks.
pub fn return_freed() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    // SAFETY: `malloc_trim` takes no pointer, and locks what it touches.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Returns the bytes that the process holds and the kernel cannot reclaim.
pub fn held() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok());
    kib.map(|kib: usize| kib << 10).context("/proc/self/status has no RssAnon")
}

/// Makes the allocator give large blocks back when they are freed. By default glibc comes to keep up to 64 MiB for each
/// thread that has freed one, which no reservation would cover. Call it before there is a second thread.
pub fn return_large_blocks() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    // SAFETY: `mallopt` only sets two numbers, and no other thread is allocating yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_kubernetes_writes_them() {
        let sizes = ["1Gi", "1.5Mi", "500M", "1e9", "4096", "1GB", "-1Gi", "Gi"].map(|text| parse_size(text).ok());
        assert_eq!(sizes[..5], [1 << 30, 3 << 19, 500_000_000, 1_000_000_000, 4096].map(Some));
        assert_eq!(sizes[5..], [None; 3]);
    }

    #[test]
    fn a_limit_is_looked_for_in_every_cgroup_above() {
        let expected = ["memory/pod/memory.limit_in_bytes", "memory/memory.limit_in_bytes", "memory.max"];
        let expected = expected.map(|file| Path::new("/sys/fs/cgroup").join(file));
        assert_eq!(limit_files("4:memory:/pod\n3:cpuset:/other\n0::/\n"), expected);
    }
}
