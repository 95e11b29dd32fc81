//! Which files of a folder are the input.

use anyhow::{Result, bail, ensure};

use crate::{
    model::Task,
    storage::{Entry, Store},
};

const TABLE_EXTENSIONS: [&str; 8] = ["jsonl", "ndjson", "json", "csv", "tsv", "parquet", "pq", "jsonlines"];
const IMAGE_EXTENSIONS: [&str; 3] = ["jpg", "jpeg", "png"];
/// The last three cannot be read. They are here so that such a table stops the run, and is not passed over.
const PACKINGS: [&str; 7] = [".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zip"];

/// Returns the lower-case extension, ignoring that of a compression.
pub fn extension(name: &str) -> String {
    let name = name.to_lowercase();
    let name = PACKINGS.iter().find_map(|packing| name.strip_suffix(packing)).unwrap_or(&name);
    name.rsplit_once('.').map(|(_, extension)| extension.into()).unwrap_or_default()
}

pub fn list(store: &Store, output: &Store, task: Task) -> Result<Vec<Entry>> {
    match store.local_path("").map(|path| path.metadata()) {
        Some(Err(error)) => bail!("cannot read {store}: {error}"),
        Some(Ok(metadata)) => {
            ensure!(metadata.is_dir(), "{store} is a pipe or a device, which a rerun could not read again");
        }
        None => {}
    }
    let absolute = |store: &Store| {
        store.local_path("").and_then(|path| path.canonicalize().ok()).unwrap_or_else(|| store.to_string().into())
    };
    let root = absolute(store);
    let output = absolute(output);
    ensure!(root != output, "the output must not be the input's own folder");
    let mut files = store.list()?;
    let is_images = task == Task::ImageClassification;
    if !is_images && let Some(format) = table_format(store, &files) {
        bail!(
            "{store} has files of {format} table, which also hold rows that have been deleted or replaced; \
             export the table's present rows as Parquet, and give those"
        );
    }
    // Markers such as _SUCCESS are not data, though a partition's name may start so, and so do cameras' pictures.
    let is_marker = |name: &str| !is_images && name.split('/').any(|part| part.starts_with('_') && !part.contains('='));
    let is_output = |name: &str| output.starts_with(&root) && root.join(name).starts_with(&output);
    files.retain(|file| !is_output(&file.name) && !is_marker(&file.name));

    let extensions: &[_] = if is_images { &IMAGE_EXTENSIONS } else { &TABLE_EXTENSIONS };
    let others: Vec<_> = files.extract_if(.., |file| !extensions.contains(&extension(&file.name).as_str())).collect();
    ensure!(!files.is_empty(), "{store} has no files that end in .{}", extensions.join(", ."));
    if let Some(first) = others.first() {
        tracing::warn!("ignoring {} files of other kinds, such as {}", others.len(), store.describe(&first.name));
    }
    Ok(files)
}

/// Names the format of a table whose log decides which of its files count, if the folder holds one or is part of one.
fn table_format(store: &Store, files: &[Entry]) -> Option<&'static str> {
    let of_name = |name: &str| match name.rsplit('/').collect::<Vec<_>>()[..] {
        [_, "_delta_log", ..] => Some("a Delta"),
        [file, "metadata", ..] if file.contains(".metadata.json") => Some("an Iceberg"),
        [_, ".hoodie", ..] => Some("a Hudi"),
        _ => None,
    };
    let mut root = store.clone();
    while let Some((parent, _)) = root.parent().filter(|(_, name)| name.contains('=') || name == "data") {
        root = parent;
    }
    // The job's role may see only its input, so a log that cannot be listed is taken to be absent.
    let of_log = |log: &str| {
        let files = root.folder(log).and_then(|log| log.list()).ok()?;
        files.iter().find_map(|file| of_name(&format!("{log}/{}", file.name)))
    };
    let has_parquet = files.iter().any(|file| extension(&file.name) == "parquet");
    let around = || ["_delta_log", "metadata", ".hoodie"].into_iter().find_map(of_log);
    has_parquet.then(|| files.iter().find_map(|file| of_name(&file.name)).or_else(around))?
}
