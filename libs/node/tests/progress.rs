//! Follows a pod's logs as containerd and CRI-O write them.

use std::{fs, io::Write, path::PathBuf, time::Duration};

use gleaner_node::progress::LogFollower;
use regex::Regex;
use tempfile::TempDir;

const LOG: &str = "trainer/0.log";
const START: u64 = 1_800_000_000;

struct Pod {
    folder: TempDir,
    follower: LogFollower,
}

#[derive(Debug, PartialEq)]
struct Progress {
    second: u64,
    steps: f64,
}

fn progress(second: u64, steps: u32) -> Option<Progress> {
    Some(Progress { second, steps: steps.into() })
}

impl Pod {
    fn new(pattern: Option<&str>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let follower = LogFollower::new(folder.path().into(), pattern.map(|pattern| Regex::new(pattern).unwrap()));
        Self { folder, follower }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn append(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::File::options().create(true).append(true).open(path).unwrap().write_all(bytes.as_ref()).unwrap();
    }

    /// Logs one Megatron-LM line for each step, a second apart.
    fn train(&self, name: &str, first_second: u64, steps: impl IntoIterator<Item = u64>) {
        let line = |(step, second)| record(second, "stdout F", format!(" iteration {step:8}/  900000 | lm loss: 7 |"));
        self.append(name, steps.into_iter().zip(first_second..).flat_map(line).collect::<Vec<_>>());
    }

    /// Draws a bar as CRI-O logs it, with a step each second.
    fn draw(&self, first_second: u64, label: &str, steps: impl IntoIterator<Item = u64>, length: u64) {
        for (step, second) in steps.into_iter().zip(first_second..) {
            self.append(LOG, record(second, "stderr P", redraw(label, step, length)));
        }
    }

    fn read(&mut self) -> Option<Progress> {
        self.follower.read().map(|reading| Progress { second: reading.at.as_secs() - START, steps: reading.total })
    }
}

fn record(second: u64, stream_and_tag: &str, text: impl AsRef<[u8]>) -> Vec<u8> {
    let timestamp = jiff::Timestamp::from_second((START + second) as i64).unwrap();
    [format!("{timestamp} {stream_and_tag} ").as_bytes(), text.as_ref(), b"\n"].concat()
}

fn redraw(label: &str, step: u64, length: u64) -> String {
    let percent = 100 * step / length;
    let minutes = step / 60;
    let seconds = step % 60;
    format!("\r{label}{percent:3}%|███▏      | {step}/{length} [{minutes:02}:{seconds:02}<01:00,  1.00it/s]")
}

#[test]
fn gives_the_same_reading_until_a_step_is_logged() {
    let mut pod = Pod::new(None);
    assert_eq!(pod.read(), None);
    pod.draw(0, "", 0..=5, 100);
    assert_eq!(pod.read(), progress(5, 5));
    pod.draw(9, "", [5], 100);
    pod.append(LOG, record(10, "stdout F", b"caf\xe9 \xff"));
    assert_eq!([pod.read(), pod.read()], [progress(5, 5), progress(5, 5)]);
}

#[test]
fn reads_a_timestamp_with_an_offset_to_the_nanosecond() {
    let mut pod = Pod::new(Some(r"step (\d+)"));
    pod.append(
        LOG,
        b"1970-01-01T01:00:01.5+01:00 stdout F step 1\n1970-01-01T01:00:02.123456789+01:00 stdout F \xff st",
    );
    assert_eq!(pod.follower.read(), None);
    pod.append(LOG, "ep 2\n");
    assert_eq!(pod.follower.read().unwrap().at, Duration::new(2, 123_456_789));
}

#[test]
fn joins_a_number_that_the_runtime_cut_in_two() {
    let mut pod = Pod::new(Some(r"step (\d+)"));
    pod.append(LOG, record(1, "stderr P", format!("\rstep 120\rstep 121{:16356}\rstep 12", "")));
    pod.append(LOG, record(2, "stdout F", "7 warnings"));
    assert_eq!(pod.read(), progress(1, 1));
    pod.append(LOG, record(3, "stderr F", "2"));
    assert_eq!(pod.read(), progress(3, 2));
}

#[test]
fn counts_every_redraw_that_containerd_held_back() {
    let mut pod = Pod::new(None);
    let output: String = (0..=400).map(|step| redraw("Epoch 0: ", step, 400)).collect();
    let (cut, rest) = output.as_bytes().split_at(16 << 10);
    pod.append(LOG, record(290, "stdout P", cut));
    let whole_redraws = cut.iter().filter(|byte| **byte == b'\r').count() as u32 - 1;
    assert_eq!(pod.read(), progress(290, whole_redraws - 1));
    pod.append(LOG, record(400, "stdout F", rest));
    assert_eq!(pod.read(), progress(400, 400));
}

#[test]
fn leaves_out_an_evaluation_bar_that_looks_like_trainings() {
    let mut pod = Pod::new(None);
    pod.draw(0, "", 0..=50, 100);
    pod.draw(50, "", 0..=60, 60);
    assert_eq!(pod.read(), progress(50, 50));
    pod.draw(110, "", 50..=100, 100);
    pod.draw(160, "", 0..=60, 60);
    assert_eq!(pod.read(), progress(160, 100));
}

#[test]
fn leaves_out_a_bar_of_epochs() {
    let mut pod = Pod::new(None);
    for epoch in 0..3 {
        pod.draw(epoch * 21, "", [epoch], 3);
        pod.draw(epoch * 21, "", 0..=20, 20);
    }
    pod.draw(63, "", [3], 3);
    assert_eq!(pod.read(), progress(62, 60));
}

#[test]
fn moves_on_from_a_bar_that_came_before_training() {
    let mut pod = Pod::new(None);
    pod.draw(0, "", 0..=10, 10);
    pod.draw(10, "Epoch 0: ", 0..=20, 50);
    let before = pod.read().unwrap().steps as u32;
    pod.draw(31, "Epoch 0: ", 21..=50, 50);
    pod.draw(60, "Epoch 1: ", 0..=5, 52);
    assert_eq!(pod.read(), progress(65, before + 35));
}

#[test]
fn counts_the_trainers_metrics_while_containerd_holds_its_bar_back() {
    let mut pod = Pod::new(None);
    let metrics = "{'loss': '0.69', 'grad_norm': '1.2', 'learning_rate': '5e-05', 'epoch': '0.1'}";
    for second in (10..=400).step_by(10) {
        pod.append(LOG, record(second, "stdout F", metrics));
        if second == 300 {
            pod.append(LOG, record(305, "stderr P", (0..=250).map(|step| redraw("", step, 900)).collect::<String>()));
        }
    }
    assert_eq!(pod.read(), progress(400, 40));
}

#[test]
fn loses_no_step_to_rotation_or_truncation() {
    let mut pod = Pod::new(None);
    pod.train("trainer/0.log", 0, 700..=705);
    let log = "trainer/1.log";
    pod.train(log, 10, 0..=10);
    assert_eq!(pod.read(), progress(20, 10));
    pod.train(log, 21, 11..=40);
    fs::rename(pod.path(log), pod.path("trainer/1.log.20270115-080050")).unwrap();
    assert_eq!(pod.read(), progress(50, 40));
    pod.train("trainer/1.log.20270115-080050", 51, 41..=70);
    pod.train(log, 81, 71..=80);
    assert_eq!(pod.read(), progress(90, 80));
    fs::write(pod.path(log), "").unwrap();
    pod.train(log, 110, 100..=101);
    assert_eq!(pod.read(), progress(111, 101));
}

#[test]
fn carries_the_total_across_a_restart() {
    let mut pod = Pod::new(None);
    pod.train("trainer/9.log", 0, 0..=10);
    assert_eq!(pod.read(), progress(10, 10));
    pod.train("trainer/10.log", 60, 15..=18);
    assert_eq!(pod.read(), progress(63, 13));
}

#[test]
fn counts_once_what_two_containers_print() {
    let mut pod = Pod::new(None);
    for step in 0..=10 {
        pod.train(LOG, step, [step]);
        pod.train("second/0.log", step, [step]);
        pod.append("proxy/0.log", record(step, "stdout F", "GET /healthz"));
        pod.read();
    }
    assert_eq!(pod.read(), progress(10, 10));
}

#[test]
fn starts_near_the_end_and_keeps_count_through_a_flood() {
    let mut pod = Pod::new(None);
    pod.train(LOG, 0, 0..=20_000);
    let before = pod.read().unwrap();
    assert!(before.second == 20_000 && (1000.0..2000.0).contains(&before.steps), "{before:?}");
    pod.train(LOG, 20_001, 20_001..=40_000);
    assert_eq!(pod.read(), progress(40_000, before.steps as u32 + 20_000));
}
