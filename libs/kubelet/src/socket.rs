//! gRPC over Unix sockets.

use std::{io, path::Path, time::Duration};

use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::{Channel, Endpoint};

/// Returns a channel that connects on first use, and again after its server restarts.
pub fn channel(path: &Path, timeout: Duration) -> Result<Channel, tonic::transport::Error> {
    Ok(Endpoint::from_shared(format!("unix://{}", path.display()))?.timeout(timeout).connect_lazy())
}

/// Listens at `path`, replacing any socket that an earlier process left there.
pub fn listen(path: &Path) -> io::Result<UnixListenerStream> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(UnixListenerStream::new(UnixListener::bind(path)?)),
    }
}
