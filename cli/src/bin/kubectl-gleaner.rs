//! The `gleaner` command, under the name by which kubectl finds a plugin.

fn main() -> std::process::ExitCode {
    gleaner::run("kubectl gleaner")
}
