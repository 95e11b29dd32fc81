//! Finds NVML in a file tree that is not this process's own.

use std::path::{Component, Path, PathBuf};

const FILE: &str = "libnvidia-ml.so.1";
const FOLDERS: [&str; 13] = [
    // Distributions and NVIDIA's driver container use these.
    "usr/lib64",
    "usr/lib/x86_64-linux-gnu",
    "usr/lib/aarch64-linux-gnu",
    "lib64",
    "lib/x86_64-linux-gnu",
    "lib/aarch64-linux-gnu",
    // GKE's installer uses this one, and Bottlerocket the next.
    "home/kubernetes/bin/nvidia/lib64",
    "usr/lib/nvidia/tesla",
    // Talos has used each of these.
    "usr/local/glibc/usr/lib",
    "usr/local/glibc/lib",
    "usr/local/lib",
    "usr/lib",
    // The root may be the library's own folder.
    "",
];
/// Linux follows no more links than this in one path.
const MOST_LINKS: usize = 40;

/// Returns each copy of the library under these roots, once, in the order in which to try them.
pub(super) fn find(roots: &[impl AsRef<Path>]) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for root in roots {
        for folder in FOLDERS {
            let path = resolve(root.as_ref(), &Path::new(folder).join(FILE));
            found.extend(path.filter(|path| path.is_file() && !found.contains(path)));
        }
    }
    found
}

/// Follows a path's links as a process whose root is `root` would. Debian's go through `/etc/alternatives`, and would
/// otherwise lead into this container. `openat2` could do it, but only from Linux 5.6.
fn resolve(root: &Path, path: &Path) -> Option<PathBuf> {
    let mut resolved = PathBuf::new();
    let mut rest = path.to_owned();
    let mut links = 0;
    while links <= MOST_LINKS {
        let mut components = rest.components();
        let Some(first) = components.next() else { return Some(root.join(resolved)) };
        let mut after = components.as_path().to_owned();
        match first {
            Component::RootDir => resolved.clear(),
            Component::ParentDir => _ = resolved.pop(),
            Component::Normal(name) => match root.join(&resolved).join(name).read_link() {
                Ok(target) => {
                    after = target.join(after);
                    links += 1;
                }
                Err(_) => resolved.push(name),
            },
            Component::CurDir | Component::Prefix(_) => {}
        }
        rest = after;
    }
    None
}

#[test]
fn links_stay_inside_the_root_and_a_loop_of_them_ends() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    std::fs::create_dir_all(root.join("usr/lib64")).unwrap();
    std::fs::write(root.join("real"), "").unwrap();
    let links = [
        ("usr/lib64/libnvidia-ml.so.1", "../../../../../../../real"),
        ("lib64", "/usr/lib64"),
        ("libnvidia-ml.so.1", "/libnvidia-ml.so.1"),
    ];
    for (link, target) in links {
        std::os::unix::fs::symlink(target, root.join(link)).unwrap();
    }
    assert_eq!(find(&[root]), [root.join("real")]);
}
