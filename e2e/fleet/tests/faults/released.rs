//! The operator goes on from the objects that the first release left in a cluster.

use std::{fs, time::Duration};

use anyhow::{Result, ensure};
use gleaner_crds::yaml;
use gleaner_e2e::{
    cluster::{Namespace, delete_namespaces, has_condition, kubectl, text},
    process::run,
    repository,
};
use gleaner_fleet::{Faults, manifests, until};
use serde_json::{Value, json};

use crate::{FLEET, operator};

const KINDS: [&str; 5] = ["gleanerconfigs", "modelprofiles", "trainingjobs", "onlineinferences", "offlineinferences"];
const NAMESPACES: [&str; 3] = ["ml", "search", "serving"];
const SEARCH: Namespace = Namespace("search");

/// Creates the stored objects of one kind. Owners have new UIDs here, so references to the old ones are left out.
fn restore(kind: &str) -> Result<()> {
    let path = repository().join(format!("e2e/released/version-1/cluster/{kind}.yaml"));
    let list: Value = yaml::from_str(&fs::read_to_string(path)?)?;
    for mut object in list["items"].as_array().cloned().unwrap_or_default() {
        let name = text(&object, "/metadata/name").to_owned();
        let namespace = object["metadata"]["namespace"].as_str().map(str::to_owned);
        object["metadata"] = json!({"name": name, "namespace": namespace});
        let status = object.as_object_mut().and_then(|fields| fields.remove("status"));
        run("kubectl", &["create", "--filename", "-"], &object.to_string())?;
        if let Some((namespace, status)) = namespace.zip(status) {
            let patch = json!({"status": status}).to_string();
            let target = ["--namespace", &namespace, "patch", kind, &name];
            run("kubectl", &[&target[..], &["--subresource=status", "--type=merge", "--patch", &patch]].concat(), "")?;
        }
    }
    Ok(())
}

fn resume() -> Result<()> {
    SEARCH.kubectl("label namespace search team=search")?;
    KINDS.into_iter().try_for_each(restore)?;
    let finished =
        || ["ja", "jc"].map(|name| SEARCH.get(&format!("goff {name}")).map(|mut it| it["status"].take()).ok());
    let mut expected = finished();
    // A complete job gains the fields that its release lacked.
    if let Some(status) = &mut expected[0] {
        status["completionTime"] = status["conditions"][0]["lastTransitionTime"].clone();
        status["rowsTotal"] = 8.into();
    }
    let _operator = operator(Faults::default())?;

    let job = until("the unfinished batch job goes on", Duration::from_millis(200), || SEARCH.get("job long-batch"))?;
    assert_eq!(job["spec"]["completions"], 8, "its output is laid out for 8 shards");
    until("the services and training jobs are reconciled", Duration::from_millis(200), || {
        SEARCH.get("deployment minilm-router")?;
        Namespace("serving").get("deployment ranker-router")?;
        has_condition(&Namespace("ml").get("gtj t2")?, "Lending=False/NoPods")
    })?;
    until("finished jobs stay so", Duration::from_millis(200), || {
        ensure!(finished() == expected, "{:?}", finished());
        Ok(())
    })?;
    ensure!(SEARCH.get("job ja-batch").is_err(), "a finished job was run again");
    ensure!(!kubectl("get gleaner --all-namespaces --output json")?.contains("Undecodable"));
    Ok(())
}

#[test]
fn the_first_releases_objects_are_resumed() -> Result<()> {
    NAMESPACES.into_iter().flat_map(manifests::namespace).try_for_each(|object| FLEET.apply([object]))?;
    let outcome = std::panic::catch_unwind(resume);
    kubectl("delete gleanerconfig default --ignore-not-found")?;
    delete_namespaces(&NAMESPACES)?;
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
