//! `gleaner doctor`: reads the cluster once, changes nothing, and judges what it has read.

mod autoscalers;
mod dra;
mod facts;
#[cfg(test)]
mod fleet_tests;
mod flows;
#[cfg(test)]
mod gpu_tests;
mod gpus;
mod installation;
mod ipv6;
mod istio;
mod kueue;
mod network_policy;
mod nodes;
mod openshift;
#[cfg(test)]
mod platform_tests;
mod power;
mod quotas;
mod runs;
mod selector;
mod storage;
#[cfg(test)]
mod storage_tests;
#[cfg(test)]
mod tests;

use std::{collections::HashSet, fmt};

use anyhow::{Result, ensure};
use clap::Args;
use kube::api::ObjectMeta;
use serde::Serialize;

use self::facts::Facts;
use crate::{
    connection::Connection,
    output::{Format, count},
};

const MOST_SUBJECTS_SHOWN: usize = 3;

/// Each check is a pure function of the facts, in a module of its own. It finds nothing if its system is absent.
const CHECKS: &[fn(&Facts) -> Vec<Finding>] = &[
    installation::check,
    nodes::check,
    dra::check,
    selector::check,
    power::check,
    autoscalers::check,
    quotas::check,
    storage::check,
    flows::check,
    ipv6::check,
    istio::check,
    kueue::check,
    openshift::check,
    runs::check,
];

#[derive(Args)]
pub struct Options {
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
enum Verdict {
    Pass,
    /// The check could not be made.
    Unknown,
    /// Gleaner works, but less well than it could.
    Warning,
    Failure,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    /// The finding applies to these nodes, namespaces or pods. The list is empty if it applies to the cluster.
    subjects: Vec<String>,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    fix: Option<String>,
}

#[derive(Serialize)]
struct Diagnosis {
    findings: Vec<Finding>,
}

/// Names one check that is made of the cluster.
#[derive(Clone, Copy)]
struct Check(&'static str);

impl Check {
    fn pass(self, message: impl ToString) -> Finding {
        Finding { check: self.0, verdict: Verdict::Pass, subjects: Vec::new(), message: message.to_string(), fix: None }
    }

    fn unknown(self, message: impl ToString) -> Finding {
        Finding { verdict: Verdict::Unknown, ..self.pass(message) }
    }

    fn warn(self, message: impl ToString, fix: impl ToString) -> Finding {
        Finding { verdict: Verdict::Warning, fix: Some(fix.to_string()), ..self.pass(message) }
    }

    fn fail(self, message: impl ToString, fix: impl ToString) -> Finding {
        Finding { verdict: Verdict::Failure, ..self.warn(message, fix) }
    }
}

impl Finding {
    fn about(self, subject: impl ToString) -> Self {
        Self { subjects: vec![subject.to_string()], ..self }
    }

    fn about_object(self, object: &ObjectMeta) -> Self {
        self.about([&object.namespace, &object.name].map(|it| it.as_deref().unwrap_or_default()).join("/"))
    }
}

pub async fn run(options: &Options, connection: &Connection) -> Result<()> {
    let diagnosis = diagnose(&Facts::gather(&connection.client().await?, connection.namespace.clone()).await?);
    options.output.print(&diagnosis)?;
    let failures = diagnosis.findings.iter().filter(|finding| finding.verdict == Verdict::Failure).count();
    ensure!(failures == 0, "{} failed", count(failures as i32, "check"));
    Ok(())
}

/// Runs every check. The worst findings come last, where a terminal leaves them in view. Those that differ only in
/// their subjects are merged.
fn diagnose(facts: &Facts) -> Diagnosis {
    let unreadable = facts.unreadable.iter().map(|why| Check("Access").unknown(why));
    let mut findings = Vec::<Finding>::new();
    for new in CHECKS.iter().flat_map(|check| check(facts)).chain(unreadable) {
        match findings
            .iter_mut()
            .find(|it| (it.check, it.verdict, &it.message) == (new.check, new.verdict, &new.message))
        {
            Some(same) => same.subjects.extend(new.subjects),
            None => findings.push(new),
        }
    }
    for finding in &mut findings {
        let mut seen = HashSet::new();
        finding.subjects.retain(|subject| seen.insert(subject.clone()));
    }
    findings.sort_by_key(|finding| finding.verdict);
    Diagnosis { findings }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding { check, verdict, subjects, message, fix } in &self.findings {
            let mark = match verdict {
                Verdict::Pass => "ok",
                Verdict::Unknown => "?",
                Verdict::Warning => "warn",
                Verdict::Failure => "FAIL",
            };
            let (shown, rest) = subjects.split_at(subjects.len().min(MOST_SUBJECTS_SHOWN));
            let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            let colon = if shown.is_empty() { "" } else { ": " };
            writeln!(f, "{mark:5} {check:13} {}{more}{colon}{message}", shown.join(", "))?;
            fix.iter().try_for_each(|fix| writeln!(f, "{:19} Fix: {fix}", ""))?;
        }
        Ok(())
    }
}
