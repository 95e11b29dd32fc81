//! The objects that the first release stored.

use std::{fs, path::Path};

use gleaner_crds::{
    Backends, GleanerConfig, Mode, ModelProfile, NodePlan, OfflineInference, OnlineInference, Span, TrainingJob, yaml,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

fn stored(name: &str) -> Value {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../e2e/released/version-1/cluster");
    yaml::from_str(&fs::read_to_string(folder.join(name).with_extension("yaml")).unwrap()).unwrap()
}

/// Returns the paths of the stored values that are missing from what was read, or differ there.
fn losses(path: &str, stored: &Value, read: &Value) -> Vec<String> {
    match stored {
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, value)| losses(&format!("{path}.{key}"), value, &read[key])).collect()
        }
        Value::Array(items) => (0..items.len()).flat_map(|index| losses(path, &items[index], &read[index])).collect(),
        _ if stored == read || stored.as_f64().is_some_and(|number| read.as_f64() == Some(number)) => Vec::new(),
        _ if span(stored).is_some() && span(stored) == span(read) => Vec::new(),
        _ => vec![format!("{path}: {stored} became {read}")],
    }
}

fn span(value: &Value) -> Option<Span> {
    serde_json::from_value(value.clone()).ok()
}

fn lost_by<T: DeserializeOwned + Serialize>(stored: &Value) -> Vec<String> {
    losses("", stored, &serde_json::json!(serde_json::from_value::<T>(stored.clone()).unwrap()))
}

fn lost_from_list<T: DeserializeOwned + Serialize>(name: &str) -> Vec<String> {
    let items = stored(name)["items"].as_array().unwrap().clone();
    assert!(!items.is_empty());
    items.iter().flat_map(lost_by::<T>).collect()
}

#[test]
fn users_objects_are_read_whole() {
    let lost = [
        lost_from_list::<GleanerConfig>("gleanerconfigs"),
        lost_from_list::<ModelProfile>("modelprofiles"),
        lost_from_list::<OfflineInference>("offlineinferences"),
        lost_from_list::<OnlineInference>("onlineinferences"),
        lost_from_list::<TrainingJob>("trainingjobs"),
    ];
    assert_eq!(lost.concat(), [""; 0]);
}

#[test]
fn a_plan_keeps_its_trainers_borrowers_and_servers() {
    let plans: Vec<NodePlan> = serde_json::from_value(stored("nodeplans")["items"].take()).unwrap();
    let cores = &plans[1].spec.cores;
    let servers = &plans[1].spec.gpu_servers;
    assert_eq!((cores.mode, cores.trainers.len(), cores.borrowers.len(), servers.len()), (Mode::Enforce, 2, 2, 1));
    assert_eq!(plans[1].cores_status().unwrap().grants.len(), 2);
}

#[test]
fn routers_lists_are_read_whole() {
    for name in ["configmap-minilm-router", "configmap-ranker-router"] {
        let list: Value = stored(name)["data"][Backends::KEY].as_str().unwrap().parse().unwrap();
        assert_eq!(lost_by::<Backends>(&list), [""; 0]);
    }
}
