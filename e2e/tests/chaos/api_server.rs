use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gleaner_e2e::{
    client, eventually,
    process::lab,
    stage::{self, CPU_REPLICA, GPU_REPLICA, NAMESPACE, of_both_agents},
};

use crate::{on_stage, recovers, with_gpu_load};

const OUTAGE: Duration = Duration::from_mins(5);

#[test]
fn services_answer_and_training_is_protected_while_it_is_away() -> Result<()> {
    on_stage(|lending| {
        let replicas = || {
            [CPU_REPLICA, GPU_REPLICA].map(|it| NAMESPACE.ready_pod(it).ok().map(|pod| pod["metadata"]["uid"].clone()))
        };
        let before = replicas();
        let agents = of_both_agents("agent")?;
        let url = NAMESPACE.service_url("own")?;
        let while_away = || {
            let end = Instant::now() + OUTAGE;
            // The agents' successors have only the plan on disk.
            agents.iter().try_for_each(|agent| agent.signal("KILL"))?;
            stage::make_training_busy(&lending)?;
            lending.trainer.container.set_busy(false)?;
            eventually("the idle trainer lends again", || lending.is_in_force())?;
            let rest = || {
                std::thread::sleep(end.saturating_duration_since(Instant::now()));
                Ok(())
            };
            client::repeating(1, Duration::from_secs(1), || client::get(&url).map(drop), rest)
        };
        with_gpu_load(|| {
            lab(&["api-server", "stop"])?;
            let outcome = while_away();
            let come_back = || {
                lab(&["api-server", "start"])?;
                NAMESPACE.patch("trainingjob llama", "{maxSlowdown: 3%}")
            };
            recovers("the API server returns after 5 minutes", come_back, || {
                let job = NAMESPACE.get("trainingjob llama")?;
                let plan = NAMESPACE.get("nodeplan lab-node")?;
                ensure!(job["status"]["observedGeneration"] == job["metadata"]["generation"]);
                ensure!(plan["status"]["cores"]["observedGeneration"] == plan["metadata"]["generation"]);
                ensure!(replicas() == before);
                lending.is_in_force()
            })?;
            outcome
        })
    })
}
