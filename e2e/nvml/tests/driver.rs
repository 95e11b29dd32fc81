//! Finds the driver, lets go of it and follows its changes, through the real nvml-wrapper and this double.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::{fs::symlink, net::UnixListener},
    path::Path,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use gleaner_node::gpus::{Driver, Gpu, Hardware, Order};

const UUID: &str = "GPU-1";

/// Holds the state of a driver with one GPU.
#[derive(Default)]
struct State {
    /// A GPU can be reset only while this is zero.
    clients: i32,
    has_mig_on: bool,
    is_locked: bool,
}

impl State {
    fn answer(&mut self, question: &str) -> Option<String> {
        match question.split_whitespace().next()? {
            "init" => self.clients += 1,
            "shutdown" => self.clients -= 1,
            command @ ("lock" | "reset") => self.is_locked = command == "lock",
            "processes" => {}
            "count" | "handle" => return Some("1".into()),
            "uuid" | "name" => return Some(UUID.into()),
            "minor" => return Some("3".into()),
            "memory" => return Some((40_u64 << 30).to_string()),
            "mig" => return Some(u32::from(self.has_mig_on).to_string()),
            "clock" | "clocks" | "memory-clocks" => return Some("1500".into()),
            _ => return None,
        }
        Some(String::new())
    }
}

/// Puts the library at `path` under the root, and answers it.
fn install(root: &Path, path: &str) -> Arc<Mutex<State>> {
    let listener = UnixListener::bind(root.join("gpu.sock")).unwrap();
    let state = Arc::<Mutex<State>>::default();
    let shared = state.clone();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let question = BufReader::new(&stream).lines().next().unwrap().unwrap();
            let reply = shared.lock().unwrap().answer(&question).map_or("err 3".into(), |value| format!("ok {value}"));
            stream.write_all(reply.as_bytes()).unwrap();
        }
    });
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::copy(std::env::current_exe().unwrap().with_file_name("libnvidia_ml.so"), root.join("draft")).unwrap();
    fs::rename(root.join("draft"), path).unwrap();
    state
}

fn wait_until(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

fn start(root: &Path) -> Hardware {
    Hardware::start(vec![root.into()], root, Duration::from_millis(10), false)
}

fn has_gpu(hardware: &Hardware, is_wanted: impl Fn(&Gpu) -> bool) -> bool {
    hardware.gpu(UUID).is_some_and(|gpu| is_wanted(&gpu))
}

#[test]
fn nvml_is_found_where_each_platform_puts_it() {
    let folders = [
        ("Amazon Linux", "usr/lib64"),
        ("Ubuntu, as on AKS", "usr/lib/x86_64-linux-gnu"),
        ("GKE", "home/kubernetes/bin/nvidia/lib64"),
        ("Bottlerocket", "usr/lib/nvidia/tesla"),
        ("Talos", "usr/local/glibc/usr/lib"),
        ("a folder that is named as a root", "."),
    ];
    for (platform, folder) in folders {
        let root = tempfile::tempdir().unwrap();
        install(root.path(), &format!("{folder}/libnvidia-ml.so.580.105.08"));
        symlink("libnvidia-ml.so.580.105.08", root.path().join(folder).join("libnvidia-ml.so.1")).unwrap();
        Driver::load(&[root.path()]).unwrap_or_else(|error| panic!("{platform}: {error}"));
    }
}

#[test]
fn debians_alternatives_are_followed_past_a_root_whose_library_is_broken() {
    let [broken, root] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    fs::write(broken.path().join("libnvidia-ml.so.1"), "half of a library").unwrap();
    let library = "/usr/lib/x86_64-linux-gnu/nvidia/current/libnvidia-ml.so.1";
    let alternative = "/etc/alternatives/nvidia--libnvidia-ml.so.1-x86_64-linux-gnu";
    install(root.path(), &library[1..]);
    fs::create_dir_all(root.path().join("etc/alternatives")).unwrap();
    symlink(library, root.path().join(&alternative[1..])).unwrap();
    symlink(alternative, root.path().join("usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1")).unwrap();
    assert!(Driver::load(&[broken.path()]).is_err());
    Driver::load(&[broken.path(), root.path()]).unwrap();
}

#[test]
fn a_driver_that_comes_after_the_agent_is_found_and_describes_its_gpus() {
    let root = tempfile::tempdir().unwrap();
    let hardware = start(root.path());
    wait_until("there is no driver", || hardware.gpus().is_err_and(|fault| fault.reason == "NvmlUnavailable"));
    install(root.path(), "usr/lib64/libnvidia-ml.so.1");
    wait_until("the GPU is listed", || hardware.gpu(UUID).is_some());
    let gpu = hardware.gpu(UUID).unwrap();
    assert_eq!((gpu.minor, gpu.memory_bytes, gpu.fault), (Some(3), Some(40 << 30), None));
    hardware.restore(Duration::from_secs(10));
}

#[test]
fn a_gpu_that_is_only_observed_is_let_go_for_a_reset() {
    let root = tempfile::tempdir().unwrap();
    let driver = install(root.path(), "usr/lib64/libnvidia-ml.so.1");
    let hardware = start(root.path());
    wait_until("the GPU is read", || has_gpu(&hardware, |gpu| gpu.readings.clock_mhz.is_some()));
    assert_eq!(driver.lock().unwrap().clients, 1);
    hardware.set_released(true);
    wait_until("the GPU has no client", || driver.lock().unwrap().clients == 0);
    driver.lock().unwrap().has_mig_on = true;
    hardware.set_released(false);
    wait_until("MIG is seen", || has_gpu(&hardware, |gpu| gpu.has_mig_on));
    hardware.restore(Duration::from_secs(10));
}

#[test]
fn mig_that_is_turned_on_with_no_warning_ends_the_lock_until_it_is_turned_off() {
    let root = tempfile::tempdir().unwrap();
    let driver = install(root.path(), "usr/lib64/libnvidia-ml.so.1");
    let hardware = start(root.path());
    let expires = Instant::now() + Duration::from_secs(600);
    hardware.order(UUID, Order { pod_uid: "1".into(), mhz: Some(1500), period: Duration::from_millis(50), expires });
    wait_until("the clock is locked", || driver.lock().unwrap().is_locked);
    driver.lock().unwrap().has_mig_on = true;
    wait_until("MIG is seen", || has_gpu(&hardware, |gpu| gpu.fault.as_ref().is_some_and(|it| it.reason == "Shared")));
    assert!(!driver.lock().unwrap().is_locked);
    driver.lock().unwrap().has_mig_on = false;
    wait_until("the clock is locked again", || driver.lock().unwrap().is_locked);
    hardware.restore(Duration::from_secs(10));
}
