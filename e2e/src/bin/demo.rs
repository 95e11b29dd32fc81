//! Installs Gleaner in the lab, applies `examples/`, and prints what happened. `make demo` runs it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gleaner_e2e::{
    client::{self, Load},
    cluster::{self, Namespace, text},
    eventually,
    node::{self, Container},
};

const DEMO: Namespace = Namespace("default");

fn main() -> Result<()> {
    println!("\nKubernetes, the kernel's cgroups and the MiniLM model are real here. The node is a virtual machine,");
    println!("whose CPUs are emulated where there is no KVM, so latencies say nothing about real hardware.");
    println!("The GPUs and Triton are simulated, and so is every watt and joule.");
    heading("helm install, and kubectl apply -f examples/");
    cluster::install()?;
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

fn cores() -> Result<()> {
    heading("A trainer reserves 6 of the node's 8 CPUs, and leaves them idle");
    DEMO.wait_for("trainingjob trainer", "Lending=True")?;
    DEMO.wait_for("onlineinference minilm", "Ready=True")?;
    let trainer = Container::of(&DEMO.ready_pod("gleaner.dev/training-job=trainer")?)?;
    let replica = Container::of(&DEMO.ready_pod("gleaner.dev/role=surplus")?)?;
    let print_cpus = || -> Result<()> {
        let plan = cluster::get(&format!("nodeplan {}", cluster::NODE))?;
        let zone = |name: &str| format!("{name} [{}]", text(&plan["status"]["cores"]["zones"], &format!("/{name}")));
        println!("  zones:   {}", ["training", "online", "offline"].map(zone).join(", "));
        println!(
            "  cgroups: the trainer may run on CPUs {}, and the online replica on {}",
            trainer.cpus()?,
            replica.cpus()?
        );
        Ok(())
    };
    print_cpus()?;

    heading("Online inference on a lent core");
    let url = DEMO.service_url("minilm")?;
    let question = "Where does the cat sleep?";
    let asked = eventually("the Service answers", || client::embed(&url, question))?;
    println!("  {:<36} {:>10} {:>9}   embedding", format!("compared with {question:?}"), "similarity", "latency");
    for sentence in ["The kitten naps on a couch.", "Dogs bark at night.", "Interest rates rose in March."] {
        let start = Instant::now();
        let vector = client::embed(&url, sentence)?;
        let (similarity, millis) = (client::similarity(&asked, &vector), start.elapsed().as_millis());
        println!(
            "  {sentence:<41} {similarity:>10.2} {millis:>6} ms   [{:.3}, {:.3}, ...] ({})",
            vector[0],
            vector[1],
            vector.len()
        );
    }

    heading("Offline inference on the rest");
    DEMO.wait_for("offlineinference corpus", "Complete=True")?;
    println!("  {} rows were embedded into the claim `results`", node::batch_output(DEMO)?.len());

    heading("The trainer gets busy, and then idle again");
    for (busy, what, reason) in
        [(true, "training has every core back", "NoSurplus"), (false, "cores are lent again", "Surplus")]
    {
        trainer.set_busy(busy)?;
        eventually(what, || {
            let plan = cluster::get(&format!("nodeplan {}", cluster::NODE))?;
            ensure!(text(&plan, "/status/cores/conditions/0/reason") == reason);
            Ok(())
        })?;
        print_cpus()?;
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
    let (url, agent) = (DEMO.service_url("ranker")?, cluster::component("agent-gpus")?);
    let uuid = eventually("the agent governs its GPU", || node::clock_locks()?.into_keys().next().context("no lock"))?;
    let metric = |name: &str| client::metric(&agent, &format!("{name}{{gpu=\"{uuid}\""));

    for (load, name, wants_default) in [(Load::Low, "low", false), (Load::High, "high", true)] {
        client::under_load(&url, load, || {
            let mhz = eventually(&format!("the clock has followed the {name} load"), || {
                let mhz = (metric("gleaner_gpu_clock_hertz")? / 1e6) as u32;
                ensure!((mhz == node::DEFAULT_MHZ) == wants_default);
                Ok(mhz)
            })?;
            let (start, before) = (Instant::now(), metric("gleaner_gpu_energy_joules_total")?);
            std::thread::sleep(Duration::from_secs(10));
            let (joules, seconds) =
                (metric("gleaner_gpu_energy_joules_total")? - before, start.elapsed().as_secs_f64());
            println!(
                "  {name} load: {mhz} MHz (the default is {}), {joules:.0} J in {seconds:.0} s (simulated)",
                node::DEFAULT_MHZ
            );
            Ok(())
        })?;
    }
    Ok(())
}
