//! What the two kinds that run as a Kubernetes Job share.

use gleaner_crds::ConditionUpdate;
use k8s_openapi::{
    api::{
        batch::v1::Job,
        core::v1::{EnvVar, EnvVarSource, ObjectFieldSelector},
    },
    apimachinery::pkg::apis::meta::v1::Condition,
};

pub const INDEX_ANNOTATION: &str = "batch.kubernetes.io/job-completion-index";

#[derive(Debug, PartialEq)]
pub enum JobState {
    Absent,
    /// The fields are a condition's reason and message.
    Blocked(&'static str, String),
    Running,
    Complete,
    Failed(&'static str, String),
}

/// Returns the job's state. Its end is remembered in the owner's conditions, so that work is not run again when its Job
/// is deleted.
pub fn progress(job: Option<&Job>, owner_conditions: &[Condition]) -> JobState {
    let of_job = job.iter().flat_map(|job| &job.status).flat_map(|status| status.conditions.iter().flatten());
    let of_job =
        of_job.map(|it| (it.type_.as_str(), it.status.as_str(), "", it.message.as_deref().unwrap_or_default()));
    let of_owner = owner_conditions
        .iter()
        .map(|it| (it.type_.as_str(), it.status.as_str(), it.reason.as_str(), it.message.as_str()));
    let end = of_owner.chain(of_job).find_map(|condition| match condition {
        ("Complete", "True", ..) => Some(JobState::Complete),
        ("Failed", "True", reason, message) => {
            let known =
                ["WorkerFailed", "DeadlineExceeded", "OutputIncomplete"].into_iter().find(|known| *known == reason);
            Some(JobState::Failed(known.unwrap_or("JobFailed"), message.into()))
        }
        _ => None,
    });
    end.unwrap_or(if job.is_some() { JobState::Running } else { JobState::Absent })
}

impl JobState {
    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Complete | Self::Failed(..))
    }

    pub fn updates(&self) -> Vec<ConditionUpdate> {
        let incomplete = |reason, message: &str| ConditionUpdate::new("Complete", false, reason, message);
        match self {
            Self::Absent => vec![incomplete("Starting", "the Job is being created")],
            Self::Blocked(reason, message) => vec![incomplete(reason, message)],
            Self::Running => vec![incomplete("Running", "the Job has not finished")],
            Self::Complete => vec![ConditionUpdate::new("Complete", true, "Succeeded", "every worker succeeded")],
            Self::Failed(reason, message) => {
                vec![incomplete("Failed", message), ConditionUpdate::new("Failed", true, reason, message)]
            }
        }
    }
}

/// Returns an environment variable that holds the pod's index in its Indexed Job.
pub fn completion_index(name: &str) -> EnvVar {
    let field =
        ObjectFieldSelector { field_path: format!("metadata.annotations['{INDEX_ANNOTATION}']"), api_version: None };
    EnvVar {
        name: name.into(),
        value: None,
        value_from: Some(EnvVarSource { field_ref: Some(field), ..EnvVarSource::default() }),
    }
}
