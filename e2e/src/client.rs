//! Requests to services and to metrics pages.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

pub fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().timeout_global(Some(Duration::from_secs(150))).proxy(None).build().into()
}

pub fn get(url: &str) -> Result<String> {
    Ok(agent().get(url).call().with_context(|| format!("GET {url}"))?.body_mut().read_to_string()?)
}

pub fn embed(service_url: &str, text: &str) -> Result<Vec<f64>> {
    let mut response = agent().post(format!("{service_url}/v1/embeddings")).send_json(json!({"input": text}))?;
    vector(&response.body_mut().read_json::<Value>()?["data"][0]["embedding"])
}

pub fn vector(value: &Value) -> Result<Vec<f64>> {
    Ok(serde_json::from_value(value.clone())?)
}

/// Returns the cosine similarity of two vectors of length one.
pub fn similarity(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn infer(service_url: &str) -> Result<()> {
    agent().post(format!("{service_url}/v2/models/ranker/infer")).send_json(json!({"inputs": []}))?;
    Ok(())
}

#[derive(Clone, Copy)]
pub enum Load {
    /// One client sends requests, and pauses between them.
    Low,
    /// So many clients send requests that one GPU misses the example's target at any clock.
    High,
}

/// Runs `body` while requests go to the GPU service.
pub fn under_load<T>(service_url: &str, load: Load, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let (clients, pause) = match load {
        Load::Low => (1, Duration::from_secs(1)),
        Load::High => (32, Duration::ZERO),
    };
    repeating(clients, pause, || infer(service_url), body)
}

/// Runs `body` while each client repeats a request. Fails if any request does.
pub fn repeating<T>(
    clients: usize,
    pause: Duration,
    request: impl Fn() -> Result<()> + Sync,
    body: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let is_done = AtomicBool::new(false);
    let client = || -> Result<()> {
        while !is_done.load(Ordering::Relaxed) {
            request().context("a request failed")?;
            std::thread::sleep(pause);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let clients: Vec<_> = (0..clients).map(|_| scope.spawn(client)).collect();
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
        is_done.store(true, Ordering::Relaxed);
        let outcome = outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        clients.into_iter().try_for_each(|client| client.join().expect("clients do not panic")).and(outcome)
    })
}

/// Returns the value of the first series on a pod's metrics page that starts with `prefix`.
pub fn metric(pod: &Value, prefix: &str) -> Result<f64> {
    metric_at(&format!("{}:9090", crate::cluster::text(pod, "/status/podIP")), prefix)
}

pub fn metric_at(address: &str, prefix: &str) -> Result<f64> {
    metric_in(&get(&format!("http://{address}/metrics"))?, prefix)
}

pub fn metric_in(page: &str, prefix: &str) -> Result<f64> {
    let line = page.lines().find(|line| line.starts_with(prefix)).with_context(|| format!("no series {prefix}"))?;
    Ok(line.rsplit(' ').next().unwrap_or_default().parse()?)
}
