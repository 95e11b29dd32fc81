//! Finds the files that an ONNX graph keeps its weights in.

use std::collections::BTreeSet;

use prost::Message;

use crate::model::onnx::Model;

/// Returns the names of the graph's weight files, relative to its folder. What is not ONNX has none, and is left for
/// ONNX Runtime to refuse.
pub fn weight_files(onnx: Vec<u8>) -> BTreeSet<String> {
    let model = Model::decode(bytes::Bytes::from(onnx)).unwrap_or_default();
    model.tensors().into_iter().filter_map(|tensor| tensor.external("location")).map(String::from).collect()
}
