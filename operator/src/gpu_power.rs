//! What a node's GPUs draw, from the metrics page of its GPUs agent.

use std::collections::HashMap;

use gleaner_telemetry::scrape::Page;

const WATTS: &str = "gleaner_gpu_power_watts";
const HOLDER: &str = "gleaner_gpu_holder_info";
/// No GPU draws more than this, so a higher reading is a fault and counts as none.
const MOST_WATTS: f64 = 10_000.0;

#[derive(Clone, Debug, PartialEq)]
pub struct GpuPower {
    pub uuid: String,
    pub watts: f64,
    /// The namespace and name of the service whose ready replica held the GPU when it was read.
    pub holder: Option<(String, String)>,
}

pub fn read(page: &Page) -> Vec<GpuPower> {
    let holders = page.labelled(HOLDER, ["gpu", "inference_namespace", "inference"]);
    let holders: HashMap<_, _> = holders.map(|([uuid, namespace, name], _)| (uuid, (namespace, name))).collect();
    let readings = page.labelled(WATTS, ["gpu"]).filter(|(_, watts)| (0.0..MOST_WATTS).contains(watts));
    let gpu = |([uuid], watts): ([&str; 1], f64)| {
        let holder = holders.get(uuid).map(|&(namespace, name)| (namespace.into(), name.into()));
        GpuPower { uuid: uuid.into(), watts, holder }
    };
    readings.map(gpu).collect()
}

#[test]
fn each_sound_reading_is_kept_with_its_holder() {
    let page = r#"gleaner_gpu_holder_info{gpu="b",inference="chat",inference_namespace="team"} 1
gleaner_gpu_power_watts{gpu="a",product="NVIDIA H100"} 650.5
gleaner_gpu_power_watts{gpu="b",product="NVIDIA H100"} 200
gleaner_gpu_power_watts{gpu="c",product="NVIDIA H100"} NaN
gleaner_gpu_power_watts{gpu="d",product="NVIDIA H100"} 4294967"#;
    let expected = [("a", 650.5, None), ("b", 200.0, Some(("team".into(), "chat".into())))];
    assert_eq!(
        read(&Page(page.into())),
        expected.map(|(uuid, watts, holder)| GpuPower { uuid: uuid.into(), watts, holder })
    );
}
