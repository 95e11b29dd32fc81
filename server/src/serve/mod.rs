//! `gleaner-server serve`: every protocol on one port.

mod connections;
#[cfg(test)]
mod fuzz;
mod grpc;
mod http;
mod inference;
mod openai;
mod rerank;
mod rest;
mod room;
mod routes;
mod wire;

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use clap::Args;
use gleaner_telemetry::Component;
use tokio::sync::Semaphore;

use self::room::Room;
use crate::{
    engine::{Engine, Overrides, cores},
    failure::{Failure, Result},
    model::{self, Answer, Item, Model, Task},
};

const MAX_BODY_BYTES: usize = 32 << 20;
/// Each value of an answer takes about this much memory, as a number and then as JSON.
const ANSWER_VALUE_BYTES: usize = 18;
const MAX_ITEMS: usize = 2048;
/// A request larger than this is parsed and tokenized off the threads that accept others.
const INLINE_BYTES: usize = 16 << 10;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Args)]
pub struct Options {
    /// The model's name in requests [default: the last part of --model]
    #[arg(long)]
    name: Option<String>,
    /// The time within which to answer. A request that would take longer is refused at once
    #[arg(long, default_value = "1s", value_parser = positive_duration)]
    latency: Duration,
    /// The address of HTTP, gRPC, /metrics, /healthz and /readyz
    #[arg(long, default_value = "127.0.0.1:8000")]
    listen: SocketAddr,
    #[command(flatten)]
    model: model::Options,
    #[command(flatten)]
    overrides: Overrides,
}

fn positive_duration(text: &str) -> anyhow::Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    anyhow::ensure!(
        !duration.is_zero() && duration <= Duration::from_secs(86_400),
        "it must be above zero, and at most a day"
    );
    Ok(duration)
}

struct App {
    name: String,
    /// The engine is unset while the model loads.
    engine: OnceLock<Arc<Engine>>,
    /// Large requests take turns to be parsed and tokenized, so that a burst of them cannot take every CPU.
    preparers: Arc<Semaphore>,
    component: Component,
}

pub async fn run(options: Options, component: Component) -> anyhow::Result<()> {
    let listener = gleaner_telemetry::listen(options.listen)?;
    let address = listener.local_addr()?;
    let name = options.name.unwrap_or_else(|| default_name(&options.model.model));
    let service = Arc::new(App {
        name,
        engine: OnceLock::new(),
        preparers: Semaphore::new(cores().clamp(4, 16)).into(),
        component: component.clone(),
    });
    let server = tokio::spawn(connections::serve(listener, routes::routes(&service), component.clone()));

    let for_loader = component.clone();
    let loading = tokio::task::spawn_blocking(move || {
        Engine::start(&options.model, Some(options.latency), options.overrides, &for_loader)
    });
    if let Some(engine) = component.shutdown.run_until_cancelled(loading).await {
        _ = service.engine.set(engine??);
        component.set_ready(true);
        tracing::info!(model = service.name, "serving on {address}");
    }
    component.shutdown.cancelled().await;
    if tokio::time::timeout(DRAIN_TIMEOUT, server).await.is_err() {
        tracing::warn!("closing connections that are still open");
    }
    Ok(())
}

fn default_name(uri: &str) -> String {
    let path = uri.split('?').next().unwrap_or_default();
    let path = if path.starts_with("hf://") { path.split('@').next().unwrap_or_default() } else { path };
    let last = path.rsplit('/').find(|part| !matches!(*part, "" | "." | ".."));
    last.map_or("model", |name| name.trim_end_matches(".onnx")).into()
}

impl App {
    fn engine(&self) -> Result<&Arc<Engine>> {
        self.engine.get().ok_or(Failure::Loading)
    }

    /// Fails unless a request names this server's model. Its only version is 1.
    fn check_name(&self, name: &str, version: &str) -> Result<()> {
        match (name == self.name, version) {
            (false, _) => {
                Err(Failure::NotFound(format!("there is no model {name:.64?}; this server has {:?}", self.name)))
            }
            (true, "" | "1") => Ok(()),
            (true, _) => {
                Err(Failure::NotFound(format!("there is no version {version:.16?}; the model's version is \"1\"")))
            }
        }
    }

    /// Runs the items that `prepare` makes from a request of `size` bytes. It also returns
    /// whatever else the answer will need.
    async fn answer<T: Send + 'static>(
        self: &Arc<Self>,
        room: &Room,
        arrived: Instant,
        size: usize,
        prepare: impl FnOnce(&App, &Model) -> Result<(Vec<Item>, T)> + Send + 'static,
    ) -> Result<(Vec<Answer>, T)> {
        let service = self.clone();
        let engine = self.engine()?.clone();
        let is_heavy = size > INLINE_BYTES || engine.model.task == Task::Reranking;
        let mut turn = None;
        if is_heavy {
            engine.check_room()?;
            turn = self.preparers.clone().acquire_owned().await.ok();
            engine.check_room()?;
        }
        let room = room.clone();
        let submit = move || {
            let _turn = turn;
            let model = &engine.model;
            let (items, extra) = prepare(&service, model)?;
            let bytes: usize = items.iter().map(|item| item.bytes() + model.width * ANSWER_VALUE_BYTES).sum();
            // Items and `extra` may keep parts of the body, and so all of it.
            room.resize(&model.memory, size + bytes)?;
            Ok::<_, Failure>((engine.submit(items, arrived)?, extra))
        };
        let (pending, extra) =
            if is_heavy { tokio::task::spawn_blocking(submit).await.map_err(Failure::internal)? } else { submit() }?;
        let mut answers = Vec::with_capacity(pending.len());
        for (index, item) in pending.into_iter().enumerate() {
            answers.push(item.wait().await.map_err(|failure| failure.of_item(index))?);
        }
        Ok((answers, extra))
    }
}

/// Makes a request's items. A failure names the item that it is about.
fn items<T>(inputs: impl IntoIterator<Item = T>, make: impl Fn(T) -> Result<Item>) -> Result<Vec<Item>> {
    inputs.into_iter().enumerate().map(|(index, input)| make(input).map_err(|failure| failure.of_item(index))).collect()
}

fn check_count(items: usize) -> Result<()> {
    match items {
        0 => Err(Failure::bad_input("the request has no items")),
        1..=MAX_ITEMS => Ok(()),
        _ => Err(Failure::TooLarge(format!("the request has {items} items, and the limit is {MAX_ITEMS}"))),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_model_is_named_after_its_source() {
        let names = ["hf://Xenova/MiniLM@refs/pr/1", "models/resnet/", "https://host/a/b.onnx?key=c/d", "."]
            .map(super::default_name);
        assert_eq!(names, ["MiniLM", "resnet", "b", "model"]);
    }
}
