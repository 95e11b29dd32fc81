//! The open connections to one replica: many for HTTP/1.1, and one that gRPC calls share.

use std::{net::SocketAddr, sync::Mutex, time::Duration};

use gleaner_crds::Backend;
use hyper::{
    Request, Response,
    body::Incoming,
    client::conn::{http1, http2},
    header::{HOST, HeaderValue},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

use crate::{lock, upload::Replay};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A lost node sends no reset. This is how long its silence at the level of TCP is borne.
const PEER_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_IDLE: usize = 512;

pub struct Connections {
    address: SocketAddr,
    grpc_address: SocketAddr,
    idle: Mutex<Vec<Reusable>>,
    shared: tokio::sync::Mutex<Option<http2::SendRequest<Replay>>>,
}

/// To be given back once its answer has been read.
pub struct Reusable(http1::SendRequest<Replay>);

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("cannot connect: {0}")]
    NotSent(#[from] std::io::Error),
    #[error("no answer: {0}")]
    Dropped(#[from] hyper::Error),
}

impl Connections {
    pub fn new(backend: &Backend) -> Self {
        let address = backend.address;
        let grpc_address = SocketAddr::new(address.ip(), backend.grpc_port.unwrap_or(address.port()));
        Self { address, grpc_address, idle: Mutex::default(), shared: Default::default() }
    }

    pub async fn send(&self, mut request: Request<Replay>) -> Result<(Response<Incoming>, Reusable), Fault> {
        if !request.headers().contains_key(HOST) {
            let host = HeaderValue::try_from(self.address.to_string()).expect("an address is a valid header");
            request.headers_mut().insert(HOST, host);
        }
        while let Some(Reusable(mut sender)) = self.take_idle() {
            if sender.ready().await.is_ok() {
                match sender.try_send_request(request).await {
                    Ok(response) => return Ok((response, Reusable(sender))),
                    Err(mut error) => request = error.take_message().ok_or_else(|| error.into_error())?,
                }
            }
        }
        let (mut sender, connection) = http1::handshake(Box::pin(connect(self.address)).await?).await?;
        tokio::spawn(connection);
        Ok((sender.send_request(request).await?, Reusable(sender)))
    }

    pub async fn send_grpc(&self, request: Request<Replay>) -> Result<Response<Incoming>, Fault> {
        // Calls that wait for another's connecting give up with it.
        let sender = tokio::time::timeout(CONNECT_TIMEOUT, self.shared_sender()).await;
        let mut sender = sender.map_err(std::io::Error::from)??;
        let response = sender.send_request(request).await;
        // After a GOAWAY a connection stays open for the calls that it has, but takes no more.
        if response.is_err() {
            self.shared.lock().await.take();
        }
        Ok(response?)
    }

    async fn shared_sender(&self) -> Result<http2::SendRequest<Replay>, Fault> {
        let mut shared = self.shared.lock().await;
        if let Some(sender) = shared.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        let (sender, connection) = http2::handshake(TokioExecutor::new(), connect(self.grpc_address).await?).await?;
        tokio::spawn(connection);
        Ok(shared.insert(sender).clone())
    }

    pub fn give_back(&self, connection: Reusable) {
        let mut idle = lock(&self.idle);
        if idle.len() < MOST_IDLE {
            idle.push(connection);
        }
    }

    fn take_idle(&self) -> Option<Reusable> {
        lock(&self.idle).pop()
    }
}

async fn connect(address: SocketAddr) -> std::io::Result<TokioIo<TcpStream>> {
    let stream = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    stream.set_nodelay(true)?;
    let socket = SockRef::from(&stream);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PEER_TIMEOUT / 2).with_interval(Duration::from_secs(1)))?;
    socket.set_tcp_user_timeout(Some(PEER_TIMEOUT))?;
    Ok(TokioIo::new(stream))
}
