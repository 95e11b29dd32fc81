//! Nodes, in zones whose members count against the same limits.

use std::collections::HashMap;

use gleaner_crds::{PowerBudget, PowerGroup};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use crate::cluster::{Snapshot, nodes};

/// A node's zone is kept between passes, since finding it tries every group's selector.
#[derive(Default)]
pub(super) struct Zones {
    /// Each zone has its limits.
    pub limits: Vec<Vec<usize>>,
    groups: Vec<PowerGroup>,
    /// Each node's name maps to the resource version that was looked at, and to its zone.
    of_nodes: HashMap<String, (Option<String>, usize)>,
}

impl Zones {
    pub fn follow(&mut self, snapshot: &Snapshot, budget: &PowerBudget) {
        if self.groups != budget.groups {
            *self = Self { groups: budget.groups.clone(), ..Self::default() };
        }
        self.of_nodes.retain(|name, (version, _)| {
            snapshot.node(name).is_some_and(|it| it.metadata.resource_version == *version)
        });
        for node in &snapshot.all.nodes {
            if self.of_nodes.contains_key(nodes::name(node)) {
                continue;
            }
            let limits = budget.limits_of(node.labels());
            let zone = self.limits.iter().position(|known| *known == limits).unwrap_or_else(|| {
                self.limits.push(limits);
                self.limits.len() - 1
            });
            self.of_nodes.insert(node.name_any(), (node.resource_version(), zone));
        }
    }

    /// Returns the zone of a node of the snapshot that was last followed.
    pub fn of(&self, node: &Node) -> usize {
        self.of_nodes[nodes::name(node)].1
    }

    pub fn limits_of(&self, node: &Node) -> &[usize] {
        &self.limits[self.of(node)]
    }
}
