//! A job whose ranks bind themselves to CPUs, and which has no counter. `make test-old-kernel` runs this on Linux 6.1,
//! where any write to a cpuset erases its threads' own masks.

use anyhow::{Result, ensure};
use gleaner_e2e::{
    client,
    cluster::{self, NODE, Namespace, text},
    eventually,
    lending::{self, is_one_whole_core, start_bare_borrower},
    node::{self, Container, Pace},
    prometheus::list,
    ranks::{self, JOB, Ranks},
};
use gleaner_policy::cores::cpuset::CpuSet;

const REPLICA: &str = "
apiVersion: v1
kind: Pod
metadata: {name: replica, labels: {app: replica}, annotations: {gleaner.dev/memory: 64Mi}}
spec:
  terminationGracePeriodSeconds: 1
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  containers:
    - name: server
      image: localhost/gleaner-doubles:latest
      imagePullPolicy: Never
      command: [server-double]
      env: [{name: VERSION, value: one}]
      resources: {limits: {gleaner.dev/surplus-cores: 1}}
";

const DISRUPTION_BUDGET: &str = "
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: worker}
spec: {minAvailable: 1, selector: {matchLabels: {app: worker}}}
";

/// The borrowers take turns, since a slow node's own daemons can use one of the two cores that the ranks leave.
#[test]
fn bound_ranks_lend_keep_their_masks_and_are_measured_by_their_log() -> Result<()> {
    let wanted = std::env::var("GLEANER_LAB_KERNEL").unwrap_or("6.12".into());
    let kernel = node::shell("uname -r")?;
    assert!(kernel.starts_with(&format!("{wanted}.")), "the node runs Linux {kernel}, not {wanted}");
    node::set_cpu_policy("none")?;
    cluster::in_namespace("ranks", |namespace| {
        let job = Ranks::start(namespace)?;
        assert_eq!(job.container.variable("PET_NPROC_PER_NODE")?, "2");
        an_online_replica_comes_and_goes(namespace, &job)?;

        let worker = job.start_worker()?;
        offline_work_is_paused_and_its_cost_measured(namespace, &job, &worker)?;
        the_jobs_owner_sees_its_ranks_and_an_event(namespace)?;
        job.have_their_affinities()?;
        a_borrower_that_cannot_be_evicted_gains_no_core_when_its_trainer_ends(namespace, job, &worker)
    })
}

fn leaves_each_rank_a_core(lent: CpuSet) -> bool {
    ranks::masks().iter().all(|mask| lending::cores().any(|core| core.is_subset(mask) && !core.overlaps(&lent)))
}

fn an_online_replica_comes_and_goes(namespace: Namespace, job: &Ranks) -> Result<()> {
    let replica = start_bare_borrower(namespace, "replica", REPLICA)?;
    let url = format!("http://{}:8080", text(&namespace.get("pod replica")?, "/status/podIP"));
    let online_zone =
        || anyhow::Ok(text(&cluster::get(&format!("nodeplan {NODE}"))?, "/status/cores/zones/online").to_owned());
    eventually("the replica answers from a core of its own", || {
        let state = replica.state()?;
        let zone = online_zone()?;
        ensure!(state.pace == Pace::Running && is_one_whole_core(state.cpus), "it is {state}");
        ensure!(zone == state.cpus.to_string(), "it is {state}, but the online zone is [{zone}]");
        client::get(&url)
    })?;
    assert_eq!(replica.read("../cpu.idle")?, "0");
    job.have_their_affinities()?;

    namespace.kubectl("delete pod replica")?;
    eventually("the replica's core is no longer lent", || {
        ensure!(online_zone()?.is_empty());
        Ok(())
    })?;
    job.have_their_affinities()
}

/// The only worker is given every spare core, so it would take all of one rank's if the ranks were counted together.
fn wait_until_the_worker_runs(worker: &Container) -> Result<()> {
    let cpus = eventually("the worker runs", || {
        let state = worker.state()?;
        ensure!(state.pace == Pace::Running, "it is {state}");
        Ok(state.cpus)
    })?;
    ensure!(leaves_each_rank_a_core(cpus), "the worker has CPUs {cpus}, which leaves a rank no core");
    Ok(())
}

fn offline_work_is_paused_and_its_cost_measured(namespace: Namespace, job: &Ranks, worker: &Container) -> Result<()> {
    wait_until_the_worker_runs(worker)?;
    assert_eq!(worker.read("../cpu.idle")?, "0");
    job.have_their_affinities()?;
    eventually("a pause freezes the worker", || {
        ensure!(worker.is_frozen()?);
        Ok(())
    })?;
    let guard = ranks::measured_slowdown(namespace, JOB, "Log")?;
    eprintln!("  {guard}");
    assert!(guard["regime"]["dutyPercent"].is_number() && !guard["regime"]["window"].is_null(), "{guard}");
    Ok(())
}

fn the_jobs_owner_sees_its_ranks_and_an_event(namespace: Namespace) -> Result<()> {
    eventually("the status lists each rank", || {
        let listed = namespace.get(JOB)?["status"]["ranks"].take();
        for mask in ranks::masks() {
            let rank = list(&listed).iter().find(|rank| rank["node"] == NODE && rank["cpus"] == mask.to_string());
            ensure!(rank.is_some_and(|it| it["usedCpus"].is_number() && it["waitingCpus"].is_number()), "{listed}");
        }
        Ok(())
    })?;
    eventually("the job has the Event LendingStarted", || {
        let fields = "reason=LendingStarted,involvedObject.kind=TrainingJob,involvedObject.name=ranks";
        ensure!(!namespace.kubectl(&format!("get events --output name --field-selector {fields}"))?.is_empty());
        Ok(())
    })
}

fn a_borrower_that_cannot_be_evicted_gains_no_core_when_its_trainer_ends(
    namespace: Namespace,
    job: Ranks,
    worker: &Container,
) -> Result<()> {
    namespace.apply(DISRUPTION_BUDGET)?;
    wait_until_the_worker_runs(worker)?;
    let throttled_on = job.end().and_then(|()| {
        eventually("the worker is throttled, and is not being evicted", || {
            let state = worker.state()?;
            ensure!(state.pace == Pace::Throttled, "it is {state}");
            namespace.ready_pod("app=worker").map(|_| state.cpus)
        })
    });
    // The budget goes before anything is judged, since the operator waits on an eviction that is refused.
    namespace.kubectl("delete poddisruptionbudget worker")?;
    // The surplus can move until the trainer ends, so the ranks' cores are the bound, and not an earlier reading.
    let cpus = throttled_on?;
    assert!(leaves_each_rank_a_core(cpus), "the worker has gained the ranks' cores, and has CPUs {cpus}");
    eventually("the worker has been evicted", || {
        ensure!(namespace.pods("app=worker")?.is_empty());
        Ok(())
    })
}
