//! The line that each fault gets in the output of `make chaos`.

use std::{io::Write, time::Duration};

/// Prints a fault's recovery time, and adds the line to the file that `GLEANER_CHAOS_REPORT` names.
pub fn report(fault: &str, recovery: Duration) {
    let line = format!("{:>7.1} s  {fault}\n", recovery.as_secs_f64());
    eprint!("recovered in {line}");
    if let Some(path) = std::env::var_os("GLEANER_CHAOS_REPORT") {
        let file = std::fs::File::options().append(true).create(true).open(path);
        file.and_then(|mut file| file.write_all(line.as_bytes())).expect("the report can be written");
    }
}
