//! Resource names, labels and annotations that users and components rely on.

/// A pod requests this resource for a floor of dedicated cores, which only training overrides.
pub const SURPLUS_CORES: &str = "gleaner.dev/surplus-cores";
/// A pod requests this resource for a share of the offline zone.
pub const OFFLINE_SLOTS: &str = "gleaner.dev/offline-slots";

pub const NVIDIA_GPU: &str = "nvidia.com/gpu";
pub const NVIDIA_GPU_PRODUCT: &str = "nvidia.com/gpu.product";
pub const NVIDIA_GPU_MEMORY: &str = "nvidia.com/gpu.memory";
pub const NVIDIA_DRA_DRIVER: &str = "gpu.nvidia.com";

pub const KUEUE_QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";
/// Istio's sidecar container has this name.
pub const ISTIO_PROXY: &str = "istio-proxy";
/// Istio puts this annotation on the pods of its ambient mesh.
pub const ISTIO_AMBIENT_ANNOTATION: &str = "ambient.istio.io/redirection";

/// The one `GleanerConfig` has this name.
pub const CONFIG: &str = "default";

/// The operator's Deployment and its Lease have this name.
pub const OPERATOR: &str = "gleaner-operator";

/// The chart's pods carry this label.
pub const NAME_LABEL: (&str, &str) = ("app.kubernetes.io/name", "gleaner");
/// On the chart's pods, this label has one of the next three values.
pub const COMPONENT_LABEL: &str = "app.kubernetes.io/component";
pub const OPERATOR_COMPONENT: &str = "operator";
pub const CORES_AGENT: &str = "agent-cores";
pub const GPUS_AGENT: &str = "agent-gpus";
pub const COMPONENTS: [&str; 3] = [OPERATOR_COMPONENT, CORES_AGENT, GPUS_AGENT];
/// The operator, the agents, routers and workers serve `/metrics` on this port.
pub const METRICS_PORT: i32 = 9090;

pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "gleaner");
pub const TRAINING_JOB_LABEL: &str = "gleaner.dev/training-job";
pub const ONLINE_INFERENCE_LABEL: &str = "gleaner.dev/online-inference";
pub const OFFLINE_INFERENCE_LABEL: &str = "gleaner.dev/offline-inference";
/// On the pods of an `OnlineInference`, this label is `surplus`, `reserved`, `gpu` or `router`.
pub const ROLE_LABEL: &str = "gleaner.dev/role";
/// A replica carries this label while it is meant to get traffic, so that a user's own gateway can select it.
pub const ACTIVE_LABEL: (&str, &str) = ("gleaner.dev/active", "true");
pub const REVISION_LABEL: &str = "gleaner.dev/revision";

/// The value `"false"` keeps a pod from lending, whatever selects it.
pub const LEND_ANNOTATION: &str = "gleaner.dev/lend";
/// This holds a borrower's memory cap, as a quantity. A memory limit would cost the pod its BestEffort class.
pub const MEMORY_ANNOTATION: &str = "gleaner.dev/memory";
/// This sets how far an online borrower may grow above the cores that it requests.
pub const MAX_CORES_ANNOTATION: &str = "gleaner.dev/max-cores";
pub const PRIORITY_ANNOTATION: &str = "gleaner.dev/priority";
/// On a GPU replica, this holds a [`ClockSweep`](crate::ClockSweep) as JSON.
pub const SWEEP_ANNOTATION: &str = "gleaner.dev/sweep";
/// The value `"true"` on a node makes its GPUs agent let go of the driver.
pub const RELEASE_DRIVER_ANNOTATION: &str = "gleaner.dev/release-driver";
/// This records where a node is in its power cycle.
pub const POWER_ANNOTATION: &str = "gleaner.dev/power";

/// An agent gives this reason for leaving a GPU alone whose server reports far less time than the GPU works.
pub const IMPLAUSIBLE_METRICS: &str = "ImplausibleMetrics";
