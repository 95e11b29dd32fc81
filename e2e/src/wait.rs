use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

/// The node's CPUs are emulated, so this tells a hang from slowness. It is no speed target.
const TIMEOUT: Duration = Duration::from_secs(300);

/// Tries until `attempt` succeeds, with a spinner on a terminal. On giving up it tells the last failure.
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let spinner = ProgressBar::new_spinner().with_style(ProgressStyle::with_template("  {spinner} {msg} ({elapsed})")?);
    spinner.set_message(format!("waiting until {what}"));
    spinner.enable_steady_tick(Duration::from_millis(200));
    let start = Instant::now();
    let outcome = loop {
        match attempt() {
            Err(_) if start.elapsed() < TIMEOUT => std::thread::sleep(Duration::from_secs(1)),
            outcome => break outcome,
        }
    };
    spinner.finish_and_clear();
    let value = outcome.with_context(|| format!("gave up waiting until {what}"))?;
    eprintln!("  {what} ({} s)", start.elapsed().as_secs());
    Ok(value)
}
