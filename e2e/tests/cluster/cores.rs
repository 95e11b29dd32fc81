use anyhow::{Context, Result, ensure};
use gleaner_e2e::{
    client,
    cluster::{self, Namespace, text},
    eventually,
    lending::{Lending, Trainer, is_one_whole_core, start_bare_borrower},
    node::{self, Container, Pace},
    process::gleaner,
    stage,
};
use gleaner_policy::cores::cpuset::CpuSet;

/// This is a user's own borrower, which no Gleaner object knows about.
const OWN_BORROWER: &str = "
apiVersion: v1
kind: Pod
metadata: {name: own-borrower, labels: {app: own-borrower}}
spec:
  terminationGracePeriodSeconds: 1
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: worker
      image: docker.io/library/busybox:1.37
      command: [sh, -c, 'grep Cpus_allowed_list /proc/self/status; exec sleep 100000']
      resources: {limits: {gleaner.dev/offline-slots: 1}}
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
";

pub fn start_own_borrower(namespace: Namespace) -> Result<Container> {
    start_bare_borrower(namespace, "own-borrower", OWN_BORROWER)
}

fn running_trainer(namespace: Namespace, selector: &str) -> Result<Trainer> {
    let container = Container::of(&eventually("the trainer runs", || namespace.ready_pod(selector))?)?;
    Ok(Trainer { own_cpus: container.cpus()?, container })
}

pub fn train_from_a_template(namespace: Namespace) -> Result<Trainer> {
    namespace.apply_example("training-job")?;
    let trainer = running_trainer(namespace, "gleaner.dev/training-job=trainer")?;
    let seen = eventually("the trainer finds its leader by name", || {
        namespace.exec(
            "job/trainer-train",
            "echo $PET_NODE_RANK/$PET_NNODES/${PET_NPROC_PER_NODE-unset}; nslookup -type=a $MASTER_ADDR.open.svc.cluster.local",
        )
    })?;
    assert!(seen.starts_with("0/1/unset") && seen.contains("10.244.0."), "{seen}");
    namespace.wait_for("trainingjob trainer", "Lending=True")?;
    Ok(trainer)
}

/// Starts the example's trainer as a bare pod and adopts it, at first only to observe it.
pub fn adopt_a_running_trainer(namespace: Namespace) -> Result<Trainer> {
    namespace.apply(&stage::bare_trainer()?)?;
    let trainer = running_trainer(namespace, "job=llama")?;
    let adopt = |mode: &str| {
        let spec = format!("{{selector: {{matchLabels: {{job: llama}}}}, warmup: 5s, mode: {mode}}}");
        namespace.apply(&format!(
            "apiVersion: gleaner.dev/v1alpha1\nkind: TrainingJob\nmetadata: {{name: trainer}}\nspec: {spec}"
        ))
    };
    adopt("Observe")?;
    eventually("the plan shows what would be lent", || {
        let plan = cluster::get(&format!("nodeplan {}", cluster::NODE))?;
        ensure!(plan["spec"]["cores"]["mode"] == "Observe" && plan["status"]["cores"]["surplusCores"] == 2, "{plan}");
        Ok(())
    })?;
    assert_eq!(cluster::allocatable("gleaner.dev/surplus-cores")?, 0);
    adopt("Enforce")?;
    namespace.wait_for("trainingjob trainer", "Lending=True")?;
    Ok(trainer)
}

pub fn surplus_appears_in_allocatable() -> Result<()> {
    eventually("the node's allocatable shows the surplus", || {
        let offered =
            [cluster::allocatable("gleaner.dev/surplus-cores")?, cluster::allocatable("gleaner.dev/offline-slots")?];
        ensure!(offered.iter().all(|count| (2..=3).contains(count)), "{offered:?}");
        Ok(())
    })
}

