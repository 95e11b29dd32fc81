//! One of the two extended resources. Its device IDs are stable numbers, not CPUs.

use std::{
    collections::BTreeSet,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use gleaner_kubelet::{
    device_plugin::{Resource, api::ContainerAllocateResponse},
    lender::{Pod, lender_client::LenderClient},
    pod_resources::{Lister, PodResources},
    tonic::{self, Status, transport::Channel},
};
use gleaner_policy::cores::offer::{SlowTotal, device_numbers};
use tokio::sync::watch;

pub struct LentResource {
    pub name: &'static str,
    id_prefix: &'static str,
    counts: Mutex<Counts>,
    devices: watch::Sender<Vec<String>>,
    is_registered: AtomicBool,
    agent: LenderClient<Channel>,
    kubelet: Lister,
}

struct Counts {
    total: SlowTotal,
    /// These devices were allocated when the kubelet last listed its pods.
    listed: BTreeSet<usize>,
    /// These devices have been allocated since.
    just_allocated: BTreeSet<usize>,
}

impl LentResource {
    pub fn new(
        name: &'static str,
        id_prefix: &'static str,
        settle: Duration,
        agent: LenderClient<Channel>,
        kubelet: Lister,
    ) -> Self {
        let counts = Counts { total: SlowTotal::new(settle), listed: BTreeSet::new(), just_allocated: BTreeSet::new() };
        let counts = Mutex::new(counts);
        let devices = watch::Sender::default();
        Self { name, id_prefix, counts, devices, is_registered: AtomicBool::new(false), agent, kubelet }
    }

    /// Updates the device list, and returns its length. `pods` is `None` while the kubelet is unreachable.
    pub fn refresh(&self, now: Duration, offered: usize, pods: Option<&[PodResources]>) -> usize {
        let mut counts = self.counts();
        if let Some(pods) = pods {
            counts.listed = self.numbers(pods.iter().flat_map(|pod| pod.device_ids(self.name)));
            // This list may be older than the latest allocations, so they count until the next one.
            let recent = std::mem::take(&mut counts.just_allocated);
            counts.listed.extend(recent);
        }
        let allocated = &counts.just_allocated | &counts.listed;
        let numbers = device_numbers(counts.total.observe(now, offered), &allocated);
        let ids: Vec<_> = numbers.iter().map(|number| format!("{}{number}", self.id_prefix)).collect();
        self.devices.send_if_modified(|current| std::mem::replace(current, ids.clone()) != ids);
        ids.len()
    }

    pub fn is_registered(&self) -> bool {
        self.is_registered.load(Ordering::Relaxed)
    }

    fn numbers<'a>(&self, ids: impl Iterator<Item = &'a str>) -> BTreeSet<usize> {
        ids.filter_map(|id| id.strip_prefix(self.id_prefix)?.parse().ok()).collect()
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[tonic::async_trait]
impl Resource for LentResource {
    fn name(&self) -> &str {
        self.name
    }

    fn devices(&self) -> watch::Receiver<Vec<String>> {
        self.devices.subscribe()
    }

    fn allocate(&self, ids: &[String]) -> ContainerAllocateResponse {
        self.counts().just_allocated.extend(self.numbers(ids.iter().map(String::as_str)));
        ContainerAllocateResponse::default()
    }

    async fn pre_start(&self, ids: &[String]) -> Result<(), Status> {
        // The kubelet names only the devices.
        let holds_them = |pod: &PodResources| ids.iter().any(|id| pod.device_ids(self.name).contains(id.as_str()));
        let Some(PodResources { namespace, name, .. }) = self.kubelet.list().await?.into_iter().find(holds_them) else {
            return Err(Status::failed_precondition(format!("{} must be requested by a main container", self.name)));
        };
        match self.agent.clone().await_confinement(Pod { namespace, name }).await {
            Ok(_) => Ok(()),
            Err(status) => Err(Status::unavailable(format!(
                "Gleaner has no cores for this pod: training needs them, the node has no memory to spare for it, or GleanerConfig does not let it borrow ({})",
                status.message()
            ))),
        }
    }

    fn registered(&self, is_registered: bool) {
        self.is_registered.store(is_registered, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use gleaner_kubelet::socket;

    use super::*;

    #[tokio::test]
    async fn an_allocated_device_stays_until_a_list_that_is_surely_later_lacks_it() {
        // Neither channel connects before its first call, and none is made.
        let agent = LenderClient::new(socket::channel("/nowhere/lender.sock".as_ref(), Duration::ZERO).unwrap());
        let kubelet = Lister::new("/nowhere".as_ref()).unwrap();
        let resource = LentResource::new("cores", "core-", Duration::ZERO, agent, kubelet);
        resource.allocate(&["core-3".into()]);
        let no_pods: &[PodResources] = &[];
        let lists = [None, None, Some(no_pods), None, Some(no_pods)];
        assert_eq!(lists.map(|pods| resource.refresh(Duration::ZERO, 0, pods)), [1, 1, 1, 1, 0]);
    }
}
