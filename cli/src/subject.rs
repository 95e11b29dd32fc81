//! The object that a command is about, named as for kubectl.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use gleaner_crds::TrainingJob;
use kube::{Api, Client, ResourceExt, api::ListParams};

use crate::objects::{self, in_words};

#[derive(Args)]
pub struct Reference {
    /// The object, such as onlineinference/minilm or gon/minilm
    #[arg(value_name = "KIND/NAME", num_args = 1..=2, required = true)]
    object: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    Training,
    Online,
    Offline,
    Scheduled,
    Node,
}

impl FromStr for Subject {
    type Err = anyhow::Error;

    fn from_str(kind: &str) -> Result<Self> {
        Ok(match kind.to_lowercase().trim_end_matches(".gleaner.dev").trim_end_matches('s') {
            "trainingjob" | "gtj" => Self::Training,
            "onlineinference" | "gon" => Self::Online,
            "offlineinference" | "goff" => Self::Offline,
            "scheduledinference" | "gsi" => Self::Scheduled,
            "node" | "no" | "nodeplan" | "gnp" => Self::Node,
            _ => bail!(
                "there is no kind {kind:?}; the kinds are trainingjob, onlineinference, offlineinference, \
                 scheduledinference and node"
            ),
        })
    }
}

impl Reference {
    /// Returns the kind and the name.
    pub fn parse(&self) -> Result<(Subject, String)> {
        let object = self.object.join("/");
        let (kind, name) = object.split_once('/').context("name an object as KIND/NAME, such as gon/minilm")?;
        let subject = kind.parse()?;
        let is_name = !name.is_empty() && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it));
        ensure!(is_name, "{name:?} is not an object's name");
        Ok((subject, name.into()))
    }
}

/// Returns the `TrainingJob` with this name, or else the one that selects a workload of this name. The jobs that
/// `lenders` makes have a hash in their names, which nobody knows by heart.
pub async fn training_job(client: &Client, name: &str) -> Result<TrainingJob> {
    let api = Api::<TrainingJob>::default_namespaced(client.clone());
    match api.get_opt(name).await.map_err(in_words)? {
        Some(job) => Ok(job),
        None => of_workload(objects::list(api, ListParams::default()).await?, name)
            .with_context(|| format!("cannot find the TrainingJob {name} in {}", client.default_namespace())),
    }
}

fn of_workload(jobs: Vec<TrainingJob>, workload: &str) -> Result<TrainingJob> {
    let names = |jobs: &[TrainingJob]| jobs.iter().take(10).map(ResourceExt::name_any).collect::<Vec<_>>().join(", ");
    let (mut found, others): (Vec<_>, Vec<_>) = jobs.into_iter().partition(|job| {
        let labels = job.spec.selector.iter().flat_map(|selector| &selector.match_labels);
        labels.flat_map(|labels| labels.values()).any(|value| value == workload)
    });
    match found.len() {
        0 if others.is_empty() => bail!("that namespace has none"),
        0 => bail!("that namespace has {}", names(&others)),
        1 => Ok(found.remove(0)),
        _ => bail!("it could be any of {}", names(&found)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_found_by_its_workloads_name_unless_that_is_ambiguous() {
        let job = |name: &str, run: &str| {
            objects::parse(&format!(
                "{{metadata: {{name: {name}}}, spec: {{selector: {{matchLabels: {{team: ml, run: {run}}}}}}}}}"
            ))
        };
        let find = |workload| {
            let jobs = vec![job("llama-3-0a1b2c3d", "Llama_3"), job("bert-4e5f6a7b", "bert")];
            of_workload(jobs, workload).map_or_else(|error| error.to_string(), |job| job.name_any())
        };
        assert_eq!(find("Llama_3"), "llama-3-0a1b2c3d");
        assert_eq!(find("ml"), "it could be any of llama-3-0a1b2c3d, bert-4e5f6a7b");
        assert_eq!(find("gpt"), "that namespace has llama-3-0a1b2c3d, bert-4e5f6a7b");
    }
}
