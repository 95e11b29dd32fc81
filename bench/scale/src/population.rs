//! Two training jobs for each node, and a service for every two. One service in five is on GPUs.

use std::{ops::Range, time::Duration};

use anyhow::{Result, ensure};
use gleaner_e2e::cluster::kubectl;
use gleaner_fleet::{Fleet, manifests, until};
use serde_json::Value;

const NODES_PER_TEAM: usize = 50;

#[derive(Default)]
pub struct Population {
    nodes: usize,
}

impl Population {
    pub fn jobs(&self) -> Range<usize> {
        0..self.nodes * 2
    }

    pub fn cpu_services(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (0..self.nodes / 2).filter(|number| !number.is_multiple_of(5))
    }

    pub fn grow(&mut self, fleet: &Fleet, nodes: usize) -> Result<()> {
        eprintln!("==> {nodes} nodes, {} training jobs and {} services", nodes * 2, nodes / 2);
        let before = std::mem::replace(&mut self.nodes, nodes);
        let teams = || (0..nodes).step_by(NODES_PER_TEAM).map(team);
        (0..2).try_for_each(|part| fleet.apply(teams().map(|team| manifests::namespace(&team)[part].clone())))?;
        fleet.apply(teams().map(|team| manifests::profile(&team)))?;
        fleet.apply((before..nodes).map(manifests::node))?;
        fleet.apply((before * 2..nodes * 2).flat_map(|number| {
            let name = format!("job-{number}");
            [manifests::trainer(&team(number / 2), &name, &name, number / 2), job(number)]
        }))?;
        fleet.apply((before / 2..nodes / 2).map(service))?;
        until("every job lends and every service answers", Duration::from_secs(5), || self.has_converged())
    }

    /// Succeeds if each object's status describes its present spec, and is good.
    pub fn has_converged(&self) -> Result<()> {
        let columns =
            "custom-columns=a:.metadata.generation,b:.status.observedGeneration,c:.status.conditions[0].reason";
        for (kind, good) in [("onlineinferences", "Serving"), ("trainingjobs", "Surplus")] {
            let table = kubectl(&format!("get {kind} --all-namespaces --no-headers --output {columns}"))?;
            let is_good = |line: &&str| matches!(line.split_whitespace().collect::<Vec<_>>()[..], [a, b, c] if a == b && c == good);
            let waiting: Vec<_> = table.lines().filter(|line| !is_good(line)).collect();
            ensure!(waiting.is_empty(), "{} {kind} are like {:?}", waiting.len(), waiting[0]);
        }
        Ok(())
    }
}

fn team(node: usize) -> String {
    format!("team-{}", node / NODES_PER_TEAM)
}

pub fn job(number: usize) -> Value {
    manifests::training_job(&team(number / 2), &format!("job-{number}"))
}

pub fn service(number: usize) -> Value {
    match number.is_multiple_of(5) {
        true => manifests::gpu_service(&team(number * 2), &format!("gpu-{number}")),
        false => manifests::cpu_service(&team(number * 2), &format!("cpu-{number}")),
    }
}
