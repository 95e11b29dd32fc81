//! A load generator that is light enough to share cores with what it measures. It prints a JSON
//! list with `[body, due, finished, status]` for each request, in seconds since the Unix epoch.
//! The status is 0 for no answer.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use clap::Parser;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Uri, body::Bytes};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::{task::JoinSet, time::Instant};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Parser)]
struct Options {
    url: Uri,
    /// A file with one JSON body on each line. They are sent in turn
    bodies: PathBuf,
    #[arg(long)]
    seconds: f64,
    /// Open loop: a file with each request's time in seconds, whatever the server does
    #[arg(long, required_unless_present = "clients")]
    schedule: Option<PathBuf>,
    /// Closed loop: each client sends its next request when it has an answer
    #[arg(long, conflicts_with = "schedule")]
    clients: Option<usize>,
}

struct Sender {
    client: Client<HttpConnector, Full<Bytes>>,
    url: Uri,
    bodies: Vec<Bytes>,
    start: Instant,
    start_seconds: f64,
}

type Outcome = (usize, f64, f64, u16);

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let bodies = std::fs::read_to_string(&options.bodies)?.lines().map(|line| line.to_owned().into()).collect();
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new()).build(connector);
    let start = Instant::now();
    let start_seconds = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64();
    let sender = Arc::new(Sender { client, url: options.url, bodies, start, start_seconds });
    let end = start + Duration::from_secs_f64(options.seconds);

    let mut tasks = JoinSet::new();
    let clients = options.clients.unwrap_or(0);
    for first in 0..clients {
        let sender = sender.clone();
        tasks.spawn(async move {
            let mut outcomes = Vec::new();
            while Instant::now() < end {
                outcomes.push(sender.send(first + outcomes.len() * clients, Instant::now()).await);
            }
            outcomes
        });
    }
    let schedule = options.schedule.map(std::fs::read_to_string).transpose()?.unwrap_or_default();
    for (number, seconds) in schedule.lines().enumerate() {
        let due = start + Duration::from_secs_f64(seconds.parse()?);
        let sender = sender.clone();
        if due < end {
            tokio::time::sleep_until(due).await;
            tasks.spawn(async move { vec![sender.send(number, due).await] });
        }
    }
    println!("{}", serde_json::to_string(&tasks.join_all().await.concat())?);
    Ok(())
}

impl Sender {
    /// Sends one request and times it from when it was due, so that a late generator cannot hide a slow server.
    async fn send(&self, number: usize, due: Instant) -> Outcome {
        let body = number % self.bodies.len();
        let exchange = async {
            let request = Request::post(&self.url).header("content-type", "application/json");
            let response = self.client.request(request.body(Full::new(self.bodies[body].clone())).ok()?).await.ok()?;
            let status = response.status().as_u16();
            response.collect().await.ok().map(|_| status)
        };
        let status = tokio::time::timeout(TIMEOUT, exchange).await.ok().flatten().unwrap_or(0);
        let seconds = |at: Instant| self.start_seconds + (at - self.start).as_secs_f64();
        (body, seconds(due), seconds(Instant::now()), status)
    }
}
