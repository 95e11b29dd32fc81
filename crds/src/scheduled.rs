use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{CustomResource, KubeSchema};
use schemars::{JsonSchema, Schema, transform::RecursiveTransform};
use serde::{Deserialize, Serialize};

use crate::OfflineInferenceSpec;

/// A schedule's jobs and their workers have its name in this label.
pub const SCHEDULED_INFERENCE_LABEL: &str = "gleaner.dev/scheduled-inference";
/// Each new value asks a schedule for one job, whose name ends in that value.
pub const RUN_ANNOTATION: &str = "gleaner.dev/run";
/// A scheduled job has the time for which it was created here.
pub const SCHEDULED_TIME_ANNOTATION: &str = "gleaner.dev/scheduled-time";

/// Creates an OfflineInference on a schedule, one at a time.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "gleaner.dev",
    version = "v1alpha1",
    kind = "ScheduledInference",
    namespaced,
    status = "ScheduledInferenceStatus",
    shortname = "gsi",
    category = "gleaner",
    doc = "Creates an OfflineInference on a schedule, one at a time.",
    printcolumn(name = "Schedule", type_ = "string", json_path = ".spec.schedule"),
    printcolumn(name = "Time Zone", type_ = "string", json_path = ".spec.timeZone"),
    printcolumn(name = "State", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Active", type_ = "string", json_path = ".status.active"),
    printcolumn(name = "Last Job", type_ = "string", json_path = ".status.conditions[?(@.type==\"LastJobSucceeded\")].reason"),
    printcolumn(name = "Last Success", type_ = "date", json_path = ".status.lastSuccessfulTime"),
    printcolumn(name = "Next", type_ = "string", json_path = ".status.nextScheduleTime"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    validation = Rule::new("self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?$')")
        .message("metadata.name starts the name of each job, so it must be a DNS label of at most 40 characters")
)]
#[x_kube(
    validation = Rule::new("!has(self.jobTemplate.spec.output.incremental) || self.jobTemplate.spec.output.incremental")
        .message("cannot be false, since each job writes where the last one did")
        .field_path(".jobTemplate.spec.output.incremental")
)]
#[serde(rename_all = "camelCase")]
pub struct ScheduledInferenceSpec {
    /// When to start a job, in cron's five fields, such as "0 2 * * *", or as @hourly, @daily, @weekly, @monthly or @yearly.
    #[schemars(length(max = 256))]
    #[x_kube(validation = Rule::new("self.matches('^(@(hourly|daily|midnight|weekly|monthly|yearly|annually)|([^ =]+ +){4}[^ =]+)$')")
        .message("must have five fields (minute, hour, day of month, month and day of week), or be a word such as @daily; a zone goes in timeZone"))]
    pub schedule: String,
    /// The schedule's time zone, by its name in the tz database, such as Europe/Berlin.
    #[serde(default = "default_time_zone")]
    #[schemars(length(min = 1, max = 64))]
    pub time_zone: String,
    /// A job that cannot start within this long of its time is skipped. By default it starts however late.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 10))]
    pub starting_deadline_seconds: Option<i64>,
    /// Starts no more jobs on the schedule. One that is running goes on.
    #[serde(default)]
    pub suspend: bool,
    /// How many completed jobs to keep.
    #[serde(default = "default_successful_jobs")]
    #[schemars(range(min = 0, max = 1000))]
    pub successful_jobs_history_limit: i32,
    /// How many failed jobs to keep.
    #[serde(default = "crate::one")]
    #[schemars(range(min = 0, max = 1000))]
    pub failed_jobs_history_limit: i32,
    /// The job to create. A change applies from the next one.
    pub job_template: JobTemplate,
}

fn default_time_zone() -> String {
    "UTC".into()
}

fn default_successful_jobs() -> i32 {
    3
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = RecursiveTransform(allow_changes))]
pub struct JobTemplate {
    /// Each job's labels and annotations.
    #[serde(default)]
    pub metadata: JobMetadata,
    /// Each job's spec. With a model, output.incremental is always true.
    pub spec: OfflineInferenceSpec,
}

/// Removes the rules that keep a job's fields from changing, since a template's may.
fn allow_changes(schema: &mut Schema) {
    const RULES: &str = "x-kubernetes-validations";
    let Some(rules) = schema.get_mut(RULES).and_then(|rules| rules.as_array_mut()) else { return };
    rules.retain(|rule| !rule["rule"].as_str().is_some_and(|rule| rule.contains("oldSelf")));
    if rules.is_empty() {
        schema.remove(RULES);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct JobMetadata {
    /// The labels.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// The annotations.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

/// What the operator last saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ScheduledInferenceStatus {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// The job that has not finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active: Option<String>,
    /// The last time on the schedule for which a job was created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_schedule_time: Option<Time>,
    /// The next time on the schedule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_schedule_time: Option<Time>,
    /// When a job last completed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_successful_time: Option<Time>,
    /// When a job last failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_failure_time: Option<Time>,
    /// The last value of the annotation gleaner.dev/run for which a job was created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_request: Option<String>,
    /// Ready and, once a job has finished, LastJobSucceeded.
    pub conditions: Vec<Condition>,
}
