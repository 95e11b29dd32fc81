//! What each node can do, by its agents' reports and its kubelet's settings.

use std::collections::BTreeSet;

use gleaner_crds::{CoresStatus, NodePlan, main_container, names};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use super::{Check, Facts, Finding, gpus, power};
use crate::objects::{self, condition};

/// Node agents that write pods' cpusets are recognised by these words in their images' names.
const RIVALS: [&str; 6] =
    ["koordlet", "katalyst-agent", "nri-resource-policy", "cri-resmgr", "crane-agent", "vc-agent"];

/// Returns the nodes that have GPUs, an agent's report or a trainer. If there are none, it returns all nodes.
/// Those that Gleaner has put to sleep are left out.
pub(super) fn of_interest(facts: &Facts) -> impl Iterator<Item = &Node> {
    let in_use = facts.plans.iter().filter(|plan| plan.status.is_some() || !plan.spec.cores.trainers.is_empty());
    let mut names: BTreeSet<_> = in_use.map(ResourceExt::name_any).collect();
    names.extend(facts.nodes.iter().filter(|node| gpus::has_gpus(facts, node)).map(ResourceExt::name_any));
    let awake = facts.nodes.iter().filter(|node| !power::is_asleep(node));
    awake.filter(move |node| names.is_empty() || names.contains(&node.name_any()))
}

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    of_interest(facts).flat_map(|node| of_node(facts, node).into_iter().map(|it| it.about(node.name_any()))).collect()
}

fn of_node(facts: &Facts, node: &Node) -> Vec<Finding> {
    let name = node.name_any();
    if let Some(unsupported) = platform(facts, node) {
        return vec![unsupported];
    }
    let plan = facts.plan(node);
    let cores = plan.and_then(NodePlan::cores_status);
    let report = plan.and_then(NodePlan::gpus_status);
    let mut findings = vec![cpu_policy(facts, &name), rivals(facts, &name, cores)];
    findings.push(
        agent(facts, &name, "cores", cores.is_some()).or(cores.map(cgroups)).unwrap_or_else(|| unseen("cgroups")),
    );
    if gpus::has_gpus(facts, node) {
        findings.extend(gpus::of_node(facts, node));
        match agent(facts, &name, "gpus", report.is_some()) {
            Some(trouble) => findings.push(trouble),
            None => findings.extend(report.map_or_else(|| vec![unseen("NVML")], gpus::nvml)),
        }
    }
    findings
}

fn platform(facts: &Facts, node: &Node) -> Option<Finding> {
    let check = Check("Platform");
    let info = node.status.as_ref()?.node_info.as_ref()?;
    let architecture = info.architecture.as_str();
    if !matches!(architecture, "amd64" | "arm64" | "") || info.operating_system == "windows" {
        let message = format!("Gleaner does not run on {}/{architecture}", info.operating_system);
        return Some(check.warn(message, "none is needed: the chart puts no pod there"));
    }
    let operator = main_container(facts.component(names::OPERATOR_COMPONENT).next()?.spec.as_ref()?)?;
    let built = operator.env.iter().flatten().find(|it| it.name == "GLEANER_IMAGE_ARCHITECTURES")?.value.as_ref()?;
    (!built.contains(architecture)).then(|| {
        let fix = format!(
            "add {architecture} to ARCHITECTURES when you build the image, and to the chart's image.architectures"
        );
        check.warn(format!("the image lacks {architecture}, so the chart puts no pod there"), fix)
    })
}

fn unseen(check: &'static str) -> Finding {
    Check(check).unknown("only its agent can tell, and the chart is not installed")
}

