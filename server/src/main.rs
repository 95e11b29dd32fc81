//! `gleaner-server`: runs an ONNX model on a set of cores that may change at any moment.

mod batch;
mod engine;
mod export;
mod failure;
mod memory;
mod model;
mod resolve;
mod runtime;
mod serve;
mod serving;
mod storage;
mod tensor;

use std::process::ExitCode;

use clap::Parser;
use gleaner_telemetry::Component;

#[derive(Parser)]
#[command(name = "gleaner-server", version, about = "Runs an ONNX model on whatever cores it has")]
enum Command {
    /// Answer requests over HTTP and gRPC
    Serve(serve::Options),
    /// Run a model over files of rows or a folder of images
    Batch(Box<batch::Options>),
    /// Print the commit that a model on the hub is at
    Resolve(resolve::Options),
    /// Send a finished job's results to gleaner fetch
    #[command(hide = true)]
    Export(export::Options),
}

fn main() -> ExitCode {
    memory::return_large_blocks();
    let command = Command::parse();
    gleaner_telemetry::init_logging();
    gleaner_telemetry::exit_code(run(command))
}

fn run(command: Command) -> anyhow::Result<()> {
    #[allow(deprecated, reason = "kube uses ring, and one workspace should not build two providers")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // The cores are for the model. One thread in eight is plenty to parse and to answer.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(engine::cores().div_ceil(8)).enable_all().build()?;
    let outcome = runtime.block_on(async {
        let component = Component::start()?;
        match command {
            Command::Serve(options) => serve::run(options, component).await,
            Command::Batch(options) => batch::run(*options, component).await,
            Command::Resolve(options) => resolve::run(options, component).await,
            Command::Export(options) => export::run(options, component).await,
        }
    });
    // A download or a model's load may still be running, and must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
