//! Limits in watts for the cluster and for groups of nodes, and the report on them.

use std::{collections::BTreeMap, fmt, time::Duration};

use chrono::{DateTime, TimeZone, Timelike};
use chrono_tz::Tz;
use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector},
    jiff::{Timestamp, civil},
};
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Mode, selects};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("has(self.watts) || has(self.schedule) || has(self.groups)")
    .message("set watts, schedule or groups"))]
pub struct PowerBudget {
    /// In Observe, the status says who would be held back, and nobody is. GleanerConfig's own mode can only make it more cautious.
    #[serde(default)]
    pub mode: Mode,
    /// The most that all nodes together may draw, outside the schedule's windows. By default, there is no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 2_000_000_000))]
    pub watts: Option<u32>,
    /// Other limits for all nodes together, by the time of day.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 48))]
    pub schedule: Vec<PowerWindow>,
    /// Limits for groups of nodes, such as racks. A node may be in several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["name".into()]))]
    pub groups: Vec<PowerGroup>,
    /// The time zone of every schedule, such as Europe/Paris.
    #[serde(default = "utc")]
    #[schemars(length(min = 1, max = 64))]
    #[x_kube(validation = Rule::new("self != 'Local' && !self.contains(':') && timestamp('2030-01-01T00:00:00Z').getHours(self) >= 0")
        .message("must be the name of a time zone, such as Europe/Paris"))]
    pub time_zone: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("has(self.watts) || has(self.schedule)").message("set watts or schedule"))]
#[x_kube(validation = Rule::new("self.name != 'cluster'").message("the name cluster is that of the limit for all nodes"))]
pub struct PowerGroup {
    /// Its name in the status and in metrics.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// Its nodes.
    pub node_selector: LabelSelector,
    /// The most that they may draw together, outside the schedule's windows. By default, there is no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 2_000_000_000))]
    pub watts: Option<u32>,
    /// Other limits for them, by the time of day.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 48))]
    pub schedule: Vec<PowerWindow>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PowerWindow {
    /// When it begins each day, such as 17:00.
    #[schemars(with = "String", pattern(TimeOfDay::PATTERN))]
    pub from: TimeOfDay,
    /// When it ends. A time that is not after from is on the next day.
    #[schemars(with = "String", pattern(TimeOfDay::PATTERN))]
    pub until: TimeOfDay,
    /// The limit meanwhile. Where windows overlap, the lowest holds.
    #[schemars(range(min = 1, max = 2_000_000_000))]
    pub watts: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct TimeOfDay(civil::Time);

/// Gives the cluster's limit and each group's one shape.
#[derive(Clone, Copy)]
pub struct PowerLimit<'a> {
    pub name: &'a str,
    selector: Option<&'a LabelSelector>,
    watts: Option<u32>,
    schedule: &'a [PowerWindow],
    zone: Option<Tz>,
}

/// What the operator reports on the cluster as a whole.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct GleanerConfigStatus {
    /// True if heldBack and offlinePausedOn are in force. In Observe, they only say what would happen.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub enforced: bool,
    /// The draw under each limit of spec.powerBudget.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub power_limits: Vec<PowerLimitStatus>,
    /// The inference that yields to those limits, or in Observe, that would.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub held_back: Vec<HeldBack>,
    /// The nodes on which there is no power for offline work.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub offline_paused_on: Vec<String>,
    /// WithinPowerBudget and PowerMeasured, while there is a budget.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PowerLimitStatus {
    /// A group's name, or cluster.
    pub name: String,
    /// The nodes that count against it.
    pub nodes: u32,
    /// The limit now. Absent if there is none at this time of day.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub watts: Option<u32>,
    /// What those nodes draw: measuredWatts, and what is assumed for hosts, lent cores and unmeasured GPUs.
    pub drawn_watts: u32,
    /// The part of that which their GPUs report.
    pub measured_watts: u32,
    /// The part that never yields, at its highest in the last minute: training, other pods, idle GPUs and hosts.
    pub fixed_watts: u32,
    /// GPUs from which there is no reading.
    pub unmeasured_gpus: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct HeldBack {
    /// OnlineInference, OfflineInference, or Pod for a borrower of your own.
    pub kind: String,
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// The limit that it yields to.
    pub limit: String,
    /// The replicas that it lacks, or its workers that are paused or cannot start.
    pub pods: u32,
    /// About how many requests a second its GPU replicas cannot take. Absent if they can take them all, or that is not known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests_per_second: Option<f64>,
    /// Its GPUs run at no more than two thirds of their top clock.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub clocks_capped: bool,
}

fn utc() -> String {
    "UTC".into()
}

impl PowerBudget {
    pub const CLUSTER: &str = "cluster";

    pub fn of_watts(watts: u32) -> Self {
        Self { mode: Mode::Enforce, watts: Some(watts), schedule: Vec::new(), groups: Vec::new(), time_zone: utc() }
    }

    /// Returns the cluster's limit, which may be none, and then each group's.
    pub fn limits(&self) -> impl Iterator<Item = PowerLimit<'_>> {
        let zone = self.zone();
        let cluster =
            PowerLimit { name: Self::CLUSTER, selector: None, watts: self.watts, schedule: &self.schedule, zone };
        std::iter::once(cluster).chain(self.groups.iter().map(move |group| PowerLimit {
            name: &group.name,
            selector: Some(&group.node_selector),
            watts: group.watts,
            schedule: &group.schedule,
            zone,
        }))
    }

