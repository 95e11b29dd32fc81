//! What the energy plan gives one service.

use std::{
    collections::{BTreeSet, HashSet},
    rc::Rc,
};

use gleaner_crds::ConditionUpdate;

/// One service's next step.
#[derive(Clone, Debug)]
pub(super) struct Assignment {
    /// The replicas to have among each group of nodes.
    pub gpus: Vec<(Rc<BTreeSet<String>>, u32)>,
    /// The nodes that replicas are to leave.
    pub emptying: HashSet<String>,
    /// It is short, and one pod should wait for any node, so that an autoscaler adds one.
    pub needs_scale_up: bool,
    /// `None` while it is not known whether they are any use.
    pub cores: Option<u32>,
    pub rate: Option<f64>,
    pub condition: ConditionUpdate,
}
