//! The connections to one replica: a pool for HTTP/1.1, and one that gRPC calls share.

use std::{net::SocketAddr, time::Duration};

use gleaner_crds::Backend;
use hyper::{
    Request, Response, Uri, Version,
    body::Incoming,
    http::uri::{Authority, Scheme},
};
use hyper_util::{
    client::legacy::{self, Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};

use crate::{memory, upload::Replay};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A lost node sends no reset, so a connection is closed after this long without a TCP acknowledgement.
const PEER_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_IDLE: usize = 256;
/// Uvicorn, which vLLM runs on, closes an idle connection after 5 s, and a request sent just then would be dropped.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Connections {
    http: Upstream,
    grpc: Upstream,
}

struct Upstream {
    authority: Authority,
    client: Client<HttpConnector, Replay>,
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("cannot connect: {0:?}")]
    NotSent(legacy::Error),
    #[error("no answer: {0:?}")]
    Dropped(legacy::Error),
}

impl Connections {
    pub fn new(backend: &Backend) -> Self {
        let address = backend.address;
        let grpc_address = SocketAddr::new(address.ip(), backend.grpc_port.unwrap_or(address.port()));
        Self { http: Upstream::new(address, false), grpc: Upstream::new(grpc_address, true) }
    }

    pub async fn send(&self, mut request: Request<Replay>) -> Result<Response<Incoming>, Fault> {
        let Upstream { authority, client } = if request.version() == Version::HTTP_2 { &self.grpc } else { &self.http };
        let mut uri = std::mem::take(request.uri_mut()).into_parts();
        uri.scheme = Some(Scheme::HTTP);
        uri.authority = Some(authority.clone());
        uri.path_and_query.get_or_insert_with(|| "/".parse().expect("it is a path"));
        *request.uri_mut() = Uri::from_parts(uri).expect("it has all three parts");
        let fault =
            |error: legacy::Error| if error.is_connect() { Fault::NotSent(error) } else { Fault::Dropped(error) };
        client.request(request).await.map_err(fault)
    }
}

impl Upstream {
    fn new(address: SocketAddr, is_http2: bool) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        connector.set_keepalive(Some(PEER_TIMEOUT / 2));
        connector.set_keepalive_interval(Some(Duration::from_secs(1)));
        connector.set_tcp_user_timeout(Some(PEER_TIMEOUT));
        // HTTP/2's own windows bound what it receives, and all calls share its one socket.
        connector.set_recv_buffer_size((!is_http2).then_some(memory::RECEIVE_BUFFER_BYTES));
        let client = Client::builder(TokioExecutor::new())
            .http2_only(is_http2)
            .http1_max_buf_size(memory::BUFFER_BYTES)
            .http2_max_send_buf_size(memory::BUFFER_BYTES)
            .http2_initial_stream_window_size(memory::STREAM_WINDOW_BYTES)
            .http2_initial_connection_window_size(memory::CONNECTION_WINDOW_BYTES)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_timer(TokioTimer::new())
            .pool_max_idle_per_host(MOST_IDLE)
            .build(connector);
        Self { authority: address.to_string().parse().expect("an address is an authority"), client }
    }
}
