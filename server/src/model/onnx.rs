//! The messages of onnx.proto. A model comes through decoding and encoding whole, except for its documentation. Parts
//! that are never looked into stay encoded.

use bytes::Bytes;
use prost::Message;

pub const FLOAT: i32 = 1;
pub const INT8: i32 = 3;
const EXTERNAL: i32 = 1;

#[derive(Clone, Message)]
pub struct Model {
    #[prost(int64, optional, tag = "1")]
    pub ir_version: Option<i64>,
    #[prost(message, optional, tag = "7")]
    pub graph: Option<Graph>,
    #[prost(message, repeated, tag = "8")]
    pub operator_sets: Vec<OperatorSet>,
    #[prost(message, repeated, tag = "25")]
    pub functions: Vec<Function>,
}

#[derive(Clone, Message)]
pub struct OperatorSet {
    #[prost(string, tag = "1")]
    pub domain: String,
    #[prost(int64, tag = "2")]
    pub version: i64,
}

#[derive(Clone, Message)]
pub struct Function {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, repeated, tag = "4")]
    inputs: Vec<String>,
    #[prost(string, repeated, tag = "5")]
    outputs: Vec<String>,
    #[prost(string, repeated, tag = "6")]
    attribute_names: Vec<String>,
    #[prost(message, repeated, tag = "7")]
    nodes: Vec<Node>,
    #[prost(message, repeated, tag = "9")]
    operator_sets: Vec<OperatorSet>,
    #[prost(string, tag = "10")]
    domain: String,
    #[prost(bytes = "bytes", repeated, tag = "11")]
    default_attributes: Vec<Bytes>,
    #[prost(string, tag = "13")]
    overload: String,
}

#[derive(Clone, Message)]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<Node>,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, repeated, tag = "5")]
    pub initializers: Vec<Tensor>,
    #[prost(message, repeated, tag = "11")]
    pub inputs: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "12")]
    pub outputs: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "13")]
    pub values: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "15")]
    pub sparse_initializers: Vec<SparseTensor>,
}

#[derive(Clone, Message)]
pub struct ValueInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(bytes = "bytes", optional, tag = "2")]
    pub value_type: Option<Bytes>,
}

#[derive(Clone, Message)]
pub struct Node {
    #[prost(string, repeated, tag = "1")]
    pub inputs: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub outputs: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub operator: String,
    #[prost(message, repeated, tag = "5")]
    pub attributes: Vec<Attribute>,
    #[prost(string, tag = "7")]
    pub domain: String,
    #[prost(string, tag = "8")]
    pub overload: String,
}

#[derive(Clone, Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(float, optional, tag = "2")]
    float: Option<f32>,
    #[prost(int64, optional, tag = "3")]
    int: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = "4")]
    string: Option<Bytes>,
    #[prost(message, optional, tag = "5")]
    tensor: Option<Tensor>,
    #[prost(message, optional, tag = "6")]
    graph: Option<Graph>,
    #[prost(float, repeated, tag = "7")]
    floats: Vec<f32>,
    #[prost(int64, repeated, tag = "8")]
    ints: Vec<i64>,
    #[prost(bytes = "bytes", repeated, tag = "9")]
    strings: Vec<Bytes>,
    #[prost(message, repeated, tag = "10")]
    tensors: Vec<Tensor>,
    #[prost(message, repeated, tag = "11")]
    graphs: Vec<Graph>,
    #[prost(bytes = "bytes", optional, tag = "14")]
    type_proto: Option<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "15")]
    type_protos: Vec<Bytes>,
    #[prost(int32, optional, tag = "20")]
    kind: Option<i32>,
    #[prost(string, optional, tag = "21")]
    refers_to: Option<String>,
    #[prost(message, optional, tag = "22")]
    sparse_tensor: Option<SparseTensor>,
    #[prost(message, repeated, tag = "23")]
    sparse_tensors: Vec<SparseTensor>,
}

