//! Listening on IPv4, IPv6 or both.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use anyhow::Context;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

/// The backlog is long, so that a burst of clients gets error responses and not dropped packets.
const BACKLOG: i32 = 4096;

/// Listens on the address. `[::]` means every address of both families, or of IPv4 on a kernel that has no IPv6.
pub fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    listen_with(address, |domain| Socket::new(domain, Type::STREAM, None))
        .with_context(|| format!("cannot listen on {address}"))
}

fn listen_with(address: SocketAddr, open: fn(Domain) -> io::Result<Socket>) -> io::Result<TcpListener> {
    let socket = match open(Domain::for_address(address)) {
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            return listen_with((Ipv4Addr::UNSPECIFIED, address.port()).into(), open);
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        // The default is the host's net.ipv6.bindv6only.
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

#[cfg(test)]
mod tests {
    use std::{net::IpAddr, time::Duration};

    use super::*;
    use crate::{Component, scrape::Scraper};

    /// Serves a component's routes, and returns whether a scrape succeeds over IPv4 and over IPv6.
    async fn answers(listener: TcpListener) -> [bool; 2] {
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(axum::serve(listener, Component::default().routes()).into_future());
        let scraper = Scraper::new(Duration::from_secs(30));
        let answers = async |host: IpAddr| scraper.scrape((host, port).into(), "/healthz").await.is_ok();
        [answers(Ipv4Addr::LOCALHOST.into()).await, answers(Ipv6Addr::LOCALHOST.into()).await]
    }

    #[tokio::test]
    async fn the_ipv6_wildcard_answers_both_families_and_other_addresses_only_their_own() {
        for (address, families) in [("[::]:0", [true, true]), ("[::1]:0", [false, true]), ("0.0.0.0:0", [true, false])]
        {
            assert_eq!(answers(listen(address.parse().unwrap()).unwrap()).await, families, "{address}");
        }
    }

    /// A kernel that was booted with `ipv6.disable=1` refuses to make an IPv6 socket.
    #[tokio::test]
    async fn a_kernel_without_ipv6_still_serves_ipv4() {
        let open = |domain| match domain {
            Domain::IPV6 => Err(io::ErrorKind::Unsupported.into()),
            _ => Socket::new(domain, Type::STREAM, None),
        };
        assert_eq!(answers(listen_with("[::]:0".parse().unwrap(), open).unwrap()).await, [true, false]);
        assert!(listen_with("[::1]:0".parse().unwrap(), open).is_err());
    }
}
