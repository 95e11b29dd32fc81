//! A replica that is to be deleted first leaves the routers' list, and is deleted once they have stopped using it.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::Context;
use crate::cluster::pods;

/// The map gives the time at which each replica's drain began, by the replica's name.
#[derive(Default)]
pub(super) struct Drains(HashMap<String, Duration>);

impl Drains {
    pub fn drained<'a>(&mut self, context: &Context, leaving: &[&'a Pod]) -> Vec<&'a Pod> {
        let began = |pod: &&Pod| (pod.name_any(), self.0.get(&pod.name_any()).copied().unwrap_or(context.now()));
        self.0 = leaving.iter().map(began).collect();
        let is_in_use = |pod: &Pod| {
            let uses = |router| match context.loads.and_then(|loads| loads.of(router)) {
                Some(load) => load.pods.contains(&pod.name_any()),
                None => pods::is_ready(router),
            };
            // The limit ends the wait for an endless stream, or for a router that cannot be polled.
            let limit = context.service.spec.scaling.drain_for.0;
            let has_time = context.now().saturating_sub(self.0[&pod.name_any()]) < limit;
            has_time && pods::is_ready(pod) && context.routers().any(uses)
        };
        leaving.iter().copied().filter(|pod| !is_in_use(pod)).collect()
    }
}
