//! The labels follow `internal/lm/resource.go` of NVIDIA/k8s-device-plugin, and the slices and classes follow
//! NVIDIA/k8s-dra-driver-gpu.

use gleaner_crds::{GpuType, names::NVIDIA_GPU};

use super::{
    Snapshot,
    draining::{DrainClass, drain_class},
    nodes,
};

/// The documents are the classes of NVIDIA's chart, a NIC's class, and a claim template in `a` for each.
pub const CLASSES: &str = r#"
{kind: DeviceClass, metadata: {name: gpu}, spec: {selectors: [{cel: {expression: "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'"}}]}}
---
{kind: DeviceClass, metadata: {name: mig}, spec: {selectors: [{cel: {expression: "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig'"}}]}}
---
{kind: DeviceClass, metadata: {name: nic}, spec: {selectors: [{cel: {expression: "device.driver == 'dra.net'"}}]}}
---
{kind: ResourceClaimTemplate, metadata: {name: gpu, namespace: a}, spec: {spec: {devices: {requests: [{exactly: {deviceClassName: gpu}}]}}}}
---
{kind: ResourceClaimTemplate, metadata: {name: mig, namespace: a}, spec: {spec: {devices: {requests: [{exactly: {deviceClassName: mig}}]}}}}
---
{kind: ResourceClaimTemplate, metadata: {name: nic, namespace: a}, spec: {spec: {devices: {requests: [{exactly: {deviceClassName: nic}}]}}}}"#;

/// Returns a slice of this many GPUs.
pub fn slice(node: &str, product: &str, gpus: u32) -> String {
    let device = |minor| {
        format!(
            "{{name: gpu-{minor}, capacity: {{memory: {{value: 40Gi}}}},
               attributes: {{type: {{string: gpu}}, uuid: {{string: GPU-{minor}}}, productName: {{string: {product}}}}}}}"
        )
    };
    let devices = (0..gpus).map(device).collect::<Vec<_>>().join(", ");
    format!(
        "{{kind: ResourceSlice, metadata: {{name: {node}-{gpus}}}, spec: {{nodeName: {node}, pool: {{generation: 1}}, devices: [{devices}]}}}}"
    )
}

fn snapshot(documents: &[&str]) -> Snapshot {
    Snapshot::from_yaml(&documents.join("\n---\n"))
}

fn node(labels: &str, gpus: u32) -> String {
    format!(
        "{{kind: Node, metadata: {{name: n, labels: {{{labels}}}}}, status: {{allocatable: {{nvidia.com/gpu: {gpus}}}}}}}"
    )
}

fn offered(documents: &[&str]) -> u32 {
    let snapshot = snapshot(documents);
    snapshot.gpus_offered(&snapshot.all.nodes[0], NVIDIA_GPU)
}

fn type_to_plan(documents: &[&str]) -> GpuType {
    let snapshot = snapshot(documents);
    snapshot.gpu_type_to_plan(&snapshot.all.nodes[0]).unwrap()
}

#[test]
fn a_time_sliced_card_is_one_gpu() {
    let count = |labels| offered(&[&node(labels, 8)]);
    assert_eq!(count("nvidia.com/gpu.product: L4-SHARED, nvidia.com/gpu.replicas: '4'"), 2);
    assert_eq!(count("nvidia.com/gpu.product: L4, nvidia.com/gpu.replicas: '4'"), 8);
    assert_eq!(count("cloud.google.com/gke-max-shared-clients-per-gpu: '8'"), 1);
    assert_eq!(count("cloud.google.com/gke-max-shared-clients-per-gpu: '0'"), 8);
    let counted = "{kind: NodePlan, metadata: {name: n}, spec: {gpuType: {product: L4, cards: 2}}}";
    assert_eq!(offered(&[&node("", 8), counted]), 2);
}

#[test]
fn with_no_labels_the_agent_tells_the_type_and_it_outlasts_the_driver() {
    let report = |mig: bool| {
        let gpu = format!(
            "{{uuid: a, product: 'NVIDIA A100-SXM4-40GB (x)', memoryMiB: 40960, mig: {mig}, reason: a, message: a}}"
        );
        format!("{{kind: NodePlan, metadata: {{name: n}}, spec: {{}}, status: {{gpus: {{devices: [{gpu}]}}}}}}")
    };
    let product = "NVIDIA-A100-SXM4-40GB-x";
    let whole = GpuType { product: product.into(), memory_mib: Some(40960), cards: Some(1), dra: false };
    assert_eq!(type_to_plan(&[&node("", 1), &report(false)]), whole);
    let partitioned = type_to_plan(&[&node("cloud.google.com/gke-gpu-partition-size: 1g.5gb", 7), &report(true)]);
    assert_eq!(partitioned, GpuType { product: format!("{product}-MIG-1g.5gb"), ..GpuType::default() });

    let silent = "{kind: NodePlan, metadata: {name: n}, spec: {gpuType: {product: L4, dra: true}}, status: {gpus: {}}}";
    assert_eq!(
        type_to_plan(&[&node("", 0), silent]),
        GpuType { product: "L4".into(), dra: true, ..GpuType::default() }
    );
    assert!(!type_to_plan(&[&node("", 1), silent]).dra);
}

