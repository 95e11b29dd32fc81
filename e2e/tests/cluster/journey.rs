//! A node that lends, shared by the tests that follow one another, since it takes minutes to set up.
//!
//! A test that fails or spoils it gives it up, and the next one sets it up again. So each can fail, or be run, alone.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use gleaner_e2e::{
    cluster::{self, Namespace, Tidy, kubectl},
    lending::Lending,
    node,
};

use crate::{cores, gpus};

const RESTRICTIONS: &str = "
apiVersion: v1
kind: ResourceQuota
metadata: {name: compute}
spec:
  hard: {requests.cpu: 8, limits.cpu: 32, requests.memory: 4Gi, limits.memory: 4Gi}
---
apiVersion: v1
kind: LimitRange
metadata: {name: defaults}
spec:
  limits:
    - type: Container
      min: {cpu: 20m, memory: 16Mi}
      default: {cpu: 500m, memory: 128Mi}
      defaultRequest: {cpu: 50m, memory: 64Mi}
";

#[derive(Clone, Copy, PartialEq)]
pub enum Setting {
    /// The kubelet's CPU policy is `none`, the namespace is open, and the trainer comes from a template.
    Open,
    /// The policy is `static`, the namespace has a quota and is restricted, and a running trainer is adopted.
    Restricted,
}

struct Journey {
    setting: Setting,
    lending: Lending,
    tidy: Tidy,
}

static KEPT: Mutex<Option<Journey>> = Mutex::new(None);

impl Setting {
    /// Runs a test and keeps the node for the next. The test must leave the node lending, as it found it.
    pub fn test(self, test: impl FnOnce(Namespace, &mut Lending) -> Result<()>) -> Result<()> {
        let journey = self.run(test)?;
        *KEPT.lock().unwrap_or_else(PoisonError::into_inner) = Some(journey);
        Ok(())
    }

    pub fn last_test(self, test: impl FnOnce(Namespace, &mut Lending) -> Result<()>) -> Result<()> {
        self.run(test).map(drop)
    }

    fn run(self, test: impl FnOnce(Namespace, &mut Lending) -> Result<()>) -> Result<Journey> {
        let kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner).take();
        let mut journey = kept.filter(|kept| kept.setting == self).map_or_else(|| self.set_up(), Ok)?;
        journey.tidy.has_passed = false;
        test(journey.tidy.namespace, &mut journey.lending)?;
        journey.tidy.has_passed = true;
        Ok(journey)
    }

    fn set_up(self) -> Result<Journey> {
        let is_open = self == Self::Open;
        node::set_cpu_policy(if is_open { "none" } else { "static" })?;
        cluster::install()?;
        let namespace = Namespace::create(if is_open { "open" } else { "restricted" })?;
        let tidy = Tidy { namespace, has_passed: false };
        let trainer = if is_open {
            cores::train_from_a_template(namespace)?
        } else {
            kubectl("label namespace restricted pod-security.kubernetes.io/enforce=restricted")?;
            namespace.apply(RESTRICTIONS)?;
            cores::adopt_a_running_trainer(namespace)?
        };
        assert_eq!(trainer.own_cpus.len(), if is_open { 8 } else { 6 });

        cores::surplus_appears_in_allocatable()?;
        namespace.apply_example("gpu-service")?;
        let qos_class = if is_open { "BestEffort" } else { "Burstable" };
        let replica = cores::online_inference_answers_from_dedicated_cores(namespace, &trainer, qos_class)?;
        cores::offline_inference_completes_on_the_rest(namespace, &replica)?;
        let lending = cores::training_takes_its_cores_back_and_lends_them_again(namespace, trainer, replica)?;
        gpus::the_service_lands_on_the_efficient_gpu(namespace)?;
        Ok(Journey { setting: self, lending, tidy })
    }
}
