//! What the power budget withholds. The loops read it from `GleanerConfig`'s status, so it outlives a leader.

use gleaner_crds::{GleanerConfigStatus, HeldBack, Mode, PowerBudget};
use kube::Resource;

use super::Snapshot;

impl Snapshot {
    /// Returns the power budget, unless it or Gleaner is disabled.
    pub fn power_budget(&self) -> Option<&PowerBudget> {
        self.config.power_budget.as_ref().filter(|budget| budget.mode.min(self.config.mode) != Mode::Disabled)
    }

    pub fn enforces_power_budget(&self) -> bool {
        self.power_budget().is_some_and(|budget| budget.mode.min(self.config.mode) == Mode::Enforce)
    }

    pub fn config_status(&self) -> Option<&GleanerConfigStatus> {
        self.all.configs.first()?.status.as_ref()
    }

    /// Returns the status if it is to be acted on. What was only observed, perhaps under other limits, never is.
    fn enforced_status(&self) -> Option<&GleanerConfigStatus> {
        self.config_status().filter(|status| status.enforced && self.enforces_power_budget())
    }

    /// Returns what is withheld from the object. In `Observe`, nothing is.
    pub fn held_back<K: Resource<DynamicType = ()>>(&self, object: &K) -> Option<&HeldBack> {
        let metadata = object.meta();
        let is_own = |it: &&HeldBack| {
            Some(&it.name) == metadata.name.as_ref()
                && Some(&it.namespace) == metadata.namespace.as_ref()
                && it.kind == K::kind(&())
        };
        self.enforced_status()?.held_back.iter().find(is_own)
    }

    pub fn has_capped_clocks<K: Resource<DynamicType = ()>>(&self, service: &K) -> bool {
        self.held_back(service).is_some_and(|it| it.clocks_capped)
    }

    pub fn is_offline_paused_on(&self, node: &str) -> bool {
        let status = self.enforced_status();
        status.is_some_and(|it| it.offline_paused_on.binary_search_by_key(&node, String::as_str).is_ok())
    }
}
