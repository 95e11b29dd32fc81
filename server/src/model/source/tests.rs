use std::sync::{Arc, Mutex};

use axum::{
    Router,
    http::{StatusCode, Uri, header},
};
use tempfile::TempDir;
use tokio::{net::TcpListener, runtime::Runtime};

use super::{Source, split_root};
use crate::storage::Access;

/// A status and a body make up the site's answer for one file.
type Answer = (StatusCode, &'static str);

const OLD: Answer = (StatusCode::OK, "old");
const NEW: Answer = (StatusCode::OK, "new");
/// This failure is not tried again, which keeps the tests quick.
const BROKEN: Answer = (StatusCode::BAD_REQUEST, "broken");

/// Serves a graph and a tokenizer under any path, and keeps one cache for every load.
struct Site {
    runtime: Runtime,
    url: String,
    answers: Arc<Mutex<[Answer; 2]>>,
    cache: TempDir,
}

impl Site {
    fn start() -> Self {
        #[allow(deprecated, reason = "the program itself uses ring")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let answers = Arc::new(Mutex::new([OLD; 2]));
        let shared = answers.clone();
        let routes: Router = Router::new().fallback(move |uri: Uri| {
            let [graph, tokenizer] = *shared.lock().unwrap();
            let (status, body) = if uri.path().ends_with(".onnx") { graph } else { tokenizer };
            std::future::ready((status, [(header::ETAG, body)], body))
        });
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        runtime.spawn(async move { axum::serve(listener, routes).await });
        Self { runtime, url, answers, cache: TempDir::new().unwrap() }
    }

    /// Returns the graph and the tokenizer that a load gets, while the site gives these answers for them.
    fn load(&self, uri: &str, answers: [Answer; 2]) -> Option<String> {
        *self.answers.lock().unwrap() = answers;
        let _context = self.runtime.enter();
        let access = Access { purpose: "MODEL", endpoint: Some(self.url.as_str()) };
        let mut source = Source::open(uri, None, access, self.cache.path()).ok()?;
        let tokenizer = source.companion("tokenizer.json").ok()??;
        let files = [source.model_path(), tokenizer.as_path()].map(|path| std::fs::read_to_string(path).unwrap());
        Some(files.join(" "))
    }
}

#[test]
fn a_cache_that_an_update_left_half_done_is_not_used_without_its_source() {
    let site = Site::start();
    let load = |answers| site.load(&site.url, answers);
    assert_eq!(load([OLD, OLD]).unwrap(), "old old");
    assert_eq!(load([BROKEN, BROKEN]).unwrap(), "old old");
    assert_eq!(load([NEW, BROKEN]), None);
    assert_eq!(load([BROKEN, BROKEN]), None);
    assert_eq!(load([NEW, NEW]).unwrap(), "new new");
    assert_eq!(load([BROKEN, BROKEN]).unwrap(), "new new");
    assert_eq!(load([OLD, NEW]).unwrap(), "old new");
    assert_eq!(load([BROKEN, BROKEN]).unwrap(), "old new");
}

#[test]
fn a_commit_that_seemed_to_have_no_graph_is_asked_for_again() {
    let site = Site::start();
    let uri = format!("hf://team/model@{}", "1".repeat(40));
    assert_eq!(site.load(&uri, [(StatusCode::NOT_FOUND, "missing"); 2]), None);
    assert_eq!(site.load(&uri, [OLD, OLD]).unwrap(), "old old");
}

#[test]
fn a_root_is_looked_for_above_the_onnx_folder_and_never_above_a_bucket() {
    assert_eq!(split_root("/models/e5/onnx/"), Some(("/models/e5", "onnx")));
    assert_eq!(split_root("s3://bucket/e5/onnx/fp16"), Some(("s3://bucket/e5", "onnx/fp16")));
    assert_eq!(split_root("s3://onnx/e5"), Some(("s3://onnx", "e5")));
    assert_eq!([split_root("s3://bucket"), split_root("https://host/"), split_root("/models")], [None; 3]);
}
