//! Reads a whole model into memory, and writes a rewritten one where ONNX Runtime can open it.

use std::{
    fs::File,
    io::Write,
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use prost::Message;

use crate::model::onnx::{Graph, Model};

/// A graph and its weights are written as one message, and Protocol Buffers cannot read a larger one.
pub const MAX_BYTES: usize = i32::MAX as usize;

/// Reads a graph, without the weights that it keeps in other files.
pub fn read_graph(path: &Path) -> Result<Model> {
    Model::decode(Bytes::from(std::fs::read(path)?)).context("it is not an ONNX file")
}

pub fn read_whole(path: &Path) -> Result<Model> {
    let mut model = read_graph(path)?;
    for tensor in model.graph.iter_mut().flat_map(|graph| &mut graph.initializers) {
        let Some(location) = tensor.external("location") else { continue };
        let file = File::open(path.with_file_name(location))?;
        let number = |key| tensor.external(key).map(str::parse::<u64>).transpose();
        let offset = number("offset")?.unwrap_or(0);
        let rest = file.metadata()?.len().saturating_sub(offset);
        let mut raw = vec![0; number("length")?.unwrap_or(rest).min(rest) as usize];
        file.read_exact_at(&mut raw, offset)?;
        tensor.embed(raw);
    }
    let is_whole = model.tensors().iter().all(|tensor| tensor.external("location").is_none());
    ensure!(is_whole, "it keeps the weights of a subgraph or a Constant operator in another file");
    Ok(model)
}

/// Holds a graph on disk. The file has no name, so it goes with the process however that ends.
pub struct GraphFile(File);

impl GraphFile {
    pub fn write(mut model: Model, folder: &Path) -> Result<Self> {
        let initializers = model.graph.as_mut().map(|graph| std::mem::take(&mut graph.initializers));
        // Messages that follow one another are read as one, so only one tensor need be copied at a time.
        let pieces = initializers.into_iter().flatten().map(|tensor| Model {
            graph: Some(Graph { initializers: vec![tensor], ..Graph::default() }),
            ..Model::default()
        });
        let write = || {
            std::fs::create_dir_all(folder)?;
            let mut file = tempfile::tempfile_in(folder)?;
            [model].into_iter().chain(pieces).try_for_each(|piece| file.write_all(&piece.encode_to_vec()))?;
            std::io::Result::Ok(Self(file))
        };
        write().with_context(|| format!("cannot write its graph in {}; choose another --cache", folder.display()))
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}
