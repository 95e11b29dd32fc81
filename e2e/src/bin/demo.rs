//! Installs Gleaner in the lab, lends from a double of a multi-rank job, applies `examples/`, and prints what happened.
//! `make demo` runs it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gleaner_e2e::{
    client::{self, Load},
    cluster::{self, Namespace, text},
    eventually,
    node::{self, Container, Pace},
    ranks::{self, Ranks},
};

const DEMO: Namespace = Namespace("default");
const EXAMPLE_TRAINER: &str = "gleaner.dev/training-job=trainer";
const REPLICA: &str = "gleaner.dev/role=surplus";

fn main() -> Result<()> {
    println!("\nKubernetes, the kernel's cgroups and the MiniLM model are real here. The node is a virtual machine,");
    println!("whose CPUs are emulated where there is no KVM, so latencies say nothing about real hardware.");
    println!("The trainers are doubles. The GPUs and Triton are simulated, and so is every watt and joule.");
    heading("helm install");
    cluster::install()?;

    heading("A double of a two-GPU job: each rank binds itself to a NUMA node as NCCL does, and there is no counter");
    let job = Ranks::start(DEMO)?;
    print_affinities(&job, "before lending")?;
    slowdown(&job)?;
    online_inference(&job)?;

    heading("kubectl apply -f examples/, in the double's place");
    // The two trainers overlap, so that the node never stops lending and MiniLM is not evicted.
    DEMO.apply_example("training-job")?;
    eventually("the example's trainer runs", || DEMO.ready_pod(EXAMPLE_TRAINER))?;
    job.end()?;
    DEMO.kubectl("apply --filename examples")?;
    cores()?;
    gpus()?;
    heading("kubectl get gleaner");
    println!("{}", DEMO.kubectl("get gleaner")?);
    Ok(())
}

fn heading(title: &str) {
    println!("\n== {title}");
}

/// Prints the affinity masks of the job's threads. Fails if any has changed.
fn print_affinities(job: &Ranks, when: &str) -> Result<()> {
    job.have_their_affinities()?;
    let masks: Vec<_> = job.affinities.values().map(|cpus| format!("[{cpus}]")).collect();
    println!("  Cpus_allowed of its {} threads, {when}: {}", masks.len(), masks.join(" "));
    Ok(())
}

fn print_zones() -> Result<()> {
    let plan = cluster::get(&format!("nodeplan {}", cluster::NODE))?;
    let zone = |name: &str| format!("{name} [{}]", text(&plan["status"]["cores"]["zones"], &format!("/{name}")));
    println!("  zones: {}", ["training", "online", "offline"].map(zone).join(", "));
    Ok(())
}

fn slowdown(job: &Ranks) -> Result<()> {
    heading("The guard pauses an offline worker (a double), and measures its cost by the steps in the job's log");
    job.start_worker()?;
    println!("  the job logs: {}", DEMO.kubectl("logs job/ranks-train --tail 1")?);
    let guard = ranks::measured_slowdown(DEMO, ranks::JOB, "Log")?;
    let percent = |name: &str| guard[name].as_f64().unwrap_or(f64::NAN);
    println!(
        "  the double's slowdown: {:.1}% ± {:.1}, over {} trials. It says nothing about a real job",
        percent("slowdownPercent"),
        percent("marginPercent"),
        guard["trials"]
    );
    print_affinities(job, "beside the worker")?;
    // A slow node's own daemons can use one of the two cores that the ranks leave, and MiniLM needs the other.
    DEMO.kubectl("delete pod worker").map(drop)
}

fn online_inference(job: &Ranks) -> Result<()> {
    heading("Online inference with the real MiniLM, on a core that the double lends");
    DEMO.apply_example("online-service")?;
    DEMO.wait_for("onlineinference minilm", "Ready=True")?;
    let url = DEMO.service_url("minilm")?;
    let question = "Where does the cat sleep?";
    let asked = eventually("the Service answers", || client::embed(&url, question))?;
    println!("  {:<36} {:>10} {:>9}   embedding", format!("compared with {question:?}"), "similarity", "latency");
    for sentence in ["The kitten naps on a couch.", "Dogs bark at night.", "Interest rates rose in March."] {
        let start = Instant::now();
        let vector = client::embed(&url, sentence)?;
        let similarity = client::similarity(&asked, &vector);
        let millis = start.elapsed().as_millis();
        println!(
            "  {sentence:<41} {similarity:>10.2} {millis:>6} ms   [{:.3}, {:.3}, ...] ({})",
            vector[0],
            vector[1],
            vector.len()
        );
    }
    print_zones()?;
    print_affinities(job, "beside MiniLM")
}

fn cores() -> Result<()> {
    heading("The example's trainer reserves 6 of the node's 8 CPUs and leaves them idle. Offline inference uses them");
    DEMO.wait_for("trainingjob trainer", "Lending=True")?;
    DEMO.wait_for("offlineinference corpus", "Complete=True")?;
    println!("  {} rows were embedded into the claim `results`", node::batch_output(DEMO)?.len());

    heading("The trainer gets busy, and then idle again");
    let trainer = Container::of(&DEMO.ready_pod(EXAMPLE_TRAINER)?)?;
    for (busy, what, reason) in
        [(true, "training has every core back", "NoSurplus"), (false, "cores are lent again", "Surplus")]
    {
        trainer.set_busy(busy)?;
        let replica = eventually(what, || {
            let plan = cluster::get(&format!("nodeplan {}", cluster::NODE))?;
            ensure!(text(&plan, "/status/cores/conditions/0/reason") == reason);
            // A replica with no cores may no longer be ready.
            let replica = Container::of(DEMO.pods(REPLICA)?.first().context("there is no replica")?)?.state()?;
            ensure!((replica.pace == Pace::Running) != busy, "the replica is {replica}");
            Ok(replica)
        })?;
        print_zones()?;
        println!("  cgroups: the trainer is {}, and the online replica is {replica}", trainer.state()?);
    }
    Ok(())
}

fn gpus() -> Result<()> {
    heading("A GPU service, with a choice of a V100 and an A100 (simulated)");
    let service = DEMO.wait_for("onlineinference ranker", "Ready=True")?;
    println!(
        "  its profile shows {} to be the more efficient, and it runs there",
        text(&service, "/status/gpuProduct")
    );
    let url = DEMO.service_url("ranker")?;
    let agent = cluster::component("agent-gpus")?;
    let uuid = eventually("the agent governs its GPU", || node::clock_locks()?.into_keys().next().context("no lock"))?;
    let metric = |name: &str| client::metric(&agent, &format!("{name}{{gpu=\"{uuid}\""));

    for (load, name, wants_default) in [(Load::Low, "low", false), (Load::High, "high", true)] {
        client::under_load(&url, load, || {
            let mhz = eventually(&format!("the clock has followed the {name} load"), || {
                let mhz = (metric("gleaner_gpu_clock_hertz")? / 1e6) as u32;
                ensure!((mhz == node::DEFAULT_MHZ) == wants_default);
                Ok(mhz)
            })?;
            let start = Instant::now();
            let before = metric("gleaner_gpu_energy_joules_total")?;
            std::thread::sleep(Duration::from_secs(10));
            let joules = metric("gleaner_gpu_energy_joules_total")? - before;
            let seconds = start.elapsed().as_secs_f64();
            println!(
                "  {name} load: {mhz} MHz (the default is {}), {joules:.0} J in {seconds:.0} s (simulated)",
                node::DEFAULT_MHZ
            );
            Ok(())
        })?;
    }
    Ok(())
}
