//! What the energy plan gives one service.

use std::{
    collections::{BTreeSet, HashSet},
    rc::Rc,
};

use gleaner_crds::ConditionUpdate;
use k8s_openapi::api::core::v1::NodeSelectorRequirement;

/// An assignment is one service's next step towards the plan.
#[derive(Clone, Debug)]
pub(super) struct Assignment {
    /// Each entry has a group of nodes, and the number of replicas to run among them.
    pub gpus: Vec<(Rc<BTreeSet<String>>, u32)>,
    /// Replicas are to leave these nodes.
    pub emptying: HashSet<String>,
    /// A replica could not start on these nodes, or on others of their type, so they get no new one for now.
    pub avoided: BTreeSet<String>,
    /// A replica could not start on any of the types of GPU that this step still uses.
    pub has_failed_everywhere: bool,
    /// The service is short of GPUs, so one pod should stay pending for a node that meets these rules, which makes an
    /// autoscaler add one.
    pub scale_up: Option<Vec<NodeSelectorRequirement>>,
    /// The number of lent cores is `None` until it is known whether they are of any use.
    pub cores: Option<u32>,
    pub rate: Option<f64>,
    /// The routers see a target missed.
    pub is_late: bool,
    /// Fewer replicas than this have been late at the top clock, whatever their profile says.
    pub fewest_active: usize,
    pub condition: ConditionUpdate,
}
