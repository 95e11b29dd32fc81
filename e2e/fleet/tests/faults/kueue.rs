//! The operator beside a double of Kueue's Job reconciler, with the real Job controller.

use std::time::Duration;

use anyhow::{Result, ensure};
use gleaner_e2e::cluster::{Namespace, has_condition, text};
use gleaner_fleet::{Faults, until};
use serde_json::json;

use crate::{FLEET, in_namespace, operator, workloads};

const PAUSE: Duration = Duration::from_millis(300);

/// The double follows steps 7 and 8 of `ReconcileGenericJob`, in Kueue's `pkg/controller/jobframework/reconciler.go`:
/// a Job that names a queue is resumed if it is admitted, and suspended if it is not.
#[derive(Default)]
struct Kueue {
    admits: bool,
    writes: usize,
}

impl Kueue {
    /// Reconciles until the training and the batch job have these reasons, and this many pods between them.
    fn run_until(&mut self, namespace: Namespace, conditions: [&str; 2], pods: usize) -> Result<()> {
        until(&format!("the jobs are {conditions:?}, with {pods} pods"), PAUSE, || {
            ensure!(self.reconcile(namespace)? == 2, "both Jobs should name a queue");
            for (object, wanted) in ["trainingjob run", "offlineinference batch"].into_iter().zip(conditions) {
                has_condition(&namespace.get(object)?, &format!("Complete=False/{wanted}"))?;
            }
            ensure!(namespace.pods("batch.kubernetes.io/job-name")?.len() == pods);
            Ok(())
        })
    }

    /// Returns how many Jobs it manages.
    fn reconcile(&mut self, namespace: Namespace) -> Result<usize> {
        let jobs = namespace.get("jobs --selector kueue.x-k8s.io/queue-name=team")?;
        let jobs = jobs["items"].as_array().map_or(&[][..], Vec::as_slice);
        let suspend = !self.admits;
        for job in jobs.iter().filter(|job| job["spec"]["suspend"] != suspend) {
            namespace.patch(&format!("job {}", text(job, "/metadata/name")), &format!("{{suspend: {suspend}}}"))?;
            self.writes += 1;
        }
        Ok(jobs.len())
    }
}

#[test]
fn kueue_admits_and_preempts_jobs_and_nothing_undoes_its_writes() -> Result<()> {
    in_namespace("queued", |namespace| {
        let _operator = operator(Faults::default())?;
        let [mut training, mut batch, ..] = workloads(namespace);
        let queue = json!({"kueue.x-k8s.io/queue-name": "team"});
        training["spec"]["template"]["metadata"] = json!({"labels": queue});
        batch["metadata"]["labels"] = queue;
        FLEET.apply([training, batch])?;

        let mut kueue = Kueue::default();
        kueue.run_until(namespace, ["Queued", "Queued"], 0)?;
        kueue.admits = true;
        kueue.run_until(namespace, ["Running", "Running"], 4)?;
        namespace.patch("offlineinference batch", "{suspend: true}")?;
        kueue.run_until(namespace, ["Running", "Suspended"], 2)?;
        kueue.admits = false;
        namespace.patch("offlineinference batch", "{suspend: false}")?;
        kueue.run_until(namespace, ["Queued", "Queued"], 0)?;
        kueue.admits = true;
        kueue.run_until(namespace, ["Running", "Running"], 4)?;

        assert_eq!(kueue.writes, 2 * 4, "each Job should be written once for each of four decisions");
        let restarts = namespace.get("trainingjob run")?["status"]["restarts"].as_u64();
        assert_eq!(restarts.unwrap_or(0), 0, "a preemption is no failure");
        Ok(())
    })
}
