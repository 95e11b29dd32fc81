//! A fleet, its services and their load. docs/simulate.md gives the format.

mod budget;
mod file;
mod profiled;

use std::{collections::BTreeMap, fs, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gleaner_crds::{PowerBudget, yaml};
use gleaner_policy::fleet::energy::interpolate;
use k8s_openapi::jiff::Timestamp;

use self::file::{File, VERSION, line_of};
use super::{
    table::{self, Table},
    traces::{self, Traces},
};

const MOST_FILE_BYTES: u64 = 64 << 20;
/// Steps times services times kinds of server may not exceed this.
const MOST_WORK: f64 = 5e7;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub name: String,
    pub score_from: f64,
    pub score_until: f64,
    pub step_seconds: f64,
    /// With `None`, the planner's own hold time is used.
    pub hold_seconds: Option<f64>,
    pub max_utilisation: f64,
    pub noise: f64,
    pub host: Host,
    /// Each kind of server is listed with its GPU and count, in the order that the baselines prefer them.
    pub servers: Vec<(String, u32)>,
    pub services: Vec<Service>,
    pub lent_cores: u32,
    pub watts_per_core: f64,
    /// Only the policy `Gleaner` keeps to these limits.
    pub power_budget: Option<PowerBudget>,
    /// Each kind of server has the labels by which the budget's groups select it.
    pub labels: Vec<BTreeMap<String, String>>,
    /// This much counts against the cluster's limit, and is no part of any policy's energy.
    pub training_watts: f64,
    /// The trace begins at this time, or else at midnight in the budget's time zone.
    pub start_time: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug)]
pub struct Host {
    pub idle_watts: f64,
    pub load_watts: f64,
    pub off_watts: f64,
    pub boot_seconds: f64,
}

#[derive(Clone, Debug)]
pub struct Service {
    pub name: String,
    pub priority: i32,
    pub trace: Vec<(f64, f64)>,
    pub placings: Vec<Placing>,
    /// A request's cost in core-seconds is given only if lent cores can meet the service's target.
    pub core_seconds: Option<f64>,
}

/// Describes a service's model on one kind of server.
#[derive(Clone, Debug)]
pub struct Placing {
    pub servers: usize,
    pub capacity: f64,
    /// Each level of [`Tuning`] has a curve of GPU watts against the rate.
    pub curves: [Vec<(f64, f64)>; 3],
}

/// Says how a server's GPUs are managed.
#[derive(Clone, Copy, Debug)]
pub enum Tuning {
    Stock,
    Clocks,
    ClocksAndGpus,
}

/// Maps a policy, a model and a GPU to a power curve.
type Curves = BTreeMap<[String; 3], Vec<(f64, f64)>>;

impl Service {
    pub fn rate(&self, time: f64) -> f64 {
        interpolate(&self.trace, time)
    }

    pub fn peak(&self) -> f64 {
        self.trace.iter().map(|(_, rate)| *rate).fold(0.0, f64::max)
    }
}

impl Placing {
    /// Returns the power that a server draws at this rate, above the host's idle power.
    pub fn watts(&self, host: Host, tuning: Tuning, rate: f64) -> f64 {
        interpolate(&self.curves[tuning as usize], rate) + host.load_watts * rate / self.capacity
    }
}

