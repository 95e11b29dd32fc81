//! What kind of request this is. Its path says whether its body is worth reading, and most are not.

mod prompt;
mod sequence;
#[cfg(test)]
pub mod tests;

use gleaner_policy::fleet::balance::{Affinity, Request, Targets, Work};
use hyper::{Method, body::Bytes, http::request::Parts};

pub use self::sequence::Sequence;

const HEALTH_ENDINGS: [&str; 7] = ["/health", "/healthz", "/live", "/livez", "/ping", "/ready", "/readyz"];
const METADATA_PATHS: [&str; 5] = ["/info", "/metrics", "/v1/capacity", "/v2", "/version"];
const GENERATION_ENDINGS: [&str; 5] =
    ["/completions", "/generate", "/generate_stream", "/v1/messages", "/v1/responses"];
const KSERVE_MODELS: &str = "/v2/models/";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Health,
    /// The request asks about the server or its models.
    Metadata,
    Generation,
    /// This is an inference of the KServe v2 protocol, which may be part of a sequence.
    Inference,
    /// This is a gRPC stream of such inferences.
    InferenceStream,
    Other,
}

/// This is all that the choice of a replica needs to know of a request.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Profile {
    pub request: Request,
    pub sequence: Option<Sequence>,
}

impl Route {
    pub fn of(head: &Parts, is_grpc: bool) -> Self {
        let path = head.uri.path();
        if is_grpc {
            return match path.strip_prefix("/inference.GRPCInferenceService/") {
                Some("ModelInfer") => Self::Inference,
                Some("ModelStreamInfer") => Self::InferenceStream,
                Some("ServerLive" | "ServerReady" | "ModelReady") => Self::Health,
                Some(_) => Self::Metadata,
                None if path.starts_with("/grpc.health.") => Self::Health,
                None if path.starts_with("/grpc.reflection.") => Self::Metadata,
                None => Self::Other,
            };
        }
        let ends_with = |endings: &[&str]| endings.iter().any(|ending| path.ends_with(ending));
        match head.method {
            Method::POST if ends_with(&GENERATION_ENDINGS) => Self::Generation,
            Method::POST if path.starts_with(KSERVE_MODELS) && path.ends_with("/infer") => Self::Inference,
            Method::GET | Method::HEAD if ends_with(&HEALTH_ENDINGS) => Self::Health,
            Method::GET | Method::HEAD
                if METADATA_PATHS.contains(&path)
                    || path.starts_with(KSERVE_MODELS)
                    || path.starts_with("/v1/models") =>
            {
                Self::Metadata
            }
            _ => Self::Other,
        }
    }

    pub fn is_load(self) -> bool {
        !matches!(self, Self::Health | Self::Metadata)
    }
}

impl Profile {
    /// `body` is called only for the routes whose bodies matter. A body that cannot be parsed is the replica's to refuse.
    pub fn of_http(route: Route, head: &Parts, targets: &Targets, body: impl FnOnce() -> Bytes) -> Self {
        let path = head.uri.path();
        let model = || Some(path.strip_prefix(KSERVE_MODELS)?.split_once('/')?.0);
        let is_generation = route == Route::Generation
            || (route == Route::Other && head.method == Method::POST && targets.are_for_tokens());
        match route {
            Route::Health | Route::Metadata => Self::of(Work::Trivial),
            _ if is_generation => {
                let body = body();
                let request = prompt::read(&body, path.ends_with("_stream"));
                Self { request, sequence: None }.within(model().and_then(|model| sequence::in_json(model, &body)))
            }
            Route::Inference => Self::default().within(model().and_then(|model| sequence::in_json(model, &body()))),
            _ => Self::default(),
        }
    }

    /// `start` is the start of the first message, or is empty for routes that carry no inferences.
    pub fn of_grpc(route: Route, targets: &Targets, start: &[u8]) -> Self {
        // Nothing in a call's head says whether its answer will come token by token.
        let generation = Work::Generation { prompt_bytes: 0, is_streamed: false };
        let work = match route {
            Route::Health | Route::Metadata => Work::Trivial,
            Route::InferenceStream => generation,
            Route::Other if targets.are_for_tokens() => generation,
            _ => Work::Plain,
        };
        Self::of(work).within(sequence::in_message(start))
    }

    fn of(work: Work) -> Self {
        Self { request: Request { work, affinity: None }, sequence: None }
    }

    fn within(self, sequence: Option<Sequence>) -> Self {
        let affinity = sequence.map(|it| Affinity::Sequence(it.key)).or(self.request.affinity);
        Self { request: Request { affinity, ..self.request }, sequence }
    }
}
