//! Node power and the power budget, as the operator has recorded them. No BMC is called.

use gleaner_crds::{GleanerConfigStatus, NodePower, PoweredNode, names};
use gleaner_policy::fleet::power::MOST_COMMANDS;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde_json::Value;

use super::{Check, Facts, Finding};
use crate::objects::condition;

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    let listed = facts.node_power().into_iter().flat_map(|all| all.nodes.iter().map(move |own| (all, own)));
    let status = facts.config.as_ref().and_then(|config| config.status.as_ref());
    listed
        .map(|(all, own)| of_node(facts, all, own).about(&own.name))
        .chain(status.into_iter().flat_map(budget))
        .collect()
}

/// Returns true if the node is off or on its way, so that its agents and its kubelet are not expected to answer.
pub(super) fn is_asleep(node: &Node) -> bool {
    matches!(record(node)["phase"].as_str(), Some("Stopping" | "Off" | "Waking"))
}

fn record(node: &Node) -> Value {
    node.annotations().get(names::POWER_ANNOTATION).and_then(|it| it.parse().ok()).unwrap_or_default()
}

fn of_node(facts: &Facts, all: &NodePower, own: &PoweredNode) -> Finding {
    let check = Check("Node power");
    let Some(node) = facts.node(&own.name) else {
        return check.warn("it is listed, but there is no such Node", "correct its name in nodePower, or remove it");
    };
    let hands_off = NodePower::HANDS_OFF_ANNOTATION;
    if node.annotations().get(hands_off).is_some_and(|value| value != "false") {
        let fix = format!("when the work on it is done, remove its annotation {hands_off}");
        return check.warn("it is marked hands off, so Gleaner powers it neither off nor on", fix);
    }
    let secret = own.secret_name.as_ref().unwrap_or(&all.secret_name);
    if facts.missing_secrets.contains(secret) {
        let fix = format!("create it in {}, with a username and a password", facts.release_namespace);
        return check.fail(format!("its Secret {secret} does not exist"), fix);
    }
    let record = record(node);
    if let Some(error) = record["error"].as_str() {
        let fix = match () {
            () if record["refusedLogins"].is_object() => {
                format!("correct the Secret {secret}; any edit has it tried again")
            }
            () if error.contains("UUID") || error.contains("is the machine") => {
                "correct its redfish address, or if you have checked that, set its uuid".into()
            }
            () if error.contains("certificate") => "pin its certificateSha256, or add ca.crt to the Secret".into(),
            () => "check its redfish address, and the BMC itself".into(),
        };
        return check.fail(format!("the last use of its BMC failed: {error}"), fix);
    }
    if record["phase"] == "Failed" {
        let are_tries_spent = record["commands"].as_u64() >= Some(MOST_COMMANDS.into());
        let message = if are_tries_spent {
            "it did not boot, and Gleaner has stopped trying"
        } else {
            "it did not power on or off within bootTimeout"
        };
        return check
            .fail(message, "look at its console, and power it on by hand; if it is only slow, raise bootTimeout");
    }
    check.pass("no trouble is recorded; a BMC is first called when its node is idle")
}

fn budget(status: &GleanerConfigStatus) -> impl Iterator<Item = Finding> {
    let check = Check("Power budget");
    let within = condition(&status.conditions, "WithinPowerBudget").map(|it| match it.reason.as_str() {
        "TrainingOverLimit" => check.fail(&it.message, "move or cap some training, or raise the limit"),
        "OverLimit" if status.enforced => {
            check.fail(&it.message, "wait for replicas to drain, and look for services that yield only their clocks")
        }
        "OverLimit" => {
            check.warn(&it.message, "to have inference yield, set GleanerConfig and its powerBudget to Enforce")
        }
        _ => check.pass(&it.message),
    });
    let guessed = condition(&status.conditions, "PowerMeasured").filter(|it| it.status == "False");
    let fix = "run the GPUs agent on every GPU node, and check each group's nodeSelector";
    within.into_iter().chain(guessed.map(|it| check.warn(&it.message, fix)))
}
