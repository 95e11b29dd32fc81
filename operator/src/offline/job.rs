//! What an `OfflineInference` runs as.

use gleaner_crds::{OfflineInference, OfflineInferenceSpec, OutputFormat, names, quantity_value};
use k8s_openapi::api::{
    batch::v1::{Job, JobSpec},
    core::v1::Pod,
};
use kube::ResourceExt;

use super::Context;
use crate::{
    cluster::{beside, nodes, pods},
    workload::{
        Defaults, METRICS_PORT, Template,
        jobs::completion_index,
        kueue, port, quota,
        resources::{ResourceRequest, fit},
        server::{self, Purpose},
        variable,
    },
    writer::child_metadata,
};

/// Kubernetes cannot tell a crash from an admission rejection, so the operator does the counting.
const NO_LIMIT: i32 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    /// One pod checks the input and the output, and lists the files.
    Plan,
    Work {
        shards: i32,
    },
}

impl Stage {
    pub fn job_name(self, batch: &OfflineInference) -> String {
        format!("{}-{}", batch.name_any(), if self == Self::Plan { "plan" } else { "batch" })
    }

    /// Returns how many pods to run at once. Workers beyond their namespace's allowance would hold slots and never
    /// start. One is always made, so that the job goes on as soon as there is room.
    pub fn parallelism(self, Context { snapshot, batch, .. }: &Context) -> i32 {
        let allowance = snapshot.borrower_rule(&batch.namespace().unwrap_or_default()).map(|rule| rule.allowance());
        let is_own = |pod: &Pod| snapshot.batch_of(pod).is_some_and(|owner| owner.metadata.uid == batch.metadata.uid);
        let others = beside(&snapshot.all.pods, *batch)
            .filter(|pod| pods::is_placed(pod) && pods::is_borrower(pod) && !is_own(pod));
        let cores = |pod| pods::requested(pod, names::SURPLUS_CORES).max(pods::requested(pod, names::OFFLINE_SLOTS));
        let held = others.map(|pod| (cores(pod) as u32, pods::memory_cap(pod)));
        let room =
            allowance.unwrap_or_default().room_for(1, quantity_value(&batch.spec.memory).unwrap_or(0.0) as u64, held);
        if self == Self::Plan { 1 } else { room.min(batch.spec.max_workers as usize).max(1) as i32 }
    }

    fn shards(self) -> i32 {
        if let Self::Work { shards } = self { shards } else { 1 }
    }
}

pub(super) fn job(context: &Context, stage: Stage) -> Job {
    let template = template(context, stage);
    let mut metadata = child_metadata(context.batch, &stage.job_name(context.batch));
    kueue::enqueue(&mut metadata, context.batch, &template);
    let spec = JobSpec {
        completion_mode: Some("Indexed".into()),
        completions: Some(stage.shards()),
        parallelism: Some(stage.parallelism(context)),
        // With a failure policy, a pod on a lost node is never replaced. With a limit for each index, a failed
        // pod keeps its finalizer until it is replaced, which a suspended Job or a deleted namespace never does.
        backoff_limit: Some(NO_LIMIT),
        template: template.into(),
        ..JobSpec::default()
    };
    Job { metadata, spec: Some(spec), status: None }
}

/// Returns the pod template of a stage. The planner borrows too, so that a claim that binds to its first pod's node
/// binds to one that lends.
pub(super) fn template(context: &Context, stage: Stage) -> Template {
    let Context { snapshot, defaults, batch, .. } = *context;
    let mut template = worker(defaults, batch, stage);
    template.use_allotted_group(snapshot, batch);
    let largest_node = snapshot.all.nodes.iter().map(|node| nodes::allocatable(node, "cpu")).fold(1.0, f64::max);
    let request = ResourceRequest {
        request_millicpus: None,
        peak_millicpus: (largest_node * 1e3) as u64,
        memory_bytes: quantity_value(&batch.spec.memory).unwrap_or_default() as u64,
        pods: if stage == Stage::Plan { 1 } else { batch.spec.max_workers as u64 },
    };
    template.default_resources(fit(request, &quota::rules(snapshot, batch)));
    template
}

fn worker(defaults: &Defaults, batch: &OfflineInference, stage: Stage) -> Template {
    let spec = &batch.spec;
    let mut template = match &spec.model {
        Some(model) => {
            let mut template = server::template(defaults, "batch", model);
            template.flag("metrics-listen", format!("[::]:{METRICS_PORT}"));
            template.main().ports = Some(vec![port("metrics", METRICS_PORT)]);
            add_settings(&mut template, spec);
            template.flag("report", "/dev/termination-log");
            match stage {
                Stage::Plan => template.argument("--plan"),
                Stage::Work { .. } => template.flag("run", batch.uid().unwrap_or_default()),
            }
            template
        }
        None => spec.template.as_ref().map(Template::from).unwrap_or_default(),
    };
    let input = template.reach(Purpose::Input, &spec.input.uri, &spec.input.access);
    let output = template.reach(Purpose::Output, &spec.output.uri, &spec.output.access);
    template.default_variables(&[
        variable("GLEANER_INPUT", input),
        variable("GLEANER_OUTPUT", output),
        variable("GLEANER_SHARDS", stage.shards()),
        completion_index("GLEANER_SHARD"),
    ]);
    template.apply_options(&spec.pod);
    template.label(names::OFFLINE_INFERENCE_LABEL, batch.name_any());
    template.borrow(defaults, names::OFFLINE_SLOTS, 1, &spec.memory);
    template.main().termination_message_policy.get_or_insert_with(|| "FallbackToLogsOnError".into());
    template.spec.restart_policy = Some("Never".into());
    template
}

fn add_settings(template: &mut Template, OfflineInferenceSpec { input, output, .. }: &OfflineInferenceSpec) {
    template.flag("column", &input.column);
    input.query_column.iter().for_each(|column| template.flag("query-column", column));
    input.encoding.iter().for_each(|encoding| template.flag("encoding", encoding));
    output.keep_columns.iter().for_each(|column| template.flag("keep", column));
    output.rows_per_part.iter().for_each(|rows| template.flag("rows-per-part", rows));
    output.max_rejected.iter().for_each(|limit| template.flag("max-rejected", String::from(*limit)));
    if let Some(format) = output.format {
        let name = match format {
            OutputFormat::Jsonl => "jsonl",
            OutputFormat::Parquet => "parquet",
            OutputFormat::OpenAi => "openai",
        };
        template.flag("format", name);
    }
    if output.incremental == Some(true) {
        template.argument("--incremental");
    }
}
