//! Answers the device plugin.

use std::path::Path;

use anyhow::Context;
use gleaner_crds::Mode;
use gleaner_kubelet::{
    lender::{
        Confined, Offer, OfferRequest, Pod,
        lender_server::{Lender, LenderServer},
    },
    socket,
    tonic::{self, Request, Response, Status, transport::Server},
};
use gleaner_policy::cores::offer::Supply;
use tokio::sync::watch;

use super::{State, reporting::LastStatus};

pub(super) fn serve(path: &Path, state: watch::Receiver<State>, last_status: LastStatus) -> anyhow::Result<()> {
    let incoming = socket::listen(path).with_context(|| format!("cannot listen on {}", path.display()))?;
    tokio::spawn(Server::builder().serve_with_incoming(LenderServer::new(Lending { state, last_status }), incoming));
    Ok(())
}

struct Lending {
    state: watch::Receiver<State>,
    last_status: LastStatus,
}

#[tonic::async_trait]
impl Lender for Lending {
    async fn get_offer(&self, _: Request<OfferRequest>) -> Result<Response<Offer>, Status> {
        let state = self.state.borrow();
        let plan = &state.planned.spec.cores;
        if plan.mode != Mode::Enforce || state.report.obstacle.is_some() {
            return Ok(Response::new(Offer::default()));
        }
        let admitted =
            || plan.borrowers.iter().zip(&state.report.borrowers).filter(|(_, it)| it.blocked_reason.is_none());
        // The offer uses the damped counts, since the kubelet writes each change of them to the Node.
        let last_status = &self.last_status.borrow().1;
        let supply = Supply {
            surplus_cores: last_status.surplus_cores as usize,
            online_limit: last_status.cores_for_replicas() as usize,
            level: state.report.restraint.level,
            free_memory: state.report.free_memory,
            promised_cores: admitted().map(|(borrower, _)| borrower.min_cores as usize).sum(),
            promised_slots: admitted().map(|(borrower, _)| borrower.offline_slots as usize).sum(),
        };
        Ok(Response::new(Offer { surplus_cores: supply.cores() as u32, offline_slots: supply.slots() as u32 }))
    }

    async fn await_confinement(&self, request: Request<Pod>) -> Result<Response<Confined>, Status> {
        let wanted = request.into_inner();
        let is_confined = |state: &State| {
            let mut borrowers = state.planned.spec.cores.borrowers.iter().zip(&state.report.borrowers);
            borrowers.any(|(planned, report)| {
                report.confined && planned.pod.namespace == wanted.namespace && planned.pod.name == wanted.name
            })
        };
        match self.state.clone().wait_for(is_confined).await {
            Ok(_) => Ok(Response::new(Confined {})),
            Err(_) => Err(Status::unavailable("the agent is stopping")),
        }
    }
}