impl Scenario {
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&path.display().to_string(), &read(path)?, |name| {
            let path = path.parent().unwrap_or(path).join(name.replace('\\', "/"));
            Ok((path.display().to_string(), read(&path)?))
        })
    }

    pub fn example() -> Result<Self> {
        Self::parse("the built-in example", include_str!("../../../example/scenario.yaml"), |name| {
            let curves = include_str!("../../../example/curves.csv");
            let trace = include_str!("../../../example/rates.csv");
            Ok((name.into(), if name == "curves.csv" { curves } else { trace }.into()))
        })
    }

    pub fn scored_hours(&self) -> f64 {
        (self.score_until - self.score_from) / 3600.0
    }

    /// Parses a scenario. For a file that it refers to, `open` returns a name for messages, and the text.
    fn parse(name: &str, text: &str, open: impl Fn(&str) -> Result<(String, String)>) -> Result<Self> {
        let at = |words: &[&str]| format!("{name}:{}", line_of(text, words));
        let file: File =
            yaml::from_str(text).map_err(|error| anyhow!("{name}:{}: {error}", error.line().unwrap_or(1)))?;
        ensure!(
            file.version.is_none_or(|it| it <= VERSION),
            "{}: this release reads up to version {VERSION}",
            at(&["version"])
        );
        let curves = file.curves.as_ref().map(|path| open(path).with_context(|| at(&["curves"]))).transpose()?;
        let (trace_name, trace) = open(&file.trace).with_context(|| at(&["trace"]))?;
        let curves = curves.map(|(name, text)| parse_curves(&name, &text)).transpose()?.unwrap_or_default();
        let wanted = Vec::from_iter(file.services.iter().map(|it| it.trace.as_ref().unwrap_or(&it.name).as_str()));
        let (traces, warnings) = traces::parse(&trace_name, &trace, &wanted)?;
        warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));

        let mut services: Vec<Service> = Vec::new();
        for written in &file.services {
            let here = at(&["services", &written.name]);
            ensure!(
                services.iter().all(|it| it.name != written.name),
                "{here}: two services are named {}",
                written.name
            );
            let placings = match &written.profile {
                Some(path) => open(path).and_then(|(name, text)| profiled::placings(&file, written, &name, &text)),
                None => placings(&file, written, &curves),
            };
            let service = placings.and_then(|placings| service(&file, written, placings, &traces));
            services.push(service.with_context(|| format!("{here}: {}", written.name))?);
        }
        let is_used = |model: &String| file.services.iter().any(|it| it.model.as_ref().unwrap_or(&it.name) == model);
        let mut models = file
            .servers
            .iter()
            .map(|it| &it.capacity)
            .chain(file.surplus.iter().map(|it| &it.core_seconds))
            .flat_map(BTreeMap::keys);
        if let Some(model) = models.find(|it| !is_used(it) && curves.keys().all(|key| key[1] != it.to_lowercase())) {
            bail!("{}: no service and no curve has the model {model}", at(&[model]));
        }
        let end = services.iter().filter_map(|it| it.trace.last()).map(|(time, _)| *time).reduce(f64::max);
        let end = end.with_context(|| format!("{}: there are no services", at(&["services"])))?;
        let from = file.score_from_seconds.0;
        let until = file.score_until_seconds.map_or(end, |it| it.0.min(end));
        ensure!(from < until, "{}: nothing is left to score, since that ends at {until} s", at(&["scoreFromSeconds"]));
        let step_seconds = file.step_seconds.map_or(60.0, |it| it.0);
        let work = until / step_seconds * (services.len() * file.servers.len()) as f64;
        ensure!(
            work <= MOST_WORK && step_seconds >= 1.0,
            "{}: too many steps; raise stepSeconds, or cut the trace",
            at(&["stepSeconds"])
        );
        let file::Host { idle_watts, load_watts, off_watts, boot_seconds } = file.host;
        ensure!(off_watts.0 <= idle_watts.0, "{}: offWatts is above idleWatts", at(&["offWatts"]));
        budget::check(&file, text, at)?;
        Ok(Self {
            name: name.into(),
            score_from: from,
            score_until: until,
            step_seconds,
            hold_seconds: file.hold_seconds.map(|it| it.0),
            max_utilisation: file.max_utilization.map_or(0.8, |it| it.0),
            noise: file.noise.map_or(0.0, |it| it.0),
            host: Host {
                idle_watts: idle_watts.0,
                load_watts: load_watts.0,
                off_watts: off_watts.0,
                boot_seconds: boot_seconds.0,
            },
            servers: file.servers.iter().map(|it| (it.gpu.clone(), it.count.into())).collect(),
            services,
            lent_cores: file.surplus.as_ref().map_or(0, |it| it.cores.into()),
            watts_per_core: file.surplus.map_or(0.0, |it| it.watts_per_core.0),
            power_budget: file.power_budget,
            labels: file.servers.into_iter().map(|it| it.labels).collect(),
            training_watts: file.training_watts.0,
            start_time: file.start_time,
        })
    }
}

