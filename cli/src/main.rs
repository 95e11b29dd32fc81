//! `gleaner`: the command line.

fn main() -> std::process::ExitCode {
    gleaner::run("gleaner")
}
