//! Keeps a model's load within the cap.
//!
//! What a load takes depends on how ONNX Runtime rewrites the graph, and on the tokenizer, so it is watched and not
//! estimated. Otherwise the kernel would kill the process, and give no cause.

use std::{
    sync::mpsc::{RecvTimeoutError, channel},
    time::Duration,
};

use super::process;

const PERIOD: Duration = Duration::from_millis(2);
/// This covers what a load can take between two looks, and the page tables. A small cap keeps a tenth.
const MARGIN: usize = 32 << 20;

/// Runs `load`, and ends the process with an error if its memory comes near the cap meanwhile.
pub fn within_cap<T>(given: Option<usize>, load: impl FnOnce() -> T) -> T {
    let Some(cap) = process::cap(given) else { return load() };
    let limit = cap - MARGIN.min(cap / 10);
    let (loading, ended) = channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                if process::held().is_ok_and(|bytes| bytes > limit) {
                    refuse(cap);
                }
            }
        });
        let _loading = loading;
        load()
    })
}

#[allow(unsafe_code)]
fn refuse(cap: usize) -> ! {
    eprintln!(
        "error: the model does not fit while it loads, and the memory cap is {} MiB; raise the cap, since loading \
         takes about twice the size of the weights",
        cap >> 20
    );
    // SAFETY: `_exit` has no preconditions. A load cannot be cancelled, and `exit` would run ONNX Runtime's destructors
    // under it.
    unsafe { libc::_exit(1) }
}