fn service(file: &File, written: &file::ServiceEntry, placings: Vec<Placing>, traces: &Traces) -> Result<Service> {
    let model = written.model.as_ref().unwrap_or(&written.name);
    let trace_name = written.trace.as_ref().unwrap_or(&written.name);
    let alike = || traces.iter().find(|(name, _)| name.eq_ignore_ascii_case(trace_name)).map(|(_, trace)| trace);
    let trace = traces.get(trace_name).or_else(alike).with_context(|| {
        let names: Vec<_> = traces.keys().take(20).map(String::as_str).collect();
        format!("{} has no trace named {trace_name}; it has {}", file.trace, names.join(", "))
    })?;
    let highest = trace.iter().map(|(_, rate)| *rate).fold(0.0, f64::max);
    ensure!(
        highest > 0.0 || written.peak_rate.is_none_or(|it| it.0 == 0.0),
        "its trace is all zero, so it cannot be scaled"
    );
    let scale = written.peak_rate.filter(|_| highest > 0.0).map_or(1.0, |peak| peak.0 / highest);

    Ok(Service {
        name: written.name.clone(),
        priority: written.priority,
        trace: trace.iter().map(|(time, rate)| (*time, rate * scale)).collect(),
        placings,
        core_seconds: file.surplus.as_ref().and_then(|it| it.core_seconds.get(model)).map(|it| it.0),
    })
}

fn placings(file: &File, written: &file::ServiceEntry, curves: &Curves) -> Result<Vec<Placing>> {
    let source = file.curves.as_ref().context("it needs a profile, or the scenario needs curves")?;
    ensure!(written.slo.is_empty(), "its slo needs a profile, since curves are measured for one target");
    let model = written.model.as_ref().unwrap_or(&written.name);
    let placing = |(servers, kind): (usize, &file::Servers)| {
        let capacity = kind.capacity.get(model)?.0;
        let curve = |policies: &[&str]| {
            let found = policies
                .iter()
                .find_map(|policy| curves.get(&[policy, model.as_str(), &kind.gpu].map(str::to_lowercase)));
            let found = found
                .with_context(|| format!("{} has no {} curve for {model} on {}", source, policies[0], kind.gpu))?;
            let end = found[found.len() - 1].0;
            ensure!(
                end >= capacity * 0.95,
                "the curves of {model} on {} end at {end} a second, below its capacity",
                kind.gpu
            );
            Ok(found.clone())
        };
        let all = || Ok([curve(&["default"])?, curve(&["dvfs", "default"])?, curve(&["scale", "dvfs", "default"])?]);
        Some(all().map(|curves| Placing { servers, capacity, curves }))
    };
    let placings = file.servers.iter().enumerate().filter_map(placing).collect::<Result<Vec<_>>>()?;
    ensure!(!placings.is_empty(), "no server has a capacity for the model {model}");
    Ok(placings)
}

fn parse_curves(name: &str, text: &str) -> Result<Curves> {
    let table = Table::parse(name, text, &["policy"])?;
    let policy = table.column(&["policy"])?;
    let model = table.column(&["model"])?;
    let gpu = table.column(&["gpu"])?;
    let rate = table.column(&["requests_per_s", "rate"])?;
    let watts = table.column(&["server_gpu_watts", "watts"])?;
    let rates = table.numbers(rate, &[], &[watts]);
    let powers = table.numbers(watts, &["W"], &[rate]);
    let mut curves = Curves::new();
    let mut spellings = BTreeMap::new();
    for row in &table.rows {
        let key = [policy, model, gpu].map(|column| row.cells[column].to_lowercase());
        let is_known = ["default", "dvfs", "scale"].contains(&key[0].as_str());
        ensure!(is_known, "{}: the policy {:?} is not default, dvfs or scale", table.at(row), key[0]);
        for (column, name) in [(model, &key[1]), (gpu, &key[2])] {
            let other = spellings.entry((column, table::key(name))).or_insert_with(|| name.clone());
            ensure!(other == name, "{}: it has both {other:?} and {name:?}; spell a name one way", table.at(row));
        }
        let point = (rates.get(row)?, powers.get(row)?);
        ensure!(point.1 < 1e8, "{}: no server draws {} W", table.at(row), point.1);
        curves.entry(key).or_default().push(point);
    }
    for ([policy, model, gpu], points) in &mut curves {
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        if points.len() == 1 {
            eprintln!(
                "warning: {name}: the {policy} curve of {model} on {gpu} has only one point; is a name mistyped?"
            );
        }
    }
    Ok(curves)
}

fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = fs::File::open(path).and_then(|file| file.take(MOST_FILE_BYTES + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= MOST_FILE_BYTES, "{} has more than 64 MiB", path.display());
    table::decode(&bytes).with_context(|| format!("cannot read {}", path.display()))
}
