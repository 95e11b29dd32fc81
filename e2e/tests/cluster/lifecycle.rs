use anyhow::{Result, ensure};
use gleaner_e2e::{
    client,
    cluster::{self, Namespace, text},
    eventually,
    lending::Lending,
    node::{self, Container},
    stage::{components, of_both_agents},
};

pub fn every_component_serves_its_endpoints(namespace: Namespace) -> Result<()> {
    for (pod, _, port) in eventually("every component is ready", || components(namespace))? {
        let get = |path| client::get(&format!("http://{}:{port}/{path}", text(&pod, "/status/podIP")));
        assert_eq!([get("healthz")?, get("readyz")?], ["ok\n"; 2]);
        assert!(get("metrics")?.contains("gleaner_build_info"));
    }
    Ok(())
}

fn wait_until_in_force(lending: &Lending) -> Result<()> {
    eventually("cores are lent and a clock is locked", || {
        ensure!(!node::clock_locks()?.is_empty(), "no clock is locked");
        lending.is_in_force()
    })
}

/// The kubelet is stopped, so that no new agent can be what restores the node.
pub fn the_watchdogs_restore_the_node(lending: &Lending, signal: &str) -> Result<()> {
    wait_until_in_force(lending)?;
    let agents = of_both_agents("agent")?;
    node::shell("systemctl stop kubelet")?;
    agents.iter().try_for_each(|agent| agent.signal(signal))?;
    eventually(&format!("the node is restored after SIG{signal}"), || lending.is_restored())?;

    node::shell("systemctl start kubelet")?;
    wait_until_in_force(lending)?;
    eventually("the plugin has registered with the new kubelet", || {
        ensure!(
            cluster::allocatable("gleaner.dev/surplus-cores")? >= 2 && cluster::allocatable("nvidia.com/gpu")? == 2
        );
        Ok(())
    })
}

/// The server's own tests cover it, and the uninstall needs this replica to be the same one.
pub fn components_stop_cleanly_on_sigterm(namespace: Namespace, lending: &Lending) -> Result<()> {
    let mut stopped = eventually("every component runs", || {
        let others = components(namespace)?.into_iter().filter(|(_, name, _)| *name != "server");
        others.map(|(pod, name, _)| Ok((name, Container::named(&pod, name)?.alive()?))).collect::<Result<Vec<_>>>()
    })?;
    // Watchdogs first: one leaves only when its agent has.
    stopped.sort_by_key(|(name, _)| *name != "watchdog");
    let exits = node::Exits::watch()?;
    node::shell("systemctl stop kubelet")?;
    for (_, container) in &stopped {
        container.signal("TERM")?;
    }
    for (name, container) in &stopped {
        assert_eq!(eventually(&format!("{name} has stopped"), || exits.code_of(container))?, 0, "{name}");
    }
    lending.is_restored()?;
    node::shell("systemctl start kubelet")?;
    wait_until_in_force(lending)
}

pub fn uninstalling_restores_the_node(namespace: Namespace, lending: &Lending) -> Result<()> {
    wait_until_in_force(lending)?;
    eventually("every component answers", || {
        components(namespace)?.iter().try_for_each(|(pod, _, port)| {
            client::get(&format!("http://{}:{port}/readyz", text(pod, "/status/podIP"))).map(drop)
        })?;
        client::infer(&namespace.service_url("ranker")?)
    })?;
    cluster::uninstall()?;
    // The same container: training was neither fenced nor restarted.
    assert_eq!(lending.trainer.container.cpus()?, lending.trainer.own_cpus);
    assert_eq!(node::clock_locks()?, [].into());
    assert_eq!(namespace.kubectl("get pods --output name --selector gleaner.dev/role=surplus")?, "");
    assert!(namespace.get("pod own-borrower").is_err(), "a borrower was left unconfined");
    assert_eq!(cluster::kubectl("get nodeplans --output name")?, "");
    // Users' objects stay, and a GPU service goes on answering, at its default clock.
    namespace.get("trainingjob trainer")?;
    eventually("the GPU service still answers", || client::infer(&namespace.service_url("ranker")?))
}