    /// Returns the places in [`Self::limits`] of those that a node with these labels counts against.
    pub fn limits_of(&self, labels: &BTreeMap<String, String>) -> Vec<usize> {
        let covers = |limit: &PowerLimit| limit.selector.is_none_or(|selector| selects(selector, labels));
        self.limits().enumerate().filter(|(_, limit)| covers(limit)).map(|(place, _)| place).collect()
    }

    /// Returns the time zone, unless this release's database lacks it.
    pub fn zone(&self) -> Option<Tz> {
        self.time_zone.parse().ok()
    }

    /// Returns a midnight of the time zone, for a simulation that has no date.
    pub fn some_midnight(&self) -> Option<Timestamp> {
        Timestamp::from_second(self.zone()?.with_ymd_and_hms(2030, 1, 1, 0, 0, 0).earliest()?.timestamp()).ok()
    }
}

impl PowerLimit<'_> {
    /// Returns the lowest limit from `now` until `ahead` later, which is infinite if there is none. In an unknown time
    /// zone, it is the lowest of the whole day.
    pub fn lowest_watts(&self, now: Timestamp, ahead: Duration) -> f64 {
        const DAY: Duration = Duration::from_hours(24);
        let ahead = if self.zone.is_some() { ahead.min(DAY) } else { DAY };
        let watts_in = |minute: i64| {
            let local = DateTime::from_timestamp(minute * 60, 0)?.with_timezone(&self.zone.unwrap_or(Tz::UTC));
            self.watts_at(TimeOfDay(civil::time(local.hour() as i8, local.minute() as i8, 0, 0)))
        };
        let minutes = now.as_second() / 60..=(now.as_second() + ahead.as_secs() as i64) / 60;
        minutes.filter_map(watts_in).min().map_or(f64::INFINITY, f64::from)
    }

    fn watts_at(&self, time: TimeOfDay) -> Option<u32> {
        let is_open = |it: &&PowerWindow| match it.from < it.until {
            true => (it.from..it.until).contains(&time),
            false => !(it.until..it.from).contains(&time),
        };
        self.schedule.iter().filter(is_open).map(|window| window.watts).min().or(self.watts)
    }
}

impl TimeOfDay {
    const PATTERN: &str = "^(([01]?[0-9]|2[0-3]):[0-5][0-9]|24:00)$";
}

impl TryFrom<String> for TimeOfDay {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let time = civil::Time::strptime("%H:%M", if text == "24:00" { "00:00" } else { &text });
        time.map(Self).map_err(|_| format!("{text:?} is not a time of day, such as 17:00"))
    }
}

impl From<TimeOfDay> for String {
    fn from(time: TimeOfDay) -> Self {
        time.0.strftime("%H:%M").to_string()
    }
}

impl fmt::Display for HeldBack {
    /// Says what is withheld, as in "the power limit rack-1 withholds 2 replicas".
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = if self.kind == "OnlineInference" { "replica" } else { "worker" };
        let parts = [
            (self.pods > 0).then(|| format!("{} {noun}{}", self.pods, if self.pods == 1 { "" } else { "s" })),
            self.requests_per_second.map(|rate| format!("the capacity for about {rate} requests a second")),
            self.clocks_capped.then(|| "the top third of its GPUs' clocks".into()),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        let what = if parts.is_empty() { "spare capacity".into() } else { parts.join(" and ") };
        write!(f, "the power limit {} withholds {what}", self.limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lowest(budget: &str, now: &str, minutes_ahead: u64) -> f64 {
        let budget: PowerBudget = crate::yaml::from_str(budget).unwrap();
        let cluster = budget.limits().next().unwrap();
        cluster.lowest_watts(now.parse().unwrap(), Duration::from_mins(minutes_ahead))
    }

    #[test]
    fn a_window_follows_the_local_clock_in_winter_and_in_summer() {
        let budget = "{watts: 9, timeZone: Europe/Paris, schedule: [{from: '17:00', until: '21:00', watts: 5}]}";
        let times = ["01-10T15:59", "01-10T16:00", "01-10T20:00", "07-10T15:00", "07-10T19:00"];
        assert_eq!(times.map(|time| lowest(budget, &format!("2030-{time}Z"), 0)), [9.0, 5.0, 9.0, 5.0, 9.0]);
        assert_eq!([2, 3].map(|ahead| lowest(budget, "2030-01-10T15:57Z", ahead)), [9.0, 5.0]);
    }

    #[test]
    fn a_window_may_pass_midnight_and_the_lowest_of_two_holds() {
        let budget = "schedule: [{from: '22:00', until: '6:00', watts: 7}, {from: '23:00', until: '24:00', watts: 3}]";
        let times = ["21:59", "22:00", "23:59", "00:00", "06:00"];
        let none = f64::INFINITY;
        assert_eq!(times.map(|time| lowest(budget, &format!("2030-01-10T{time}Z"), 0)), [none, 7.0, 3.0, 7.0, none]);
    }

    #[test]
    fn an_unknown_time_zone_gives_the_lowest_limit_of_the_day() {
        let budget = "{watts: 9, timeZone: Mars/Olympus, schedule: [{from: '17:00', until: '17:01', watts: 5}]}";
        assert_eq!(lowest(budget, "2030-01-10T03:00Z", 0), 5.0);
    }
}
