//! Reads GPUs' counters through the real nvml-wrapper and this double, with the test standing for the driver.

use std::{
    collections::HashMap,
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixListener,
    path::Path,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use gleaner_node::gpus::{GpuCounter, GpuTotals, Hardware};

/// This counts how many times each question was asked.
type Calls = Arc<Mutex<HashMap<String, u64>>>;

/// GPU 1 is like an H100. GPU 2 has NVLink 5, with its second link down. GPU 3 has no counters.
fn answer(question: &str, times_asked: u64) -> Option<String> {
    let words: Vec<_> = question.split_whitespace().collect();
    let value = match words[..] {
        ["uuid" | "name", gpu] => return Some(format!("GPU-{gpu}")),
        ["handle", gpu] => return Some(gpu.into()),
        ["init" | "shutdown"] | ["mig", _] | ["gpm-sample", "1"] => 0,
        ["count"] | ["field", "2", "91", _] => 3,
        ["clock" | "clocks" | "memory-clocks", _] => 1500,
        ["field", "1", "138", "4294967295"] => 10 * times_asked,
        ["field", "1", "197", _] => 3_000_000_000 * times_asked % (1 << 32),
        ["field", "1", "198", _] => 500 * times_asked,
        ["field", "2", "202", "0" | "2"] => 700 * times_asked,
        ["gpm-metric", "5"] => 40,
        _ => return None,
    };
    Some(value.to_string())
}

fn install_driver(root: &Path) -> Calls {
    let built = std::env::current_exe().unwrap().with_file_name("libnvidia_ml.so");
    fs::create_dir_all(root.join("usr/lib64")).unwrap();
    fs::copy(built, root.join("usr/lib64/libnvidia-ml.so.1")).unwrap();
    let listener = UnixListener::bind(root.join("gpu.sock")).unwrap();
    let calls = Calls::default();
    let counted = calls.clone();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let question = BufReader::new(&stream).lines().next().unwrap().unwrap();
            let times_asked = *counted.lock().unwrap().entry(question.clone()).and_modify(|n| *n += 1).or_insert(1);
            let reply = answer(&question, times_asked).map_or("err 3".into(), |value| format!("ok {value}"));
            stream.write_all(reply.as_bytes()).unwrap();
        }
    });
    calls
}

fn totals_when(hardware: &Hardware, is_ready: impl Fn(&GpuTotals) -> bool) -> GpuTotals {
    let deadline = Instant::now() + Duration::from_secs(30);
    let mut totals = GpuTotals::default();
    while !is_ready(&totals) {
        assert!(Instant::now() < deadline, "the counters did not move: {:?}", hardware.gpus());
        thread::sleep(Duration::from_millis(10));
        totals.advance(Duration::ZERO, &hardware.gpus().unwrap_or_default());
    }
    totals
}

#[test]
fn reads_the_counters_that_each_gpu_has_and_asks_once_for_the_rest() {
    let root = tempfile::tempdir().unwrap();
    let calls = install_driver(root.path());
    let hardware = Hardware::start(vec![root.path().into()], root.path(), Duration::from_millis(10), false);
    let total = |totals: &GpuTotals, counter, uuid| totals.of(counter, &[uuid]).map_or(0.0, |reading| reading.total);
    let after_readings = |count: f64| {
        totals_when(&hardware, |totals| {
            total(totals, GpuCounter::NvlinkBytes, "GPU-1") >= count * 10_240.0
                && total(totals, GpuCounter::NvlinkBytes, "GPU-2") >= count * 1400.0
        })
    };
    let earlier = after_readings(1.0);
    let later = after_readings(total(&earlier, GpuCounter::NvlinkBytes, "GPU-1") / 10_240.0 + 6.0);

    let readings = total(&later, GpuCounter::NvlinkBytes, "GPU-1") / 10_240.0;
    assert_eq!(total(&later, GpuCounter::PcieBytes, "GPU-1"), readings * 3_000_000_500.0);
    assert_eq!(total(&later, GpuCounter::NvlinkBytes, "GPU-2") % 1400.0, 0.0);

    let [first, last] = [&earlier, &later].map(|totals| totals.of(GpuCounter::TensorActivity, &["GPU-1"]).unwrap());
    let hertz = (last.total - first.total) / (last.at - first.at).as_secs_f64();
    assert!((hertz / (0.4 * 1500e6) - 1.0).abs() < 0.1, "40% of 1500 MHz was read as {hertz} Hz");

    for counter in [GpuCounter::NvlinkBytes, GpuCounter::PcieBytes, GpuCounter::TensorActivity] {
        assert_eq!(later.of(counter, &["GPU-3"]), None, "{counter:?}");
    }
    assert!(hardware.gpus().unwrap().iter().all(|gpu| gpu.fault.is_none()));
    for question in ["field 3 138 4294967295", "field 3 197 0", "gpm-sample 3", "field 2 202 1"] {
        assert_eq!(calls.lock().unwrap().get(question), Some(&1), "{question}");
    }
    hardware.restore(Duration::from_secs(10));
}