#[test]
fn only_the_newest_slices_untainted_gpus_are_offered() {
    let newer = slice("n", "L4", 3).replace("generation: 1", "generation: 2");
    let newer = newer.replace("name: gpu-0,", "name: gpu-0, taints: [{effect: NoSchedule}],");
    assert_eq!(offered(&[&node("", 0), &slice("n", "L4", 8), &newer, &slice("other", "L4", 4)]), 2);
}

#[test]
fn a_claim_counts_what_it_asks_for_and_then_what_it_was_given_once() {
    let held = |request: &str, status: &str| {
        let claim = format!(
            "{{kind: ResourceClaim, metadata: {{name: c, namespace: a}}, spec: {{devices: {{requests: [{request}]}}}}, status: {{{status}}}}}"
        );
        let pod = "{kind: Pod, metadata: {name: p, namespace: a}, spec: {containers: [], resourceClaims: [{name: g, resourceClaimName: c}]}}";
        let snapshot = snapshot(&[CLASSES, &slice("n", "L4", 8), &claim, pod]);
        snapshot.gpus_held(&snapshot.all.pods[0], NVIDIA_GPU)
    };
    let two = "{exactly: {deviceClassName: gpu, count: 2}}";
    assert_eq!(
        held(&format!("{two}, {{exactly: {{deviceClassName: nic}}}}, {{exactly: {{deviceClassName: mig}}}}"), ""),
        2
    );
    assert_eq!(held("{firstAvailable: [{deviceClassName: gpu, count: 4}, {deviceClassName: gpu}]}", ""), 4);
    assert_eq!(held("{exactly: {deviceClassName: gpu, allocationMode: All}}", ""), 8);
    assert_eq!(held("{exactly: {deviceClassName: gpu, allocationMode: All, adminAccess: true}}", ""), 0);
    let given = |first_pod: &str| {
        let results = "{driver: gpu.nvidia.com, pool: n, device: gpu-0}, {driver: dra.net, pool: n, device: gpu-1}";
        held(
            two,
            &format!(
                "allocation: {{devices: {{results: [{results}]}}}}, reservedFor: [{{resource: pods, name: {first_pod}}}]"
            ),
        )
    };
    assert_eq!([given("p"), given("another")], [1, 0]);
}

#[test]
fn a_pod_with_a_claim_or_a_slice_is_work_even_if_it_is_safe_to_evict() {
    let class = |owner: &str, spec: &str| {
        let pod = format!(
            "{{kind: Pod, spec: {{{spec}}}, metadata: {{name: p, namespace: a, ownerReferences: [{{kind: {owner}}}],
               annotations: {{cluster-autoscaler.kubernetes.io/safe-to-evict: 'true'}}}}}}"
        );
        let snapshot = snapshot(&[CLASSES, &pod]);
        drain_class(&snapshot, &snapshot.all.pods[0])
    };
    let claiming = |template: &str| format!("resourceClaims: [{{name: g, resourceClaimTemplateName: {template}}}]");
    let mig = "containers: [{name: c, resources: {limits: {nvidia.com/mig-1g.5gb: 1}}}]";
    assert_eq!([&claiming("gpu"), &claiming("unread"), mig].map(|spec| class("Job", spec)), [DrainClass::Work; 3]);
    assert_eq!(
        [class("Job", ""), class("DaemonSet", &claiming("nic"))],
        [DrainClass::Evictable, DrainClass::PartOfNode]
    );
}

/// The labels are those that `pkg/mig/reconfigure/reconfigure.go` of NVIDIA/mig-parted writes.
#[test]
fn the_driver_is_released_while_mig_is_changed() {
    let is_released = |labels: &str| nodes::must_release_driver(&snapshot(&[&node(labels, 1)]).all.nodes[0]);
    let states = ["pending", "rebooting", "success", "failed"];
    assert_eq!(states.map(|it| is_released(&format!("nvidia.com/mig.config.state: {it}"))), [true, true, false, false]);
    let values = ["paused-for-mig-change", "paused-for-driver-upgrade", "true", "false"];
    assert_eq!(
        values.map(|it| is_released(&format!("nvidia.com/gpu.deploy.dcgm: '{it}'"))),
        [true, true, false, false]
    );
}
