//! The GPUs' device files. A privileged container gets those that the host had when it started, and no later ones.

use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

/// Linux has assigned this major number to NVIDIA's GPUs.
const MAJOR: u32 = 195;
const CONTROL_MINOR: u32 = 255;

/// Creates the files that are missing from `/dev`, because the driver was loaded after this container had started.
pub(super) fn create_missing() {
    for (name, minor) in wanted("/proc/driver/nvidia/gpus".as_ref()) {
        let path = Path::new("/dev").join(name);
        if !path.exists() {
            let mode = Mode::from_raw_mode(0o666);
            if let Err(error) = mknodat(CWD, &path, FileType::CharacterDevice, mode, makedev(MAJOR, minor)) {
                tracing::warn!(path = %path.display(), %error, "cannot create a GPU's device file");
            }
        }
    }
}

/// Returns the name and the minor number of each file, from the folder in which the loaded driver describes its GPUs.
fn wanted(gpus_folder: &Path) -> Vec<(String, u32)> {
    let Ok(gpus) = gpus_folder.read_dir() else { return Vec::new() };
    let minors = gpus.flatten().filter_map(|gpu| {
        let information = std::fs::read_to_string(gpu.path().join("information")).ok()?;
        information.lines().find_map(|line| line.strip_prefix("Device Minor:")?.trim().parse::<u32>().ok())
    });
    minors.map(|minor| (format!("nvidia{minor}"), minor)).chain([("nvidiactl".into(), CONTROL_MINOR)]).collect()
}

#[test]
fn none_is_wanted_until_the_driver_describes_its_gpus() {
    let folder = tempfile::tempdir().unwrap();
    let gpus = folder.path().join("gpus");
    assert_eq!(wanted(&gpus), []);
    std::fs::create_dir_all(gpus.join("0000:3b:00.0")).unwrap();
    let information = "Model: \t\t NVIDIA L4\nBus Location: \t 0000:3b:00.0\nDevice Minor: \t 3\nGPU Excluded:\t No\n";
    std::fs::write(gpus.join("0000:3b:00.0/information"), information).unwrap();
    assert_eq!(wanted(&gpus), [("nvidia3".into(), 3), ("nvidiactl".into(), 255)]);
}
