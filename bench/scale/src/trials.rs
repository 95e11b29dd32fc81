//! The measurements.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use gleaner_bench::{mean, percentile};
use gleaner_fleet::{Agent, Faults, Fleet, Operator, manifests, stuck::Stuck, until};

use crate::population::{self, Population};

type Figures = Vec<(&'static str, f64)>;

pub fn steady(fleet: &Fleet, operator: &Operator, window: Duration) -> Result<Figures> {
    sleep(window.mul_f64(0.8));
    // An agent's reports come to rest over some tens of minutes.
    let to_settle = mean(fleet.state().agents.values_mut().map(|agent| agent.skip(Duration::from_hours(1)) as f64));
    sleep(window.mul_f64(0.2));

    let totals = || {
        let (reports, undamped) = {
            let state = fleet.state();
            (state.writes, state.agents.values().map(|agent| agent.undamped_changes).sum::<usize>())
        };
        let pass =
            |part| operator.metric(&format!("gleaner_operator_pass_duration_seconds_{part}{{loop=\"services\"}}"));
        anyhow::Ok([
            operator.writes() as f64,
            reports as f64,
            undamped as f64,
            operator.cpu_seconds()?,
            pass("sum")?,
            pass("count")?,
        ])
    };
    let before = totals()?;
    let written_before = operator.writes_by_resource();
    sleep(window);
    let after = totals()?;
    let mut written = operator.writes_by_resource();
    written.retain(|resource, count| {
        *count -= written_before.get(resource).unwrap_or(&0);
        *count > 0
    });
    eprintln!("  The operator wrote {written:?}");
    let [own, reports, undamped, cores, pass_time, passes] =
        std::array::from_fn(|index| (after[index] - before[index]) / window.as_secs_f64());
    Ok(vec![
        ("steady_writes_per_s", own + reports),
        ("steady_operator_writes_per_s", own),
        ("undamped_reports_per_s", undamped),
        ("reports_to_settle_per_node", to_settle),
        ("operator_cores", cores),
        ("services_pass_s", pass_time / passes),
    ])
}

/// Times replanning. In each trial, training takes every core of a replica's node, until another node's plan has the
/// replica's successor.
pub fn replans(fleet: &Fleet, population: &Population, count: usize) -> Result<Figures> {
    let mut seconds = Vec::new();
    for number in population.cpu_services().cycle().take(count * 10) {
        let prefix = format!("cpu-{number}-");
        let hosts = || -> Vec<_> {
            let has_replica =
                |agent: &Agent| agent.plan.cores.borrowers.iter().any(|it| it.pod.name.starts_with(&prefix));
            fleet.state().agents.iter().filter(|(_, agent)| has_replica(agent)).map(|(node, _)| node.clone()).collect()
        };
        let [node] = &hosts()[..] else { continue };
        let set_surplus = |cores| fleet.state().agents.get_mut(node).map(|agent| agent.set_surplus(cores));
        let start = Instant::now();
        set_surplus(0);
        until(&format!("{prefix}* has a successor"), Duration::from_millis(20), || {
            ensure!(hosts().iter().any(|host| host != node));
            Ok(())
        })?;
        seconds.push(start.elapsed().as_secs_f64());
        set_surplus(Agent::USUAL_SURPLUS);
        if seconds.len() == count {
            break;
        }
        sleep(Duration::from_millis(fastrand::u64(..500)));
    }
    ensure!(seconds.len() == count, "only {} services had a single replica", seconds.len());
    Ok(vec![("replan_median_s", percentile(seconds.clone(), 0.5)), ("replan_s", percentile(seconds, 0.99))])
}

/// Times how long edits of other tenants' jobs take to reach the node's plan, one by one, while fifty objects are
/// stuck.
pub fn beside_stuck(fleet: &Fleet, population: &Population, count: usize) -> Result<Figures> {
    let stuck = Stuck::create(fleet)?;
    let mut seconds = Vec::new();
    // Every twentieth job keeps the edit that the trial of a restart gives it.
    let jobs = population.jobs().filter(|number| number % 20 != 0).cycle();
    let min_cores = 2;
    for number in jobs.take(count) {
        let name = format!("job-{number}");
        let mut job = population::job(number);
        job["spec"]["minCoresPerPod"] = min_cores.into();
        let start = Instant::now();
        fleet.apply([job])?;
        until(&format!("{name} is planned anew"), Duration::from_millis(10), || {
            let state = fleet.state();
            let mut trainers = state.agents[&manifests::node_name(number / 2)].plan.cores.trainers.iter();
            ensure!(trainers.any(|it| it.pod.name == name && it.min_cores == min_cores));
            Ok(())
        })?;
        seconds.push(start.elapsed().as_secs_f64());
        fleet.apply([population::job(number)])?;
        sleep(Duration::from_millis(fastrand::u64(300..700)));
    }
    stuck.remove()?;
    Ok(vec![("beside_stuck_s", percentile(seconds, 0.99))])
}

/// Times a restart: the leader is killed, a twentieth of the objects are edited, and another operator waits out the
/// Lease.
pub fn restart(fleet: &Fleet, population: &Population, operator: &mut Operator) -> Result<f64> {
    let mark = population.jobs().len();
    let (start, old) = (
        Instant::now(),
        std::mem::replace(operator, Operator::start(fleet, &format!("after-{mark}"), Faults::default())?),
    );
    drop(old);
    let jobs = population.jobs().step_by(20);
    let services = population.cpu_services().step_by(16);
    let min_cores = mark.ilog2() as i32;
    let model = format!("hf://a/b@{mark}");
    fleet.apply(jobs.clone().map(population::job).map(|mut job| {
        job["spec"]["minCoresPerPod"] = min_cores.into();
        job
    }))?;
    let replicas = |number: usize| -> Vec<_> {
        let state = fleet.state();
        let prefix = format!("cpu-{number}-");
        let borrowers = state.agents.values().flat_map(|agent| &agent.plan.cores.borrowers);
        borrowers.filter(|it| it.pod.name.starts_with(&prefix)).map(|it| it.pod.uid.clone()).collect()
    };
    let old_replicas: Vec<_> = services.clone().flat_map(replicas).collect();
    fleet.apply(services.clone().map(population::service).map(|mut service| {
        service["spec"]["model"]["uri"] = model.clone().into();
        service
    }))?;
    until("the edits are in force", Duration::from_millis(500), || {
        let edited = fleet
            .state()
            .agents
            .values()
            .flat_map(|it| &it.plan.cores.trainers)
            .filter(|it| it.min_cores == min_cores)
            .count();
        ensure!(edited == jobs.len(), "{edited} trainers have been planned anew");
        ensure!(services.clone().flat_map(replicas).all(|uid| !old_replicas.contains(&uid)), "an old replica is left");
        population.has_converged()
    })?;
    Ok(start.elapsed().as_secs_f64())
}