#[derive(Clone, Message)]
pub struct SparseTensor {
    #[prost(message, optional, tag = "1")]
    values: Option<Tensor>,
    #[prost(message, optional, tag = "2")]
    indices: Option<Tensor>,
    #[prost(int64, repeated, tag = "3")]
    shape: Vec<i64>,
}

#[derive(Clone, Message)]
pub struct Tensor {
    #[prost(int64, repeated, tag = "1")]
    pub shape: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub datatype: i32,
    #[prost(float, repeated, tag = "4")]
    floats: Vec<f32>,
    #[prost(int32, repeated, tag = "5")]
    int32s: Vec<i32>,
    #[prost(bytes = "bytes", repeated, tag = "6")]
    strings: Vec<Bytes>,
    #[prost(int64, repeated, tag = "7")]
    int64s: Vec<i64>,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(bytes = "bytes", optional, tag = "9")]
    raw: Option<Bytes>,
    #[prost(double, repeated, tag = "10")]
    doubles: Vec<f64>,
    #[prost(uint64, repeated, tag = "11")]
    uint64s: Vec<u64>,
    #[prost(message, repeated, tag = "13")]
    external_data: Vec<Entry>,
    #[prost(int32, tag = "14")]
    data_location: i32,
}

#[derive(Clone, Message)]
struct Entry {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    value: String,
}

impl Model {
    /// Returns every node, with those of subgraphs and functions.
    pub fn nodes(&self) -> Vec<&Node> {
        let in_functions = self.functions.iter().flat_map(|function| &function.nodes);
        let mut nodes: Vec<_> = self.graph.iter().flat_map(|graph| &graph.nodes).chain(in_functions).collect();
        let mut next = 0;
        while let Some(&node) = nodes.get(next) {
            nodes.extend(node.subgraphs().flat_map(|graph| &graph.nodes));
            next += 1;
        }
        nodes
    }

    /// Returns every tensor that the model holds, at any depth.
    pub fn tensors(&self) -> Vec<&Tensor> {
        let nodes = self.nodes();
        let mut tensors = Vec::new();
        let mut sparse = Vec::new();
        for graph in self.graph.iter().chain(nodes.iter().flat_map(|node| node.subgraphs())) {
            tensors.extend(&graph.initializers);
            sparse.extend(&graph.sparse_initializers);
        }
        for attribute in nodes.iter().flat_map(|node| &node.attributes) {
            tensors.extend(attribute.tensor.iter().chain(&attribute.tensors));
            sparse.extend(attribute.sparse_tensor.iter().chain(&attribute.sparse_tensors));
        }
        tensors.extend(sparse.into_iter().flat_map(|tensor| [&tensor.values, &tensor.indices]).flatten());
        tensors
    }
}

impl Node {
    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.iter().flat_map(|attribute| attribute.graph.iter().chain(&attribute.graphs))
    }
}

impl Tensor {
    pub fn new(name: String, datatype: i32, shape: Vec<i64>, raw: Vec<u8>) -> Self {
        Self { name, datatype, shape, raw: Some(raw.into()), ..Self::default() }
    }

    pub fn vector(name: String, values: impl IntoIterator<Item = f32>) -> Self {
        let raw: Vec<_> = values.into_iter().flat_map(f32::to_le_bytes).collect();
        Self::new(name, FLOAT, vec![(raw.len() / size_of::<f32>()) as i64], raw)
    }

    /// Returns the values of an fp32 tensor whose data is not in another file.
    pub fn values(&self) -> Vec<f32> {
        match &self.raw {
            Some(raw) => raw.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            None => self.floats.clone(),
        }
    }

    /// Returns the `location`, `offset` or `length` of data that is in another file.
    pub fn external(&self, key: &str) -> Option<&str> {
        let entry = self.external_data.iter().find(|entry| entry.key == key);
        entry.filter(|_| self.data_location == EXTERNAL).map(|entry| entry.value.as_str())
    }

    /// Takes in the data that was in another file.
    pub fn embed(&mut self, raw: Vec<u8>) {
        self.raw = Some(raw.into());
        self.external_data.clear();
        self.data_location = 0;
    }
}
