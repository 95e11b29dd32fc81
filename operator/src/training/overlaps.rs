//! Finds jobs that select the same pod, and tells their owners. The plan gives such a pod the strictest of each
//! setting.

use std::collections::HashMap;

use gleaner_crds::{ConditionUpdate, TrainingJob};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::selected_pods;
use crate::cluster::{Snapshot, live};

/// Each job's UID maps to the first pod that it shares, and the job that it shares it with.
pub(super) struct Overlaps<'a>(HashMap<&'a Option<String>, (&'a Pod, &'a TrainingJob)>);

impl<'a> Overlaps<'a> {
    pub fn find(snapshot: &'a Snapshot) -> Self {
        let mut first_jobs = HashMap::<_, &TrainingJob>::new();
        let mut overlaps = HashMap::new();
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
