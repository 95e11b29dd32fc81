//! What changes in a message's head as it passes through.

use hyper::{
    HeaderMap, Version,
    header::{self, HeaderName, HeaderValue},
    http::request::Parts,
};

/// Prepares a request's head for a replica. gRPC needs HTTP/2. All else goes as HTTP/1.1, which every server speaks.
pub fn prepare(head: &mut Parts, is_grpc: bool) {
    strip_hop_by_hop(&mut head.headers);
    head.extensions.clear();
    if is_grpc {
        head.headers.insert(header::TE, HeaderValue::from_static("trailers"));
        return;
    }
    head.version = Version::HTTP_11;
    if let Some(host) = head.uri.authority().and_then(|host| HeaderValue::from_str(host.as_str()).ok()) {
        head.headers.insert(header::HOST, host);
    }
}

pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let is_hop_by_hop = |name: &&HeaderName| {
        let name = name.as_str();
        matches!(
            name,
            "connection" | "expect" | "keep-alive" | "proxy-connection" | "te" | "transfer-encoding" | "upgrade"
        )
    };
    let listed = headers.get_all(header::CONNECTION).iter().flat_map(HeaderValue::to_str).flat_map(|it| it.split(','));
    let listed = listed.filter_map(|name| name.trim().parse().ok());
    let unwanted: Vec<HeaderName> = listed.chain(headers.keys().filter(is_hop_by_hop).cloned()).collect();
    for name in unwanted {
        headers.remove(name);
    }
}

pub fn content_type(headers: &HeaderMap) -> &[u8] {
    headers.get(header::CONTENT_TYPE).map_or(&[], HeaderValue::as_bytes)
}
