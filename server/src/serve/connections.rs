//! Accepts connections, and closes those that have nothing to do or whose client has stopped reading.

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::Request,
    serve::Listener,
};
use gleaner_telemetry::Component;
use http_body_util::BodyExt;
use hyper::{
    body::Incoming,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

use super::room::Room;

/// A connection is closed after this long with no request in progress, or with only answers that are not being read.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A connection that has been told to close has this long to do so itself.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(1);
const READ_BUFFER_BYTES: usize = 64 << 10;

/// Serves until shutdown, and returns when every connection has closed.
pub(super) async fn serve(mut listener: TcpListener, routes: Router, component: Component) {
    let mut connections = JoinSet::new();
    while let Some((stream, _)) = component.shutdown.run_until_cancelled(Listener::accept(&mut listener)).await {
        connections.spawn(converse(stream, routes.clone(), component.clone()));
        while connections.try_join_next().is_some() {}
    }
    drop(listener);
    while connections.join_next().await.is_some() {}
}

/// Counts a connection's requests.
#[derive(Clone, Copy, Default)]
struct Activity {
    unanswered: usize,
    /// A request is open until the last byte of its answer has been sent.
    open: usize,
}

/// Adds one to a count of [`Activity`] for as long as it lives.
struct Counted {
    activity: watch::Sender<Activity>,
    count: fn(&mut Activity) -> &mut usize,
}

impl Counted {
    fn new(activity: &watch::Sender<Activity>, count: fn(&mut Activity) -> &mut usize) -> Self {
        activity.send_modify(|activity| *count(activity) += 1);
        Self { activity: activity.clone(), count }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.activity.send_modify(|activity| *(self.count)(activity) -= 1);
    }
}

/// Holds a part of an answer, and keeps its request open and its memory reserved until hyper has sent it.
struct Unsent {
    data: Bytes,
    _request: Arc<(Room, Counted)>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

async fn converse(stream: TcpStream, routes: Router, component: Component) {
    _ = stream.set_nodelay(true);
    let (activity, mut watcher) = watch::channel(Activity::default());
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request: Request<Incoming>| {
        let room = Room::default();
        request.extensions_mut().insert(room.clone());
        let held = Arc::new((room, Counted::new(&activity, |activity| &mut activity.open)));
        let unanswered = Counted::new(&activity, |activity| &mut activity.unanswered);
        let response = routes.call(request);
        async move {
            let response = response.await?;
            drop(unanswered);
            let hold = move |data| Bytes::from_owner(Unsent { data, _request: held.clone() });
            Ok::<_, Infallible>(response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&hold)))))
        }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(READ_BUFFER_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = component.shutdown.cancelled() => {}
        () = quiet(&mut watcher, IDLE_TIMEOUT) => {}
    }
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        biased;
        _ = connection => {}
        () = quiet(&mut watcher, CLOSING_TIMEOUT) => {}
    }
}

/// Returns once there has been no open request for `timeout`, or answers have been left unread for too long.
async fn quiet(watcher: &mut watch::Receiver<Activity>, timeout: Duration) {
    loop {
        let wait = match *watcher.borrow_and_update() {
            Activity { unanswered: 1.., .. } => Duration::MAX,
            Activity { open: 1.., .. } => IDLE_TIMEOUT,
            _ => timeout,
        };
        if !matches!(tokio::time::timeout(wait, watcher.changed()).await, Ok(Ok(()))) {
            return;
        }
    }
}
