//! `make soak`. docs/benchmarks.md gives the method.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::Parser;
use gleaner_bench::{Bound::*, Figures, Target, mean};
use gleaner_e2e::{
    client::{self, Load},
    cluster::text,
    eventually,
    lending::Lending,
    node::Container,
    repository,
    stage::{self, NAMESPACE},
};

const TARGETS: [Target; 2] = [("memory_growth", AtMost(1.1)), ("files_growth", AtMost(2.0))];

/// Watches every component's memory and open files while pods and objects come and go.
#[derive(Parser)]
struct Options {
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    length: Duration,
    #[arg(long, default_value = "target/bench/soak.json")]
    output: PathBuf,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let mut lending = stage::set_up(&std::fs::read_to_string(repository().join("examples/online-service.yaml"))?)?;
    let name =
        |pod: &serde_json::Value, container: &str| match text(pod, "/metadata/labels/app.kubernetes.io~1component") {
            "agent-cores" => format!("cores_{}", container.replace('-', "_")),
            "agent-gpus" => format!("gpus_{container}"),
            _ => container.to_owned(),
        };
    // A component that restarts leaves this container, and so fails the run.
    let watched = eventually("every component is ready", || stage::components(NAMESPACE))?;
    let watched = watched.iter().map(|(pod, it, _)| Ok((name(pod, it), Container::named(pod, it)?)));
    let watched = watched.collect::<Result<Vec<_>>>()?;

    let start = Instant::now();
    let mut samples = Vec::new();
    while start.elapsed() < options.length {
        lending = churn(&lending, samples.len())?;
        samples.push(watched.iter().map(|(_, container)| container.footprint()).collect::<Result<Vec<_>>>()?);
    }
    let third = samples.len() / 3;
    ensure!(third >= 1, "only {} rounds were done", samples.len());

    let mut figures = Figures::default();
    figures.set("rounds", samples.len() as f64);
    println!(
        "\nMeans of the middle third of {} rounds, and of the last.\n{:<24} {:>15} {:>15}",
        samples.len(),
        "",
        "MiB",
        "files"
    );
    for (index, (name, _)) in watched.iter().enumerate() {
        let [memory, files] = [0, 1].map(|figure| {
            [2, 1].map(|back| mean(samples[samples.len() - back * third..][..third].iter().map(|it| it[index][figure])))
        });
        println!("{name:<24} {:>7.1} {:>7.1} {:>7.1} {:>7.1}", memory[0], memory[1], files[0], files[1]);
        figures.set(format!("{name}_mib"), memory[1]);
        figures.set(format!("{name}_files"), files[1]);
        figures.keep(f64::max, "memory_growth", memory[1] / memory[0]);
        figures.keep(f64::max, "files_growth", files[1] - files[0]);
    }
    figures.finish(&TARGETS, &options.output)
}

/// Runs one round of churn: the GPU replica rolls, the worker is replaced, a second job comes and goes, and training
/// takes everything back.
fn churn(lending: &Lending, round: usize) -> Result<Lending> {
    let on_cores = NAMESPACE.service_url("minilm")?;
    let on_gpus = NAMESPACE.service_url("ranker")?;
    client::under_load(&on_gpus, Load::Low, || {
        let label = format!("{{metadata: {{labels: {{round: '{round}'}}}}}}");
        NAMESPACE.patch("onlineinference ranker", &format!("{{gpu: {{template: {label}}}}}"))?;
        NAMESPACE.apply(&format!(
            "{{apiVersion: gleaner.dev/v1alpha1, kind: TrainingJob, metadata: {{name: round-{round}}},
              spec: {{selector: {{matchLabels: {{job: llama}}}}, warmup: 1s, progress: {{prometheus: {{port: 9400, metric: none}}}}}}}}"
        ))?;
        stage::make_training_busy(lending)?;
        lending.trainer.container.set_busy(false)?;
        NAMESPACE.kubectl(&format!("delete pod --selector {}", stage::WORKER))?;
        eventually("the new GPU replica is ready", || NAMESPACE.ready_pod(&format!("round={round}")))?;
        NAMESPACE.kubectl(&format!("delete trainingjob round-{round}"))?;
        let lending = stage::in_force()?;
        for words in 1..=8 {
            eventually("a text is embedded", || client::embed(&on_cores, &"again ".repeat(words)))?;
        }
        Ok(lending)
    })
}
