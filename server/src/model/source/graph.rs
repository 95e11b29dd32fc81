//! Finds the files that an ONNX graph keeps its weights in. The messages are onnx.proto's, cut down to the fields that
//! lead to a tensor.

use std::collections::BTreeSet;

use prost::Message;

const EXTERNAL: i32 = 1;

#[derive(Message)]
struct Model {
    #[prost(message, optional, tag = "7")]
    graph: Option<Graph>,
    #[prost(message, repeated, tag = "25")]
    functions: Vec<Function>,
}

#[derive(Message)]
struct Function {
    #[prost(message, repeated, tag = "7")]
    nodes: Vec<Node>,
}

#[derive(Message)]
struct Graph {
    #[prost(message, repeated, tag = "1")]
    nodes: Vec<Node>,
    #[prost(message, repeated, tag = "5")]
    initializers: Vec<Tensor>,
    #[prost(message, repeated, tag = "15")]
    sparse_initializers: Vec<SparseTensor>,
}

#[derive(Message)]
struct Node {
    #[prost(message, repeated, tag = "5")]
    attributes: Vec<Attribute>,
}

#[derive(Message)]
struct Attribute {
    #[prost(message, optional, tag = "5")]
    tensor: Option<Tensor>,
    #[prost(message, optional, tag = "6")]
    graph: Option<Graph>,
    #[prost(message, repeated, tag = "10")]
    tensors: Vec<Tensor>,
    #[prost(message, repeated, tag = "11")]
    graphs: Vec<Graph>,
    #[prost(message, optional, tag = "22")]
    sparse_tensor: Option<SparseTensor>,
}

#[derive(Message)]
struct SparseTensor {
    #[prost(message, optional, tag = "1")]
    values: Option<Tensor>,
    #[prost(message, optional, tag = "2")]
    indices: Option<Tensor>,
}

#[derive(Message)]
struct Tensor {
    #[prost(message, repeated, tag = "13")]
    external_data: Vec<Entry>,
    #[prost(int32, tag = "14")]
    data_location: i32,
}

#[derive(Message)]
struct Entry {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    value: String,
}

/// Returns the names of the graph's weight files, relative to its folder. What is not ONNX has none, and is left for
/// ONNX Runtime to refuse.
pub fn weight_files(onnx: &[u8]) -> BTreeSet<String> {
    let model = Model::decode(onnx).unwrap_or_default();
    let mut tensors = Vec::new();
    let mut sparse = Vec::new();
    let mut graphs = Vec::from_iter(model.graph);
    let mut nodes: Vec<_> = model.functions.into_iter().flat_map(|function| function.nodes).collect();
    while !(graphs.is_empty() && nodes.is_empty()) {
        for graph in graphs.drain(..) {
            nodes.extend(graph.nodes);
            tensors.extend(graph.initializers);
            sparse.extend(graph.sparse_initializers);
        }
        for attribute in nodes.drain(..).flat_map(|node| node.attributes) {
            graphs.extend(attribute.graph.into_iter().chain(attribute.graphs));
            tensors.extend(attribute.tensor.into_iter().chain(attribute.tensors));
            sparse.extend(attribute.sparse_tensor);
        }
    }
    tensors.extend(sparse.into_iter().flat_map(|tensor| [tensor.values, tensor.indices]).flatten());
    let external = tensors.into_iter().filter(|tensor| tensor.data_location == EXTERNAL);
    let locations = external.flat_map(|tensor| tensor.external_data).filter(|entry| entry.key == "location");
    locations.map(|entry| entry.value).collect()
}
