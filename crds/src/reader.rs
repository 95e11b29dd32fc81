//! Where the operator describes the pod in which `gleaner fetch` reads a job's output.

pub const CONTAINER: &str = "reader";
/// The ConfigMap has the pod under this key.
pub const KEY: &str = "pod.json";

/// Returns the ConfigMap's name. It has the kind in it, since a job and a schedule may share a name.
pub fn config_map_name(kind: &str, name: &str) -> String {
    format!("{name}.{}-reader", kind.to_lowercase())
}
