//! The checks of buckets and models. Addresses are only compared with policies, and never dialled.

use kube::ResourceExt;

use super::{
    Facts,
    tests::{NONE, complaints, gpu_service},
};
use crate::objects::parse;

/// Adds the schedule `a/j`, whose pods run as a service account with these annotations.
fn schedule(facts: &mut Facts, input: &str, annotations: &str) {
    let job = format!("{{input: {{{input}}}, output: {{uri: 'pvc://c'}}, pod: {{serviceAccountName: own}}}}");
    facts.schedules = vec![parse(&format!(
        "{{metadata: {{name: j, namespace: a}}, spec: {{schedule: '@daily', jobTemplate: {{spec: {job}}}}}}}"
    ))];
    let account = format!("{{metadata: {{name: own, namespace: a, annotations: {{{annotations}}}}}}}");
    facts.service_accounts = Some(vec![parse(&account)]);
}

fn allow_only(facts: &mut Facts, cidr: &str) {
    facts.network_policies = Some(vec![parse(&format!(
        "{{metadata: {{namespace: a}}, spec: {{podSelector: {{matchLabels: {{app.kubernetes.io/managed-by: gleaner}}}},
          policyTypes: [Egress], egress: [{{to: [{{ipBlock: {{cidr: '{cidr}'}}}}]}}]}}}}"
    ))]);
}

#[test]
fn a_bucket_needs_a_secret_or_a_sign_of_identity() {
    for (scheme, sign) in [
        ("s3", "eks.amazonaws.com/role-arn: r"),
        ("gs", "iam.gke.io/gcp-service-account: r"),
        ("az", "azure.workload.identity/client-id: r"),
    ] {
        let uri = format!("uri: '{scheme}://b'");
        assert_eq!(complaints(|it| schedule(it, &uri, "")), ["Warning Storage a/j"]);
        assert_eq!(complaints(|it| schedule(it, &uri, sign)), NONE);
        assert_eq!(complaints(|it| schedule(it, &format!("{uri}, secretRef: {{name: k}}"), "")), NONE);
    }
    let with = |variable: &str| {
        complaints(|facts| {
            schedule(facts, "uri: 's3://b'", "");
            let env = gleaner_crds::yaml::from_str(&format!("[{{name: {variable}}}]")).unwrap();
            facts.schedules[0].spec.job_template.spec.pod.env = env;
        })
    };
    assert_eq!([with("AWS_ACCESS_KEY_ID"), with("AWS_REGION")], [vec![], vec!["Warning Storage a/j"]]);
}

#[test]
fn policies_must_let_pods_reach_their_identity() {
    let on_eks = |host: &str, cidr: &str| {
        complaints(|facts| {
            schedule(facts, "uri: 's3://b'", "");
            allow_only(facts, cidr);
            let variable =
                format!("{{name: AWS_CONTAINER_CREDENTIALS_FULL_URI, value: 'http://{host}/v1/credentials'}}");
            facts.pods.push(parse(&format!(
                "{{metadata: {{namespace: a}}, spec: {{serviceAccountName: own, containers: [{{name: c, env: [{variable}]}}]}}}}"
            )));
        })
    };
    assert_eq!(
        [on_eks("169.254.170.23", "169.254.170.23/32"), on_eks("[fd00:ec2::23]", "fd00:ec2::23/128")],
        [NONE; 2]
    );
    assert_eq!(on_eks("169.254.170.23", "10.0.0.0/8"), ["Failure Storage a/j"]);
    let on_gke = |agent: &str, cidr: &str| {
        complaints(|facts| {
            schedule(facts, "uri: 'gs://b'", "");
            allow_only(facts, cidr);
            facts.nodes[0].labels_mut().insert("iam.gke.io/gke-metadata-server-enabled".into(), "true".into());
            facts.pods.push(parse(&format!("{{metadata: {{name: {agent}, namespace: kube-system}}}}")));
        })
    };
    assert_eq!([on_gke("calico-x", "169.254.169.252/32"), on_gke("anetd-x", "169.254.169.254/32")], [NONE; 2]);
    assert_eq!(on_gke("anetd-x", "169.254.169.252/32"), ["Failure Storage a/j"]);
}

#[test]
fn an_unpinned_service_is_named() {
    let service = gpu_service("", "Unpinned=True/CommitUnknown");
    assert_eq!(complaints(|it| it.services = vec![service]), ["Warning Storage a/s"]);
}

#[test]
fn a_schedules_template_is_judged_like_a_job() {
    let mut facts = Facts::default();
    schedule(&mut facts, "uri: 'pvc://c'", "");
    facts.schedules[0].spec.job_template.spec.template =
        gleaner_crds::yaml::from_str("{spec: {containers: []}}").unwrap();
    assert_eq!(Vec::from_iter(facts.inference_namespaces()), ["a"]);
    assert_eq!(facts.templates().count(), 1);
}
