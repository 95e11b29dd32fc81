//! Jobs that select the same pod. The plan gives it the strictest of each setting, and this tells their owners so.

use std::collections::HashMap;

use gleaner_crds::{ConditionUpdate, TrainingJob};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::selected_pods;
use crate::cluster::{Snapshot, live};

/// By a job's UID, the first pod that it shares, and with whom.
pub(super) struct Overlaps<'a>(HashMap<&'a Option<String>, (&'a Pod, &'a TrainingJob)>);

impl<'a> Overlaps<'a> {
    pub fn find(snapshot: &'a Snapshot) -> Self {
        let (mut first_jobs, mut overlaps) = (HashMap::<_, &TrainingJob>::new(), HashMap::new());
        for job in live(&snapshot.all.training_jobs) {
            for pod in selected_pods(snapshot, job) {
                let first = *first_jobs.entry(&pod.metadata.uid).or_insert(job);
                if first.metadata.uid != job.metadata.uid {
                    overlaps.entry(&job.metadata.uid).or_insert((pod, first));
                    overlaps.entry(&first.metadata.uid).or_insert((pod, job));
                }
            }
        }
        Self(overlaps)
    }

    pub fn condition(&self, job: &TrainingJob) -> Option<ConditionUpdate> {
        let (pod, other) = self.0.get(&job.metadata.uid)?;
        let message =
            format!("{} also selects {}; the stricter of each setting holds", other.name_any(), pod.name_any());
        Some(ConditionUpdate::new("Overlapping", true, "SharedPod", message))
    }
}
