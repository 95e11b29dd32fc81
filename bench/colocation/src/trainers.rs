//! The host's side of training. Steps last about 10 ms, and a timed wait stands for the GPU.

use std::{
    fs::File,
    hint::black_box,
    io::{Read, Write},
    path::Path,
    sync::{Arc, Barrier},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use clap::ValueEnum;

use crate::unix_time;

/// The phased trainer is heavy at the start of each cycle.
pub const CYCLE: Duration = Duration::from_millis(1024);
const HEAVY_SECONDS: f64 = 0.3;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Trainer {
    Loader,
    LaunchBound,
    CacheBound,
    Phased,
    Ddp,
    ForkJoin,
}

#[derive(Clone, Copy)]
pub struct Step {
    pub end: f64,
    pub is_next_heavy: bool,
}

/// Steps are logged to a file, so that a step wakes no other process.
pub struct StepLog {
    file: File,
    unread: Vec<u8>,
    pub steps: Vec<Step>,
    told: usize,
}

impl StepLog {
    pub fn create(path: &Path) -> Result<Self> {
        File::create(path)?;
        Ok(Self { file: File::open(path)?, unread: Vec::new(), steps: Vec::new(), told: 0 })
    }

    /// Returns the steps since the last call.
    pub fn catch_up(&mut self) -> Result<&[Step]> {
        self.read()?;
        Ok(&self.steps[std::mem::replace(&mut self.told, self.steps.len())..])
    }

    fn read(&mut self) -> Result<()> {
        self.file.read_to_end(&mut self.unread)?;
        let known = self.steps.len();
        for pair in self.unread.as_chunks::<8>().0.chunks_exact(2) {
            self.steps
                .push(Step { end: f64::from_le_bytes(pair[0]), is_next_heavy: f64::from_le_bytes(pair[1]) > 0.0 });
        }
        self.unread.drain(..(self.steps.len() - known) * 16);
        Ok(())
    }

    /// Returns how many steps had been done at `moment`, the one under way counting in part. Returns `None` unless a
    /// logged step ends on each side of that moment.
    pub fn done_at(&self, moment: f64) -> Option<f64> {
        let next = self.steps.partition_point(|step| step.end <= moment);
        let last = self.steps.get(next.checked_sub(1)?)?.end;
        let next_end = self.steps.get(next)?.end;
        Some(next as f64 + (moment - last) / (next_end - last))
    }

    pub fn ends_since(&mut self, start: f64) -> Result<Vec<f64>> {
        self.read()?;
        Ok(self.steps[self.steps.partition_point(|step| step.end < start)..].iter().map(|step| step.end).collect())
    }
}

impl Trainer {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().replace('-', "_")).unwrap_or_default()
    }

    /// Returns the cores that the trainer would request, for threads that work at the same time.
    pub fn cores(self) -> usize {
        if matches!(self, Self::LaunchBound | Self::CacheBound) { 1 } else { 2 }
    }

    pub fn run(self, step_log: &Path) -> Result<()> {
        let mut step: Box<dyn FnMut(bool)> = match self {
            Self::Loader | Self::Ddp => bail!("that one is written in Python"),
            Self::ForkJoin => Box::new(fork_join()),
            Self::LaunchBound => Box::new(launch_bound()),
            Self::CacheBound => Box::new(cache_bound()),
            Self::Phased => Box::new(phased()),
        };
        let mut log = File::options().append(true).open(step_log)?;
        loop {
            let now = unix_time();
            let is_heavy = self == Self::Phased && now % CYCLE.as_secs_f64() < HEAVY_SECONDS;
            log.write_all([now, is_heavy.into()].map(f64::to_le_bytes).as_flattened())?;
            step(is_heavy);
        }
    }
}

/// Returns a step in which nothing overlaps, so every late wake-up and every cache miss lengthens it.
fn launch_bound() -> impl FnMut(bool) {
    let mut launch = Work::new(64 << 10, scatter);
    move |_| {
        for _ in 0..5 {
            launch.run(0.6);
            thread::sleep(Duration::from_micros(1400));
        }
    }
}

/// Returns a step of short parallel sections on two threads, as an OpenMP loop has. With a borrower on each core,
/// neither looks idle to the scheduler, so it often wakes both threads on one core and they take turns.
fn fork_join() -> impl FnMut(bool) {
    let mut pair = Pair::new(0.3);
    move |_| {
        for _ in 0..8 {
            pair.run_both();
            thread::sleep(Duration::from_micros(700));
        }
    }
}

fn cache_bound() -> impl FnMut(bool) {
    let mut in_cache = Work::new(8 << 20, scatter);
    let mut in_memory = Work::new(256 << 20, stream);
    move |_| {
        in_cache.run(3.0);
        in_memory.run(3.0);
        thread::sleep(Duration::from_millis(3));
    }
}

/// Returns a step with a launch, and then host work beside the GPU's: a little on one thread, or much on each of two.
fn phased() -> impl FnMut(bool) {
    let mut pair = Pair::new(6.0);
    move |is_heavy| {
        pair.work.run(1.0);
        let gpu_done = Instant::now() + Duration::from_millis(9);
        match is_heavy {
            true => pair.run_both(),
            false => pair.work.run(2.0),
        }
        thread::sleep(gpu_done.saturating_duration_since(Instant::now()));
    }
}

/// A pair holds this thread's work, and has a helper thread that does the same on request.
struct Pair {
    work: Work,
    milliseconds: f64,
    barrier: Arc<Barrier>,
}

impl Pair {
    fn new(milliseconds: f64) -> Self {
        let new = |work, barrier| Self { work, milliseconds, barrier };
        let pair = new(Work::new(64 << 10, scatter), Arc::new(Barrier::new(2)));
        let mut helper = new(pair.work.clone(), pair.barrier.clone());
        thread::spawn(move || {
            loop {
                helper.run_both();
            }
        });
        pair
    }

    fn run_both(&mut self) {
        self.barrier.wait();
        self.work.run(self.milliseconds);
        self.barrier.wait();
    }
}

type Kernel = fn(&mut [u64], &mut usize);

/// The amount of work is fixed, and is sized once by how long it takes undisturbed.
#[derive(Clone)]
struct Work {
    table: Vec<u64>,
    cursor: usize,
    kernel: Kernel,
    rounds_per_millisecond: f64,
}

impl Work {
    fn new(bytes: usize, kernel: Kernel) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let table = (0..bytes / 8).map(|_| random.u64(..)).collect();
        let mut work = Self { table, cursor: 0, kernel, rounds_per_millisecond: 100.0 };
        let mut time = || {
            let start = Instant::now();
            work.run(10.0);
            start.elapsed().as_secs_f64() * 1e3
        };
        let median = gleaner_bench::percentile((0..31).map(|_| time()).collect(), 0.5);
        Self { rounds_per_millisecond: 1000.0 / median, ..work }
    }

    fn run(&mut self, milliseconds: f64) {
        for _ in 0..(milliseconds * self.rounds_per_millisecond) as usize {
            (self.kernel)(black_box(&mut self.table), &mut self.cursor);
        }
    }
}

/// Walks the table so that each address depends on the last read.
fn scatter(table: &mut [u64], cursor: &mut usize) {
    for _ in 0..256 {
        let value = table[*cursor].wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
        table[*cursor] = value;
        *cursor = (value >> 32) as usize & (table.len() - 1);
    }
}

fn stream(table: &mut [u64], cursor: &mut usize) {
    const WORDS: usize = 4096;
    table[*cursor..][..WORDS].iter_mut().for_each(|word| *word = word.wrapping_add(1));
    *cursor = (*cursor + WORDS) % table.len();
}
