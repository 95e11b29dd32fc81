//! Holds the pod that reads results to the restricted Pod Security profile. The job's author shapes that pod, but it is
//! created with the rights of whoever fetches, which admission may trust further: OpenShift admits any pod of an admin.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{Pod, PodSpec, Volume};
use kube::ResourceExt;
use serde_json::{Value, json};

const POD_FIELDS: &str = "activeDeadlineSeconds affinity automountServiceAccountToken containers enableServiceLinks \
    imagePullSecrets nodeSelector restartPolicy securityContext serviceAccountName terminationGracePeriodSeconds \
    tolerations volumes";
const SECURITY_FIELDS: &str = "fsGroup fsGroupChangePolicy runAsNonRoot seccompProfile";
const CONTAINER_FIELDS: &str = "args command env envFrom image imagePullPolicy name resources securityContext \
    terminationMessagePolicy volumeMounts";
const VOLUME_FIELDS: &str = "name configMap csi downwardAPI emptyDir ephemeral persistentVolumeClaim projected secret";

/// Removes the volumes that the profile forbids. Fails if the results are on one, or if the pod asks for more rights
/// than the operator gives it.
pub fn confine(pod: &mut Pod) -> Result<()> {
    let leaves_apparmor =
        pod.annotations().iter().any(|(key, value)| key.starts_with("container.apparmor.") && value == "unconfined");
    ensure!(!leaves_apparmor, "it turns AppArmor off");
    let spec = pod.spec.as_mut().context("it has no spec")?;
    check_rights(&json!(spec))?;
    remove_forbidden_volumes(spec)
}

fn check_rights(spec: &Value) -> Result<()> {
    ensure!(spec["containers"].as_array().is_some_and(|all| all.len() == 1), "it must have exactly one container");
    let security = &spec["securityContext"];
    let container = &spec["containers"][0];
    for (part, known) in [(spec, POD_FIELDS), (security, SECURITY_FIELDS), (container, CONTAINER_FIELDS)] {
        if let Some(field) = unknown_field(part, known) {
            bail!("it sets {field}; if the operator is newer than this command, upgrade the command");
        }
    }
    let unprivileged =
        json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}, "readOnlyRootFilesystem": true});
    let is_restricted = security["runAsNonRoot"] == true
        && security["seccompProfile"]["type"] == "RuntimeDefault"
        && container["securityContext"] == unprivileged;
    ensure!(is_restricted, "its securityContext is not the restricted one that the operator gives");
    Ok(())
}

/// The workers may need such a volume for their model or their input, neither of which this pod reads.
fn remove_forbidden_volumes(spec: &mut PodSpec) -> Result<()> {
    let is_allowed = |volume: &Volume| unknown_field(&json!(volume), VOLUME_FIELDS).is_none();
    let (allowed, forbidden): (Vec<_>, Vec<_>) = spec.volumes.take().into_iter().flatten().partition(is_allowed);
    spec.volumes = Some(allowed);
    let container = &mut spec.containers[0];
    let output = container.env.iter().flatten().rfind(|variable| variable.name == "GLEANER_OUTPUT");
    let output = output.and_then(|variable| variable.value.clone()).unwrap_or_default();
    let mounts = container.volume_mounts.get_or_insert_default();
    let holding = mounts.iter().filter(|mount| Path::new(&output).starts_with(&mount.mount_path));
    let holder = holding.max_by_key(|mount| mount.mount_path.len()).map(|mount| mount.name.clone());
    for Volume { name, .. } in &forbidden {
        ensure!(
            holder.as_ref() != Some(name),
            "the results are on the volume {name}, whose type the restricted Pod Security profile forbids; read them \
             in place, or write them to a claim"
        );
        mounts.retain(|mount| mount.name != *name);
    }
    Ok(())
}

fn unknown_field<'a>(object: &'a Value, known: &str) -> Option<&'a String> {
    object.as_object()?.keys().find(|field| known.split(' ').all(|name| name != field.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str = "{metadata: {annotations: {a: b}}, spec: {
        restartPolicy: Never,
        securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}, fsGroup: 65532},
        volumes: [{name: results, persistentVolumeClaim: {claimName: c}}, {name: models, hostPath: {path: /models}}],
        containers: [{name: reader, env: [{name: GLEANER_OUTPUT, value: /data/results/a}],
          volumeMounts: [{name: results, mountPath: /data/results}, {name: models, mountPath: /data}],
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}, readOnlyRootFilesystem: true}}]}}";

    fn confined(yaml: &str) -> Result<Value> {
        let mut pod: Pod = crate::objects::parse(yaml);
        confine(&mut pod)?;
        Ok(json!(pod.spec))
    }

    #[test]
    fn the_claim_stays_and_the_hosts_folder_goes() {
        let spec = confined(POD).unwrap();
        assert_eq!(spec["volumes"], json!([{"name": "results", "persistentVolumeClaim": {"claimName": "c"}}]));
        assert_eq!(spec["containers"][0]["volumeMounts"], json!([{"name": "results", "mountPath": "/data/results"}]));
    }

    #[test]
    fn a_pod_that_asks_for_more_is_refused() {
        for (old, new, cause) in [
            ("restartPolicy: Never", "hostPID: true", "it sets hostPID"),
            ("restartPolicy: Never", "initContainers: [{name: more}]", "it sets initContainers"),
            ("containers: [", "containers: [{name: more}, ", "exactly one container"),
            ("fsGroup: 65532", "runAsUser: 0", "it sets runAsUser"),
            ("name: reader", "name: reader, ports: [{containerPort: 80, hostPort: 80}]", "it sets ports"),
            ("runAsNonRoot: true", "runAsNonRoot: false", "securityContext"),
            ("RuntimeDefault", "Unconfined", "securityContext"),
            ("drop: [ALL]", "drop: [ALL], add: [SYS_ADMIN]", "securityContext"),
            ("a: b", "container.apparmor.security.beta.kubernetes.io/reader: unconfined", "AppArmor"),
            ("/data/results/a", "/data/a", "on the volume models"),
        ] {
            let error = confined(&POD.replace(old, new)).unwrap_err().to_string();
            assert!(error.contains(cause), "{new}: {error}");
        }
    }
}
