//! Sums over the period, from Prometheus.

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;

use super::prometheus::{Prometheus, Series};

/// A long period is asked for in pieces of this many steps, to stay within Prometheus' limits on one query.
const STEPS_PER_QUERY: i64 = 1440;
const MONTH: i64 = 31 * 24 * 3600;

pub(super) struct Source<'a> {
    pub prometheus: Prometheus,
    pub from: Timestamp,
    pub until: Timestamp,
    /// The namespace filters the answers, so that no text of the user's goes into a query.
    pub namespace: Option<&'a str>,
}

impl Source<'_> {
    pub fn seconds(&self) -> i64 {
        self.until.as_second() - self.from.as_second()
    }

    /// Returns the step at which gauges are summed: a minute for each month of the period.
    pub fn step(&self) -> i64 {
        60 * (self.seconds() + MONTH - 1).div_euclid(MONTH)
    }

    pub async fn at_the_end(&self, query: &str) -> Result<Vec<Series>> {
        self.prometheus.query(query, self.until.as_second()).await
    }

    /// Returns how much a counter grew, in units of `unit`.
    pub async fn growth(&self, counter: &str, by: &str, unit: f64) -> Result<Vec<Series>> {
        self.at_the_end(&format!("sum by ({by}) (increase({counter}[{}s])) / {unit}", self.seconds())).await
    }

    /// Returns a query's values at the end of each whole step. A series may come in several pieces.
    pub async fn over_time(&self, query: &str, step: i64) -> Result<Vec<Series>> {
        let last = self.until.as_second();
        let first = last - (self.seconds() / step - 1) * step;
        let mut all = Vec::new();
        for start in (first..=last).step_by((step * STEPS_PER_QUERY) as usize) {
            let end = last.min(start + step * (STEPS_PER_QUERY - 1));
            all.extend(self.prometheus.query_range(query, start..=end, step).await?);
        }
        Ok(all)
    }

    /// Returns a gauge multiplied by the hours for which it held. Its points are to be summed.
    pub async fn hours_of(&self, gauge: &str) -> Result<Vec<Series>> {
        let step = self.step();
        self.over_time(&format!("({gauge}) * {step} / 3600 and on () {}", self.has_data()), step).await
    }

    /// Returns a query that gives 1 for each step that has a scrape, or lies between two that are a few minutes apart.
    /// Prometheus would otherwise repeat the last scrape for five minutes.
    pub fn has_data(&self) -> String {
        let step = self.step();
        let scraped = |offset: &str| format!("group(count_over_time(gleaner_build_info[{}s] {offset}))", step + 240);
        format!("({} and {})", scraped(""), scraped("offset -240s"))
    }

    /// Returns the series' namespace, if it is one that the report covers.
    pub fn namespace_of<'s>(&self, series: &'s Series, label: &str) -> Option<&'s String> {
        series.labels.get(label).filter(|namespace| self.namespace.is_none_or(|wanted| wanted == *namespace))
    }
}
