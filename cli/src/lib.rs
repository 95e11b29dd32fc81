//! The commands of `gleaner`. The energy benchmark uses the simulator too.

mod completion;
mod connection;
mod doctor;
mod explain;
mod fetch;
mod logs;
mod objects;
mod output;
mod page;
mod profile;
mod report;
mod rollout;
pub mod simulate;
mod subject;
mod top;

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::connection::Connection;

#[derive(Parser)]
#[command(name = "gleaner", version, about = "Check, watch and explain Gleaner")]
struct Options {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Tell what will and will not work on this cluster, and how to fix it
    Doctor(doctor::Options),
    /// Watch each node's cores by zone, and each GPU's clock and watts
    Top(top::Options),
    /// Tell why an object has its cores, replicas and GPUs, or why it waits
    Explain(explain::Options),
    /// Print the logs of a service's, a batch job's or a training job's pods
    Logs(logs::Options),
    /// Copy a batch job's results from its claim or bucket into a folder
    Fetch(fetch::Options),
    /// Wait for, repeat or undo a service's rollout
    #[command(subcommand)]
    Rollout(rollout::Command),
    /// Sum up cores lent, slowdown and energy over a period, and what they were worth
    Report(report::Options),
    /// Measure a GPU service's speed and power at each clock, and leave a ModelProfile
    Profile(profile::Options),
    /// Compare the energy planner with simpler rules on a scenario, with no cluster
    Simulate(simulate::Options),
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
    #[command(hide = true)]
    Candidates { words: Vec<String> },
}

/// Runs the command line. `program` is the name that the user typed, which the help shows.
pub fn run(program: &'static str) -> ExitCode {
    let matches = Options::command().bin_name(program).get_matches();
    let options = Options::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let outcome = dispatch(&options).map_err(|error| anyhow!(output::printable(&format!("{error:#}"))));
    gleaner_telemetry::exit_code(outcome)
}

#[tokio::main(flavor = "current_thread")]
async fn dispatch(Options { command, connection }: &Options) -> Result<()> {
    #[allow(deprecated, reason = "kube uses ring, and one workspace should not build two providers")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    match command {
        Command::Doctor(options) => doctor::run(options, connection).await,
        Command::Top(options) => top::run(options, connection).await,
        Command::Explain(options) => explain::run(options, connection).await,
        Command::Logs(options) => logs::run(options, connection).await,
        Command::Fetch(options) => fetch::run(options, connection).await,
        Command::Rollout(command) => rollout::run(command, connection).await,
        Command::Report(options) => report::run(options, connection).await,
        Command::Profile(options) => profile::run(options, connection).await,
        Command::Simulate(options) => simulate::run(options),
        Command::Completion { shell } => completion::script(*shell, Options::command()),
        Command::Candidates { words } => completion::candidates(words, Options::command()),
    }
}
