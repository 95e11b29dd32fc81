//! Istio's sidecars. Gleaner dials pods by their addresses, which a sidecar refuses under strict mTLS. One would also
//! cost a borrower its BestEffort class, and could keep a Job from finishing.

use super::{METRICS_PORT, Template};

impl Template {
    /// Asks for no sidecar, unless the template has a wish of its own.
    pub fn decline_sidecar(&mut self) {
        const INJECT: &str = "sidecar.istio.io/inject";
        // The annotation is the older form, and the label would override it.
        if self.metadata.annotations.as_ref().is_none_or(|annotations| !annotations.contains_key(INJECT)) {
            self.metadata.labels.get_or_insert_default().entry(INJECT.into()).or_insert_with(|| "false".into());
        }
    }

    /// Leaves a router's sidecar only the clients' requests, so that the mesh's policies still guard the service. The
    /// operator's polls go around it, and so do the calls to replicas, which it could reroute or send twice.
    pub fn confine_sidecar_to_clients(&mut self) {
        let annotations = self.metadata.annotations.get_or_insert_default();
        annotations.entry("traffic.sidecar.istio.io/includeOutboundIPRanges".into()).or_default();
        let ports = annotations.entry("traffic.sidecar.istio.io/excludeInboundPorts".into()).or_default();
        *ports = format!("{ports},{METRICS_PORT}").trim_start_matches(',').into();
    }
}
