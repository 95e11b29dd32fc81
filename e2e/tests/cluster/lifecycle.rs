use anyhow::{Result, ensure};
use gleaner_e2e::{
    client,
    cluster::{self, Namespace, text},
    eventually,
    lending::Lending,
    node::{self, Container, Pace},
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

/// The kubelet is stopped, so that no new agent can do the watchdogs' work. `signal` is KILL or STOP.
pub fn the_watchdogs_throttle_borrowers_and_reset_clocks(lending: &Lending, signal: &str) -> Result<()> {
    wait_until_in_force(lending)?;
    let agents = of_both_agents("agent")?;
    node::shell("systemctl stop kubelet")?;
    let grants = lending.suspend_agents(&agents)?;
    agents.iter().try_for_each(|agent| agent.signal(signal))?;
    eventually(&format!("borrowers are throttled where they were, and clocks are reset, after SIG{signal}"), || {
        ensure!(node::clock_locks()?.is_empty(), "a clock is still locked");
        lending.is_throttled_on(grants)
    })?;

    node::shell("systemctl start kubelet")?;
    wait_until_in_force(lending)?;
    eventually("the plugin has registered with the new kubelet", || {
        ensure!(
            cluster::allocatable("gleaner.dev/surplus-cores")? >= 2 && cluster::allocatable("nvidia.com/gpu")? == 2
        );
        Ok(())
    })
}

/// The server is left out: its own tests cover it, and the uninstall needs this replica to be the same one.
pub fn components_stop_cleanly_on_sigterm(namespace: Namespace, lending: &Lending) -> Result<()> {
    let stopped = eventually("every component runs", || {
        let others = components(namespace)?.into_iter().filter(|(_, name, _)| *name != "server");
        others.map(|(pod, name, _)| Ok((name, Container::named(&pod, name)?.alive()?))).collect::<Result<Vec<_>>>()
    })?;
    let terminate = |names: &[&str]| {
        stopped.iter().filter(|(name, _)| names.contains(name)).try_for_each(|(_, it)| it.signal("TERM"))
    };
    let agents = of_both_agents("agent")?;
    let exits = node::Exits::watch()?;
    node::shell("systemctl stop kubelet")?;
    // A watchdog leaves only when its agent has.
    terminate(&["watchdog"])?;
    let grants = lending.suspend_agents(&agents)?;
    terminate(&["agent"])?;
    agents.iter().try_for_each(|agent| agent.signal("CONT"))?;
    terminate(&["operator", "device-plugin", "router"])?;
    for (name, container) in &stopped {
        assert_eq!(eventually(&format!("{name} has stopped"), || exits.code_of(container))?, 0, "{name}");
    }
    lending.replica.is(Pace::Running, grants.replica)?;
    // The agent can take one more turn before it sees the signal, and resize the offline zone in it.
    let worker = lending.worker.state()?;
    assert!(worker.pace == Pace::Throttled && worker.cpus.len() <= 4, "the worker is {worker}");
    lending.trainer.is_untouched()?;
    assert_eq!(node::clock_locks()?, [].into());
    node::shell("systemctl start kubelet")?;
    wait_until_in_force(lending)
}

pub fn uninstalling_drains_borrowers_and_resets_clocks(namespace: Namespace, lending: &Lending) -> Result<()> {
    wait_until_in_force(lending)?;
    eventually("every component answers", || {
        components(namespace)?.iter().try_for_each(|(pod, _, port)| {
            client::get(&format!("http://{}:{port}/readyz", text(pod, "/status/podIP"))).map(drop)
        })?;
        client::infer(&namespace.service_url("ranker")?)
    })?;
    cluster::uninstall()?;
    // This reads the same container, so training was not restarted either.
    lending.trainer.is_untouched()?;
    assert_eq!(node::clock_locks()?, [].into());
    assert_eq!(namespace.kubectl("get pods --output name --selector gleaner.dev/role=surplus")?, "");
    assert!(namespace.get("pod own-borrower").is_err(), "a borrower was left behind");
    assert_eq!(cluster::kubectl("get nodeplans --output name")?, "");
    // Users' objects stay, and a GPU service goes on answering, at its default clock.
    namespace.get("trainingjob trainer")?;
    eventually("the GPU service still answers", || client::infer(&namespace.service_url("ranker")?))
}
