//! A node's power, in words.

use gleaner_crds::{NodePower, names};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde_json::Value;

pub(super) fn in_words(node: &Node) -> Vec<String> {
    let annotations = node.annotations();
    let record: Value = annotations.get(names::POWER_ANNOTATION).and_then(|it| it.parse().ok()).unwrap_or_default();
    let hands_off = annotations.get(NodePower::HANDS_OFF_ANNOTATION).filter(|value| *value != "false");
    let sentences = [
        record["phase"].as_str().map(|phase| format!("Its power phase is {phase}.")),
        hands_off.map(|_| format!("It has {}, so its BMC is left alone.", NodePower::HANDS_OFF_ANNOTATION)),
        record["error"]
            .as_str()
            .map(|error| format!("The last use of its BMC failed: {}.", error.trim_end_matches('.'))),
    ];
    sentences.into_iter().flatten().collect()
}

#[test]
fn a_node_is_told_its_phase_its_hold_and_its_bmcs_error() {
    let node = crate::objects::parse(
        r#"{metadata: {annotations: {gleaner.dev/power: '{"phase": "Off", "error": "busy"}', gleaner.dev/power-hands-off: 'true'}}}"#,
    );
    assert_eq!(
        in_words(&node).join(" "),
        "Its power phase is Off. It has gleaner.dev/power-hands-off, so its BMC is left alone. The last use of its BMC failed: busy."
    );
}
