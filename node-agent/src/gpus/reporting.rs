//! Turns each iteration's outcome into the `NodePlan`'s status and into metrics.

use std::{sync::Arc, time::Duration};

use gleaner_crds::{ConditionUpdate, GpuStatus, GpusStatus, NodePlanStatus, PlannedGpuServer, PodRef, conditions};
use gleaner_kubelet::pod_resources::PodResources;
use gleaner_node::gpus::{Fault, Gpu};
use gleaner_telemetry::Component;
use k8s_openapi::jiff::Timestamp;
use prometheus::{CounterVec, GaugeVec};
use tokio::sync::watch;

use super::{follower::ServerState, holdings::Directory};
use crate::{feeds::Planned, status::StatusWriter};

const STATUS_PERIOD: Duration = Duration::from_secs(2);
const LABELS: [&str; 2] = ["gpu", "product"];

pub struct Reporter {
    status: watch::Sender<(Arc<Planned>, GpusStatus)>,
    clock: GaugeVec,
    wanted_clock: GaugeVec,
    power: GaugeVec,
    energy: CounterVec,
    holder: GaugeVec,
}

impl Reporter {
    pub fn start(mut writer: StatusWriter, component: &Component) -> Self {
        let (status, latest) = watch::channel(<(Arc<Planned>, GpusStatus)>::default());
        tokio::spawn(async move {
            loop {
                let (planned, status) = latest.borrow().clone();
                writer.write(&planned, NodePlanStatus { cores: None, gpus: Some(status) }).await;
                tokio::time::sleep(STATUS_PERIOD).await;
            }
        });
        Self {
            status,
            clock: component.gauge("gleaner_gpu_clock_hertz", "The graphics clock that NVML reports.", &LABELS),
            wanted_clock: component.gauge(
                "gleaner_gpu_wanted_clock_hertz",
                "The clock that is locked, or would be in Observe.",
                &LABELS,
            ),
            power: component.gauge("gleaner_gpu_power_watts", "The power that NVML reports.", &LABELS),
            energy: component.counter("gleaner_gpu_energy_joules_total", "The energy that NVML has counted.", &LABELS),
            holder: component.gauge(
                "gleaner_gpu_holder_info",
                "1 for the service whose replica holds the GPU.",
                &["gpu", "inference_namespace", "inference"],
            ),
        }
    }

    pub fn report(&mut self, planned: Arc<Planned>, gpus: Result<Vec<Gpu>, Fault>, states: &[ServerState]) {
        let condition = match &gpus {
            Ok(_) => ConditionUpdate::new("NvmlAvailable", true, "Loaded", "NVML answers"),
            Err(fault) => ConditionUpdate::new("NvmlAvailable", false, fault.reason, &fault.message),
        };
        let holder = |gpu: &Gpu| states.iter().find(|state| state.uuids.contains(&gpu.uuid));
        let gpus: Vec<_> = gpus.unwrap_or_default().into_iter().map(|gpu| (holder(&gpu), gpu)).collect();
        self.update_metrics(&planned, &gpus);
        let profiles = states.iter().map(|state| &state.measured);
        let previous = self.status.borrow().1.conditions.clone();
        let status = GpusStatus {
            observed_generation: planned.generation,
            devices: gpus.into_iter().map(device_status).collect(),
            profiles: profiles.filter(|it| it.learned.is_some() || it.swept.is_some()).cloned().collect(),
            conditions: conditions(vec![condition], &previous, planned.generation, Timestamp::now()),
        };
        self.status.send_replace((planned, status));
    }

    fn update_metrics(&self, planned: &Planned, gpus: &[(Option<&ServerState>, Gpu)]) {
        [&self.clock, &self.wanted_clock, &self.power, &self.holder].into_iter().for_each(GaugeVec::reset);
        self.energy.reset();
        for (holder, Gpu { uuid, product, readings, .. }) in gpus {
            let labels = [uuid, product];
            let wanted = holder.and_then(|state| state.wanted_mhz);
            let hertz = |mhz: Option<u32>| mhz.map(|mhz| f64::from(mhz) * 1e6);
            let values = [hertz(readings.clock_mhz), hertz(wanted), readings.watts];
            for (gauge, value) in [&self.clock, &self.wanted_clock, &self.power].into_iter().zip(values) {
                value.inspect(|value| gauge.with_label_values(&labels).set(*value));
            }
            readings.joules.inspect(|joules| self.energy.with_label_values(&labels).inc_by(*joules));
            let is_holder = |server: &&PlannedGpuServer| holder.is_some_and(|it| it.measured.pod == server.pod);
            if let Some(server) = planned.spec.gpu_servers.iter().find(is_holder) {
                self.holder.with_label_values(&[uuid, &server.pod.namespace, &server.service]).set(1.0);
            }
        }
    }
}

/// Returns a state that names a trainer as the holder of its GPUs. No clock is ever wanted for them.
pub fn of_trainer(pod: &PodRef, allocations: &[PodResources], directory: Directory) -> ServerState {
    let own = allocations.iter().filter(|held| held.is(&pod.namespace, &pod.name));
    let uuids = own.flat_map(|held| directory.holdings(held)).filter_map(|holding| holding.uuid()).map(Into::into);
    ServerState::new(pod, uuids.collect(), "Training", "a training pod holds it, so its clock is left alone")
}

fn device_status((holder, gpu): (Option<&ServerState>, Gpu)) -> GpuStatus {
    let (reason, message) = match (&gpu.fault, holder) {
        (Some(fault), _) => (fault.reason, fault.message.as_str()),
        (None, Some(state)) => (state.reason, state.message.as_str()),
        (None, None) => ("NotOptedIn", "neither a service's ready replica nor a TrainingJob's pod holds it"),
    };
    let pod = holder.map(|state| state.measured.pod.clone());
    let reason = reason.into();
    let message = message.into();
    let memory_mib = gpu.memory_bytes.map(|bytes| (bytes >> 20) as i64);
    GpuStatus { uuid: gpu.uuid, product: gpu.product, memory_mib, mig: gpu.has_mig_on, pod, reason, message }
}

#[cfg(test)]
mod tests {
    use gleaner_kubelet::pod_resources::api::{ContainerDevices, ContainerResources};
    use gleaner_node::gpus::GpuTotals;

    use super::*;

    #[test]
    fn a_trainers_gpu_is_reported_with_its_pod() {
        let holder = |name: &str, uuid: &str| {
            let resource_name = gleaner_crds::names::NVIDIA_GPU.into();
            let devices = vec![ContainerDevices { resource_name, device_ids: vec![uuid.into()], topology: None }];
            let containers = vec![ContainerResources { devices, ..Default::default() }];
            PodResources { cpu_ids: Vec::new(), namespace: "ml".into(), name: name.into(), containers }
        };
        let pod = PodRef { namespace: "ml".into(), name: "llama-0".into(), uid: "1".into() };
        let directory = Directory { claimed: &[], totals: &GpuTotals::default() };
        let state = of_trainer(&pod, &[holder("other", "GPU-a"), holder("llama-0", "GPU-b")], directory);
        assert_eq!(state.uuids, ["GPU-b"]);
        let status = device_status((Some(&state), Gpu::default()));
        assert_eq!((status.reason.as_str(), status.pod), ("Training", Some(pod)));
    }
}
