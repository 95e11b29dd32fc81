use serde_json::json;

use super::*;
use crate::{
    cluster::Snapshot,
    online::{
        Memory, Target, commit,
        placement::Placer,
        pools,
        tests::{lender, ready, service, with_context},
    },
    workload::Defaults,
};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const ON_CORES: &str = "model: {uri: 'hf://a/known'}, cpu: {minReplicas: 0}";
const HYBRID: &str = "model: {uri: 'hf://a/known'}, cpu: {minReplicas: 0, memory: 1Gi},
    gpu: {server: Triton, minReplicas: 0, template: {spec: {containers: [{name: c, image: old}]}}}";

/// Returns a service whose status has the commit of `hf://a/known`, and these good revisions.
fn stored(fields: &str, good: &str) -> String {
    let status = format!("models: [{{uri: 'hf://a/known', commit: '{COMMIT}'}}], goodRevisions: [{good}]");
    service(fields).replace("spec: {slo", &format!("status: {{{status}}}, spec: {{slo"))
}

/// Returns a service that has just been edited to `after`, once `before` had rolled out.
fn edited(before: &str, after: &str) -> String {
    let good = with_context(&Snapshot::from_yaml(&stored(before, "")), None, |context| {
        format!("{{revision: '{}', spec: '{}'}}", context.revision_name(), json!(context.service.spec))
    });
    stored(after, &good)
}

/// Runs `work` on the service's course, the service as it is stored, and the service as it is in force.
fn with_course<T>(documents: &[String], work: impl FnOnce(Course, &Context, &Context) -> T) -> T {
    let snapshot = Snapshot::from_yaml(&documents.join("\n---\n"));
    let defaults = Defaults::example();
    let Target { stored, in_force, course } = Memory::default().targets(&snapshot, &defaults).remove(0);
    work(course, &stored.context(&snapshot, &defaults, None), &in_force.context(&snapshot, &defaults, None))
}

#[test]
fn the_last_good_revision_gets_replicas_while_the_commit_of_an_edit_is_resolved() {
    let after = ON_CORES.replace("known", "new");
    with_course(&[edited(ON_CORES, &after), lender("n", 8, 8)], |_, own, in_force| {
        assert!(commit::is_awaited(own.service) && !commit::is_awaited(in_force.service));
        assert_eq!(in_force.service.spec.cpu.as_ref().unwrap().min_replicas, 0);
        let actions = pools::actions(in_force, 1, None, &mut Placer::default(), &mut Vec::new());
        let pod = json!(actions.create[0].1).to_string();
        assert!(pod.contains(&format!("--model=hf://a/known@{COMMIT}")), "{pod}");
    });
    assert!(with_course(&[stored(&after, "")], |_, _, in_force| commit::is_awaited(in_force.service)));
}

#[test]
fn each_side_that_an_edit_changes_is_woken() {
    let fewest = |service: String| {
        with_course(&[service], |_, _, in_force| {
            let spec = &in_force.service.spec;
            (spec.cpu.as_ref().unwrap().min_replicas, spec.gpu.as_ref().unwrap().min_replicas)
        })
    };
    let edit = |before: &str, from: &str, to: &str| fewest(edited(before, &before.replace(from, to)));
    assert_eq!([edit(HYBRID, "old", "new"), edit(HYBRID, "1Gi", "2Gi")], [(1, 1), (1, 0)]);
    let on_gpus = HYBRID.replace("Triton, minReplicas: 0", "Triton, minReplicas: 2");
    assert_eq!([edit(&on_gpus, "old", "new"), edit(&on_gpus, "1Gi", "2Gi")], [(0, 2), (1, 2)]);
    assert_eq!(fewest(stored(HYBRID, "")), (1, 0));
}

#[test]
fn an_edit_to_a_gpu_template_is_good_only_once_a_gpu_replica_is_ready() {
    let is_good = |after: &str, ready_roles: usize| {
        let service = edited(HYBRID, after);
        let name = with_context(&Snapshot::from_yaml(&service), None, |context| context.revision_name());
        let replicas = ["surplus", "gpu"].into_iter().zip(name.split('-')).take(ready_roles).map(|(role, revision)| {
            ready(role, role).replace("labels: {", &format!("labels: {{gleaner.dev/revision: '{revision}', "))
        });
        with_course(&Vec::from_iter(replicas.chain([service])), |mut course, own, _| {
            course.advance(own, &Actions::default(), None);
            course.good_revisions(own.service)[0].revision == name
        })
    };
    let new_image = HYBRID.replace("old", "new");
    assert_eq!([is_good(&new_image, 1), is_good(&new_image, 2)], [false, true]);
    // An edit to all the pods is tried on lent cores, and is not held up where there is no GPU to be had.
    assert!(is_good(&format!("{HYBRID}, pod: {{labels: {{team: search}}}}"), 1));
}
