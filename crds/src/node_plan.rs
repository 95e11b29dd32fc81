use std::{fmt, time::Duration};

use gleaner_policy::cores::reporting::Report;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    ClaimedGpu, GpuType, GpusStatus, GuardLevel, GuardRegime, Mode, Percent, PlannedGpuServer, ProgressCounter,
    ProgressLog,
};

/// The operator's plan for one node. People read it; they do not write it.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "gleaner.dev",
    version = "v1alpha1",
    kind = "NodePlan",
    status = "NodePlanStatus",
    shortname = "gnp",
    category = "gleaner",
    doc = "The operator's plan for one node, and its agents' reports. People read it; they do not write it.",
    printcolumn(name = "Mode", type_ = "string", json_path = ".spec.cores.mode"),
    printcolumn(name = "Cores", type_ = "integer", json_path = ".status.cores.topology.cores"),
    printcolumn(name = "Surplus", type_ = "integer", json_path = ".status.cores.surplusCores"),
    printcolumn(name = "Training", type_ = "string", json_path = ".status.cores.zones.training"),
    printcolumn(name = "Online", type_ = "string", json_path = ".status.cores.zones.online"),
    printcolumn(name = "Offline", type_ = "string", json_path = ".status.cores.zones.offline"),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.cores.conditions[?(@.type==\"Lending\")].reason"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase", default)]
pub struct NodePlanSpec {
    /// Who trains and who borrows.
    pub cores: CorePlan,
    /// The pods whose GPUs are governed.
    #[schemars(length(max = 128))]
    pub gpu_servers: Vec<PlannedGpuServer>,
    /// The GPU driver is being replaced, or the GPUs are being reset or partitioned, so the agent must let go of them.
    pub releases_driver: bool,
    /// The GPUs that DRA has allocated here, except for admin access. They are listed while the node trains or is governed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub claimed_gpus: Vec<ClaimedGpu>,
    /// The node's GPUs, as its ResourceSlices or its agent last described them. NVIDIA's node labels take precedence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_type: Option<GpuType>,
}

impl NodePlan {
    pub fn cores_status(&self) -> Option<&CoresStatus> {
        self.status.as_ref()?.cores.as_ref()
    }

    pub fn gpus_status(&self) -> Option<&GpusStatus> {
        self.status.as_ref()?.gpus.as_ref()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct CorePlan {
    /// Disabled unless a training pod on this node has opted in.
    pub mode: Mode,
    /// The pods that lend.
    pub trainers: Vec<PlannedTrainer>,
    /// The TrainingJobs of those pods.
    #[schemars(length(max = 1024))]
    pub jobs: Vec<PlannedJob>,
    /// The pods that borrow, in the order in which they are served.
    pub borrowers: Vec<PlannedBorrower>,
    /// The CPU requests, in thousandths, of other pods that ask for a whole CPU or more. They are never lent.
    #[schemars(range(min = 0))]
    pub neighbour_millicpus: i64,
    /// The memory requests of other pods that ask for 1Gi or more. They are never lent.
    #[schemars(range(min = 0))]
    pub neighbour_memory_bytes: i64,
    /// The longest that the agent waits before it reports a small rise in its surplus. It grows with the cluster.
    #[schemars(range(min = 0))]
    pub patience_seconds: i32,
}

impl CorePlan {
    pub fn longest_report_delay(&self) -> Duration {
        Duration::from_secs(self.patience_seconds.unsigned_abs().into())
    }
}

impl Default for CorePlan {
    fn default() -> Self {
        Self {
            mode: Mode::Disabled,
            trainers: Vec::new(),
            jobs: Vec::new(),
            borrowers: Vec::new(),
            neighbour_millicpus: 0,
            neighbour_memory_bytes: 0,
            patience_seconds: 0,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct PodRef {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub name: String,
    /// The pod's UID, by which its cgroup is found.
    pub uid: String,
}

impl fmt::Display for PodRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlannedTrainer {
    /// The pod.
    pub pod: PodRef,
    /// The most cautious mode of the jobs that select it.
    pub mode: Mode,
    /// Cores that it keeps, however idle it is.
    #[schemars(range(min = 0))]
    pub min_cores: i32,
    /// Its CPU request, in thousandths.
    #[schemars(range(min = 0))]
    pub requested_millicpus: i64,
    /// Its memory request.
    #[serde(default)]
    #[schemars(range(min = 0))]
    pub memory_bytes: i64,
    /// It keeps its whole request while this is true.
    pub warming_up: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlannedJob {
    /// Its namespace and name.
    pub name: String,
    /// Its UID, by which its samples are known.
    pub uid: String,
    /// The most that lending may slow it.
    pub max_slowdown: Percent,
    /// What borrowers may do. The agent may be stricter.
    pub regime: GuardRegime,
    /// Its pods on this node.
    #[serde(default)]
    pub pods: Vec<PodRef>,
    /// True if they use the host's network, whose traffic says nothing of their progress.
    #[serde(default)]
    pub host_network: bool,
    /// True if it has pods on other nodes too.
    #[serde(default)]
    pub spans_nodes: bool,
    /// How its log shows the step, if not in a form that the agent knows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<ProgressLog>,
    /// Its progress counter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counter: Option<ProgressCounter>,
    /// The addresses of its pods on this node, one of which may serve the counter.
    #[serde(default)]
    pub addresses: Vec<String>,
    /// If the job has a single GPU, the pod that holds it. That GPU's utilisation may then stand for progress.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_pod: Option<PodRef>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlannedBorrower {
    /// The pod.
    pub pod: PodRef,
    /// Its floor of dedicated cores. Zero for offline work.
    #[schemars(range(min = 0))]
    pub min_cores: i32,
    /// How many cores it may grow to. For offline work, zero means no limit.
    #[schemars(range(min = 0))]
    pub max_cores: i32,
    /// What its service's load calls for. The agent gives more if it finds the pod busier.
    #[serde(default)]
    #[schemars(range(min = 0))]
    pub wanted_cores: i32,
    /// Its share of the offline zone.
    #[schemars(range(min = 0))]
    pub offline_slots: i32,
    /// Spare cores go to the highest.
    #[serde(default)]
    pub priority: i32,
    /// Its memory cap.
    #[schemars(range(min = 0))]
    pub memory_bytes: i64,
    /// With no cores it is frozen if this is true, and throttled otherwise.
    pub freezable: bool,
}

/// What the node's agents last reported.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodePlanStatus {
    /// From the cores agent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cores: Option<CoresStatus>,
    /// From the GPUs agent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpus: Option<GpusStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct CoresStatus {
    /// The generation of the plan in force.
    pub observed_generation: i64,
    /// The node's processors.
    pub topology: TopologySummary,
    /// The version of the node's cgroups, v1 or v2. Absent if the agent cannot use them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroups: Option<String>,
    /// Cores that training does not need, or the least of them while that wobbles. In Observe, they would be lent.
    pub surplus_cores: i32,
    /// The most of those that the guard lets online replicas have. Absent if they may have them all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub online_limit: Option<i32>,
    /// The CPUs of each zone.
    pub zones: Zones,
    /// The strictest level of the node's jobs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guard_level: Option<GuardLevel>,
    /// What each borrower has.
    pub grants: Vec<GrantStatus>,
    /// Lending.
    pub conditions: Vec<Condition>,
}

impl CoresStatus {
    /// Returns the number of surplus cores that online replicas may have.
    pub fn cores_for_replicas(&self) -> u32 {
        self.surplus_cores.min(self.online_limit.unwrap_or(i32::MAX)).unsigned_abs()
    }
}

impl Report for CoresStatus {
    fn has_same_facts(&self, other: &Self) -> bool {
        fn facts(it: &CoresStatus) -> impl PartialEq {
            let grant = |it: &'_ GrantStatus| {
                (it.pod.uid.clone(), it.cpus.is_empty(), it.dedicated_cores > 0, it.starved, it.blocked_reason.clone())
            };
            let grants: Vec<_> = it.grants.iter().map(grant).collect();
            (it.observed_generation, &it.topology, &it.cgroups, it.guard_level, &it.conditions, grants)
        }
        // Where replicas want the whole surplus, their shares wobble with it.
        let follows_surplus = |(own, others): (&GrantStatus, &GrantStatus)| {
            let change = own.dedicated_cores.cmp(&others.dedicated_cores);
            change.is_eq() || change == self.surplus_cores.cmp(&other.surplus_cores)
        };
        facts(self) == facts(other) && self.grants.iter().zip(&other.grants).all(follows_surplus)
    }

    fn count(&self) -> u32 {
        self.surplus_cores.unsigned_abs()
    }

    fn with_count(&self, count: u32) -> Self {
        Self { surplus_cores: count as i32, ..self.clone() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct TopologySummary {
    /// Physical cores.
    pub cores: i32,
    /// Logical CPUs.
    pub cpus: i32,
    /// NUMA nodes that have CPUs.
    pub numa_nodes: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Zones {
    /// Kept for training and for pods that nobody opted in.
    pub training: String,
    /// Dedicated to online replicas.
    pub online: String,
    /// The rest.
    pub offline: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GrantStatus {
    /// The borrower.
    pub pod: PodRef,
    /// Its CPUs. Empty while it is left without cores.
    pub cpus: String,
    /// The cores that it has to itself, when the surplus is as reported. Zero in the offline zone.
    #[serde(default)]
    pub dedicated_cores: i32,
    /// It should be evicted, since it has long been without cores or its memory is needed.
    pub starved: bool,
    /// Why it has no cores, if that is not for want of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocked_reason: Option<String>,
}

#[test]
fn a_grant_that_only_follows_the_surplus_is_no_new_fact() {
    let status = |surplus_cores, dedicated_cores| {
        let pod = PodRef { namespace: "a".into(), name: "b".into(), uid: "c".into() };
        let grants = vec![GrantStatus { pod, cpus: "0".into(), dedicated_cores, ..GrantStatus::default() }];
        CoresStatus { surplus_cores, grants, ..CoresStatus::default() }
    };
    let is_same = |(surplus, dedicated)| status(8, 4).has_same_facts(&status(surplus, dedicated));
    assert_eq!([(9, 4), (9, 5), (7, 3)].map(is_same), [true; 3]);
    assert_eq!([(8, 5), (9, 3), (7, 0)].map(is_same), [false; 3]);
}
