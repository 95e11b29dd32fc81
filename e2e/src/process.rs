use std::{
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// Runs a program in the repository's root. A failure carries what it printed.
pub fn run(program: impl AsRef<Path>, arguments: &[&str], input: &str) -> Result<String> {
    let program = program.as_ref();
    let mut command = Command::new(program);
    command
        .args(arguments)
        .current_dir(repository())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child =
        command.spawn().with_context(|| format!("cannot run {}; is this inside `lab exec`?", program.display()))?;
    child.stdin.take().context("no stdin")?.write_all(input.as_bytes())?;
    let output = child.wait_with_output()?;
    ensure!(
        output.status.success(),
        "{} {}: {}",
        program.display(),
        arguments.join(" "),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

pub fn lab(arguments: &[&str]) -> Result<String> {
    run(repository().join("e2e/lab/lab"), arguments, "")
}

/// Returns the folder of the built programs: this one's folder, or for a test, the one above.
pub fn programs() -> Result<PathBuf> {
    let folder = std::env::current_exe()?.with_file_name("");
    Ok(if folder.ends_with("deps") { folder.join("..") } else { folder })
}

pub fn gleaner(arguments: &[&str], input: &str) -> Result<String> {
    run(programs()?.join("gleaner"), arguments, input)
}
