//! OpenShift's security context constraints, which refuse a pod before it exists.

use gleaner_crds::{names, openshift};
use k8s_openapi::api::core::v1::{Namespace, PodSpec};
use kube::ResourceExt;

use super::{Check, Facts, Finding};

const CHECK: Check = Check("OpenShift");

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    let of_templates = facts.templates().filter_map(|(owner, spec)| {
        let namespace = facts.namespace(owner.namespace.as_deref()?)?;
        let field = refused_field(namespace, spec)?;
        let fix = "remove it, or let the pods' service account use an SCC that allows it";
        let subject = format!("{}/{}", namespace.name_any(), owner.name.as_deref()?);
        Some(CHECK.warn(format!("restricted-v2 refuses its template's {field}"), fix).about(subject))
    });
    agents(facts).into_iter().chain(of_templates).collect()
}

fn agents(facts: &Facts) -> Option<Finding> {
    let namespace = &facts.release_namespace;
    openshift::users(facts.namespace(namespace).filter(|_| facts.is_installed())?)?;
    if [names::CORES_AGENT, names::GPUS_AGENT].into_iter().any(|agent| facts.component(agent).next().is_some()) {
        return Some(CHECK.pass("an SCC admits the agents"));
    }
    let fix = format!("oc -n {namespace} adm policy add-scc-to-user privileged -z gleaner-agent");
    Some(CHECK.fail("no agent has a pod, as happens if they may not use the SCC privileged", fix))
}

/// Returns a field that `restricted-v2` refuses in this namespace. On other clusters there is none.
fn refused_field(namespace: &Namespace, spec: &PodSpec) -> Option<&'static str> {
    let allowed_users = openshift::users(namespace)?;
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let own = containers.flat_map(|container| &container.security_context);
    let shared = spec.security_context.clone().unwrap_or_default();
    let mut users = own.clone().filter_map(|it| it.run_as_user).chain(shared.run_as_user);
    let mut added = own.clone().filter_map(|it| it.capabilities.as_ref()?.add.as_ref()).flatten();
    let fields = [
        ("runAsUser", users.any(|user| !allowed_users.contains(&user))),
        ("fsGroup", shared.fs_group.is_some() && shared.fs_group != openshift::fs_group(namespace)),
        ("privileged", own.clone().any(|it| it.privileged == Some(true))),
        ("capabilities", added.any(|capability| capability != "NET_BIND_SERVICE")),
        ("hostPath", spec.volumes.iter().flatten().any(|volume| volume.host_path.is_some())),
        ("host namespaces", [spec.host_ipc, spec.host_network, spec.host_pid].contains(&Some(true))),
    ];
    fields.into_iter().find(|(_, is_refused)| *is_refused).map(|(field, _)| field)
}