pub fn online_inference_answers_from_dedicated_cores(
    namespace: Namespace,
    trainer: &Trainer,
    qos_class: &str,
) -> Result<Container> {
    namespace.apply_example("online-service")?;
    namespace.wait_for("onlineinference minilm", "Ready=True/Serving")?;
    let pod = namespace.ready_pod("gleaner.dev/role=surplus")?;
    assert_eq!((text(&pod, "/status/qosClass"), &pod["spec"]["priority"]), (qos_class, &(-100).into()));
    let events = namespace.kubectl(&format!(
        "get events --field-selector reason=Scheduled,involvedObject.uid={}",
        text(&pod, "/metadata/uid")
    ))?;
    assert!(events.contains(cluster::NODE), "the scheduler did not place it: {events}");

    let replica = Container::of(&pod)?;
    eventually("the replica runs on one of the trainer's cores", || {
        let state = replica.state()?;
        let has_a_lent_core = is_one_whole_core(state.cpus) && state.cpus.is_subset(&trainer.own_cpus);
        ensure!(state.pace == Pace::Running && has_a_lent_core, "it is {state}");
        Ok(())
    })?;
    trainer.is_untouched()?;
    assert_eq!(replica.read("../memory.max")?, (512 << 20).to_string());
    let quota = replica.read("cpu.max")?;
    assert!(quota == "max 100000" || quota == "200000 100000", "a limit throttles the grant: {quota}");

    let url = namespace.service_url("minilm")?;
    let cat = eventually("the Service answers", || client::embed(&url, "A cat sleeps on the sofa."))?;
    let kitten = client::embed(&url, "The kitten is napping on a couch.")?;
    let rates = client::embed(&url, "Interest rates rose again in March.")?;
    assert_eq!(cat.len(), 384);
    assert!((client::similarity(&cat, &cat) - 1.0).abs() < 1e-4);
    assert!(client::similarity(&cat, &kitten) > 0.5 && client::similarity(&cat, &rates) < 0.2);
    Ok(replica)
}

pub fn offline_inference_completes_on_the_rest(namespace: Namespace, replica: &Container) -> Result<()> {
    namespace.apply_example("offline-job")?;
    let cpus = eventually("a worker runs", || {
        Container::of(&namespace.ready_pod("batch.kubernetes.io/job-name=corpus-batch")?)?.cpus()
    })?;
    assert!(!cpus.overlaps(&replica.cpus()?) && cpus.len() <= 4, "the worker has {cpus}");
    namespace.wait_for("offlineinference corpus", "Complete=True")?;

    let mut rows = node::batch_output(namespace)?;
    let folder = tempfile::tempdir()?;
    gleaner(&["fetch", "goff/corpus", &folder.path().to_string_lossy(), "--namespace", namespace.0], "")?;
    let fetched = std::fs::read_to_string(folder.path().join("part-000000-00000000.jsonl"))?;
    assert_eq!(fetched.lines().map(str::parse).collect::<Result<Vec<serde_json::Value>, _>>()?, rows);
    rows.sort_by_key(|row| row["id"].as_u64());
    assert_eq!(rows.iter().filter_map(|row| row["id"].as_u64()).collect::<Vec<_>>(), Vec::from_iter(1..=8));
    assert!(rows[0]["text"].is_null(), "keepColumns names only id");
    let online = client::embed(&namespace.service_url("minilm")?, "A cat sleeps on the sofa.")?;
    assert!(client::similarity(&online, &client::vector(&rows[0]["embedding"])?) > 0.98);
    Ok(())
}

pub fn training_takes_its_cores_back_and_lends_them_again(
    namespace: Namespace,
    trainer: Trainer,
    replica: Container,
) -> Result<Lending> {
    let worker = start_own_borrower(namespace)?;
    let at_birth = eventually("it has told its first CPUs", || {
        Ok(namespace.kubectl("logs own-borrower")?.split_once(':').context("no log")?.1.parse::<CpuSet>()?)
    })?;
    assert!(at_birth.len() <= 4 && !at_birth.overlaps(&replica.cpus()?), "it started unconfined, on {at_birth}");
    let lending = Lending { trainer, replica, worker };
    eventually("all three zones are in force", || lending.is_in_force())?;

    stage::make_training_busy(&lending)?;
    lending.trainer.container.set_busy(false)?;
    eventually("the idle trainer lends again", || lending.is_in_force())?;
    let url = namespace.service_url("minilm")?;
    eventually("the same replica answers again", || client::embed(&url, "Back again."))?;
    Ok(lending)
}