/// Returns what keeps a node's agent from reporting, if anything. `half` is `cores` or `gpus`.
fn agent(facts: &Facts, node: &str, half: &str, has_reported: bool) -> Option<Finding> {
    let check = Check("Agents");
    let component = if half == "cores" { names::CORES_AGENT } else { names::GPUS_AGENT };
    let labels = if half == "cores" { "" } else { " gpus.nodeLabels," };
    let logs = |pod: &Pod| format!("kubectl -n {} logs {}", pod.namespace().unwrap_or_default(), pod.name_any());
    match facts.agent_on(node, component) {
        None if !facts.is_installed() => None,
        None => Some(check.warn(
            format!("it has no {half} agent"),
            format!("if it should, see the chart's {half}.enabled,{labels} {half}.nodeSelector and agents.tolerations"),
        )),
        Some(pod) if !objects::is_ready(pod) => {
            let why = objects::why_not_running(pod).map(|why| format!(": {why}")).unwrap_or_default();
            Some(check.fail(
                format!("its {half} agent is not ready{why}"),
                format!("check the chart's kubeletRoot; {}", logs(pod)),
            ))
        }
        Some(pod) => (!has_reported).then(|| check.fail(format!("its {half} agent has not reported"), logs(pod))),
    }
}

fn cgroups(status: &CoresStatus) -> Finding {
    let check = Check("cgroups");
    let lending = condition(&status.conditions, "Lending");
    let (reason, message) = lending.map_or(("", ""), |it| (it.reason.as_str(), it.message.as_str()));
    match reason {
        "UnsupportedCgroups" => check.fail(message, "boot the node with cgroup v2, and its cpuset controller on"),
        "UnknownLayout" => {
            check.fail(message, "run the kubelet with cgroupsPerQOS, and the systemd or cgroupfs driver")
        }
        "CgroupWriteFailed" => check.fail(message, "free space in /run, and let the agent write /sys/fs/cgroup"),
        "KubeletUnreachable" => check.fail(message, "set the chart's kubeletRoot to the kubelet's --root-dir"),
        "MemoryShort" => check.warn(message, "none is needed: lending resumes when memory is free"),
        _ if status.cgroups.as_deref() == Some("v1") => check
            .warn("on v1, a borrower's restarted container is unconfined for up to half a second", "move to cgroup v2"),
        _ => check.pass(format!("{}, which the agent can use", status.cgroups.as_deref().unwrap_or("a version"))),
    }
}

fn cpu_policy(facts: &Facts, node: &str) -> Finding {
    let check = Check("CPU policy");
    let config = match facts.kubelets.get(node) {
        Some(Ok(config)) => config,
        Some(Err(why)) => return check.unknown(format!("cannot read the kubelet's configuration: {why}")),
        None => return check.unknown("the kubelet was not asked"),
    };
    match config["cpuManagerPolicy"].as_str() {
        _ if config["cgroupsPerQOS"] == false => {
            check.fail("pods have no cgroups of their own", "set the kubelet's cgroupsPerQOS")
        }
        Some("static") => check.pass("static: trainers' exclusive cores are lent, and other pods' never"),
        _ => check.pass("none: borrowers are confined to the shared cores that other pods leave idle"),
    }
}

fn rivals(facts: &Facts, node: &str, status: Option<&CoresStatus>) -> Finding {
    let check = Check("cpusets");
    let fix = "turn its CPU management off there, or leave the node out of GleanerConfig's nodeSelector";
    let lending = status.and_then(|status| condition(&status.conditions, "Lending"));
    let pods = facts.pods.iter().filter(|pod| objects::node_of(pod) == Some(node));
    let mut images =
        pods.flat_map(|pod| &pod.spec).flat_map(|spec| &spec.containers).filter_map(|it| it.image.as_ref());
    let rival = images.find_map(|image| RIVALS.into_iter().find(|rival| image.contains(rival)));
    match (lending.filter(|it| it.reason == "CpusetContention"), rival) {
        (Some(contention), _) => check.fail(&contention.message, fix),
        (_, Some(rival)) => check.warn(format!("{rival} runs there, and may rewrite them"), fix),
        _ => check.pass("no other program is known to write them"),
    }
}
