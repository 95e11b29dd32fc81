use serde_json::json;

use super::*;
use crate::{
    cluster::{
        Role, Snapshot,
        draining::{DrainClass, drain_class},
    },
    online::tests::with_context,
};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const ON_CPUS: &str = "model: {uri: 'hf://a/b@v2'}, cpu: {}";
const ON_GPUS: &str = "model: {uri: 'hf://a/b@v2'}, gpu: {server: VLLM, template: {spec: {containers: [
    {name: c, image: vllm-openai, env: [{name: HF_TOKEN, value: secret}]}]}}}";

fn with_service<T>(fields: &str, status: &str, pod: &str, work: impl FnOnce(&Context) -> T) -> T {
    let snapshot = Snapshot::from_yaml(&format!(
        "{{kind: OnlineInference, metadata: {{name: s, namespace: a}}, spec: {{slo: [{{target: 1s}}], {fields}}},
           status: {{{status}}}}}{pod}"
    ));
    with_context(&snapshot, None, work)
}

fn resolver_pod(created_minute: u32, status: &str) -> String {
    let name = with_service(ON_CPUS, "", "", |context| resolve(context).create.unwrap().name_any());
    format!(
        "\n---\n{{kind: Pod, status: {{{status}}}, metadata: {{name: {name}, namespace: a,
           creationTimestamp: '2030-01-01T00:0{created_minute}:00Z', labels: {{gleaner.dev/role: resolver}},
           ownerReferences: [{{uid: s, controller: true}}]}}}}"
    )
}

/// Returns the commit that is to be stored and whether there is a warning, or `None` if replicas go on waiting.
fn outcome(created_minute: u32, status: &str) -> Option<(Option<String>, bool)> {
    with_service(ON_CPUS, "", &resolver_pod(created_minute, status), |context| {
        let resolution = resolve(context);
        assert!(resolution.create.is_none() && context.replicas().count() == 0);
        Some((resolution.model.clone()?.commit, resolution.condition().is_some()))
    })
}

#[test]
fn replicas_wait_for_the_commit_unless_it_cannot_be_had() {
    let said = |message: &str| {
        format!(
            "phase: Succeeded, containerStatuses: [{{state: {{terminated: {{exitCode: 0, message: '{message}'}}}}}}]"
        )
    };
    let failed = "containerStatuses: [{ready: false, lastState: {terminated: {exitCode: 1, message: unreachable}}}]";
    assert_eq!(outcome(9, "phase: Pending"), None);
    assert_eq!(outcome(9, &said(COMMIT)), Some((Some(COMMIT.into()), false)));
    for unpinned in [outcome(8, "phase: Pending"), outcome(9, failed), outcome(9, &said("main --trust-remote-code"))] {
        assert_eq!(unpinned, Some((None, true)));
    }
}

#[test]
fn a_resolver_that_was_turned_away_is_not_replaced_at_once() {
    let deleted =
        |minute| with_service(ON_CPUS, "", &resolver_pod(minute, "phase: Failed"), |it| resolve(it).delete.len());
    assert_eq!([9, 8].map(deleted), [0, 1]);
}

#[test]
fn a_resolver_keeps_no_node_on() {
    let class = with_service(ON_GPUS, "", "", |it| drain_class(it.snapshot, &resolve(it).create.unwrap()));
    assert_eq!(class, DrainClass::Evictable);
}

#[test]
fn every_kind_of_server_is_given_the_commit_of_its_uri() {
    let status = format!("models: [{{uri: 'hf://c/d'}}, {{uri: 'hf://a/b@v2', commit: '{COMMIT}'}}]");
    for (fields, role, flag) in [(ON_CPUS, Role::Surplus, "--model=hf://a/b@"), (ON_GPUS, Role::Gpu, "--revision=")] {
        with_service(fields, &status, "", |context| {
            let arguments = context.revision(role).unwrap().template.spec.containers[0].args.clone().unwrap();
            assert!(arguments.contains(&format!("{flag}{COMMIT}")), "{arguments:?}");
            let uris: Vec<_> = resolve(context).models(context.service).into_iter().map(|it| it.uri).collect();
            assert_eq!(uris, ["hf://a/b@v2", "hf://c/d"]);
            assert!(!is_awaited(context.service) && resolve(context).create.is_none());
        });
        assert!(with_service(&fields.replace("v2", "v3"), &status, "", |context| is_awaited(context.service)));
    }
}

#[test]
fn the_resolver_has_a_templates_token_and_runs_only_for_a_revision_that_can_move() {
    let resolver = |fields: &str| with_service(fields, "", "", |context| resolve(context).create);
    let variables = json!(resolver(ON_GPUS).unwrap().spec.unwrap().containers[0].env);
    assert!(variables.as_array().unwrap().contains(&json!({"name": "HF_TOKEN", "value": "secret"})));
    for (from, to) in [("v2", COMMIT), ("hf:", "pvc:"), ("HF_TOKEN", "HF_HUB_OFFLINE")] {
        assert!(resolver(&ON_GPUS.replace(from, to)).is_none(), "{to}");
    }
}
