use serde_json::json;

use super::*;
use crate::{
    cluster::Snapshot,
    online::{
        Memory, Target, commit,
        placement::Placer,
        pools,
        tests::{lender, service, with_context},
    },
    workload::Defaults,
};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const ON_CORES: &str = "model: {uri: 'hf://a/known'}, cpu: {minReplicas: 0}";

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
