//! Rewrites a graph so that its linear layers multiply in int8. Everything else stays in fp32.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context, Result, ensure};

use super::weights;
use crate::model::onnx::{FLOAT, Graph, INT8, Model, Node, OperatorSet, Tensor, ValueInfo};

/// ONNX Runtime's own operators are in this domain.
const RUNTIME_DOMAIN: &str = "com.microsoft";

/// Has a value for each channel of each tensor that a linear layer reads.
pub type Channels = BTreeMap<String, Vec<f32>>;

/// Returns true if the graph rounds its activations as it runs.
pub fn is_quantised(model: &Model) -> bool {
    let rounds = |name: &str| name.starts_with("DynamicQuantize") || matches!(name, "QuantizeLinear" | "MatMulNBits");
    model.nodes().iter().any(|node| rounds(&node.operator))
}

/// Holds a graph's initializers, by every name that they go by.
struct Constants<'a>(HashMap<&'a str, &'a Tensor>);

impl<'a> Constants<'a> {
    fn of(graph: &'a Graph) -> Self {
        let mut known: HashMap<_, _> = graph.initializers.iter().map(|it| (it.name.as_str(), it)).collect();
        for node in graph.nodes.iter().filter(|node| node.operator == "Identity") {
            if let Some(&tensor) = known.get(node.inputs[0].as_str()) {
                known.insert(&node.outputs[0], tensor);
            }
        }
        Self(known)
    }

    fn get(&self, name: &str) -> Option<&'a Tensor> {
        self.0.get(name).copied()
    }

    /// Returns the node's weights if it is a linear layer: a product of an activation and a constant fp32 matrix.
    fn linear_weights(&self, node: &Node) -> Option<&'a Tensor> {
        let [input, weights] = &node.inputs[..] else { return None };
        let weights = self.get(weights).filter(|_| node.operator == "MatMul" && self.get(input).is_none())?;
        (weights.datatype == FLOAT && matches!(weights.shape[..], [(1..), (1..)])).then_some(weights)
    }

    /// Returns the constant that the node adds to a product of this many columns.
    fn bias(&self, node: &Node, columns: i64) -> Option<&'a Tensor> {
        let bias = node.inputs.iter().find_map(|input| self.get(input))?;
        (node.operator == "Add" && bias.shape == [columns]).then_some(bias)
    }
}

/// Returns zeros for the channels of the linear layers' inputs. It fails if those layers are not where the work is.
pub fn linear_inputs(graph: &Graph) -> Result<Channels> {
    let constants = Constants::of(graph);
    let mut channels = Channels::new();
    let mut covered = 0;
    let mut others = BTreeMap::<&str, i64>::new();
    // An embedding table is only looked up in, which costs next to nothing.
    let is_work = |node: &&Node| !matches!(node.operator.as_str(), "Gather" | "EmbedLayerNormalization" | "Identity");
    for node in graph.nodes.iter().filter(is_work) {
        let matrices = node.inputs.iter().filter_map(|input| constants.get(input)).filter(|it| it.shape.len() > 1);
        let size: i64 = matrices.map(|matrix| matrix.shape.iter().product::<i64>()).sum();
        if let Some(weights) = constants.linear_weights(node) {
            channels.insert(node.inputs[0].clone(), vec![0.0; weights.shape[0] as usize]);
            covered += size;
        } else if size > 0 && node.operator != "MatMul" {
            *others.entry(&node.operator).or_default() += size;
        }
    }
    if let Some((operator, size)) = others.into_iter().max_by_key(|(_, size)| *size) {
        ensure!(
            size <= covered,
            "it has more weights in {operator} operators than in fp32 MatMul operators, which alone can be quantised"
        );
    }
    ensure!(covered > 0, "it has no fp32 MatMul operators with weights, which alone can be quantised");
    Ok(channels)
}

/// Makes these tensors outputs of the graph, so that a run shows their values.
pub fn expose<'a>(graph: &mut Graph, names: impl Iterator<Item = &'a String>) {
    for name in names {
        if graph.outputs.iter().all(|output| output.name != *name) {
            graph.outputs.push(ValueInfo { name: name.clone(), value_type: None });
        }
    }
}

/// Replaces each linear layer with one operator that takes a scale from its input, multiplies in int8 and adds the bias.
pub fn quantise(model: &mut Model, factors: &Channels) -> Result<()> {
    let reads = count_reads(model);
    let graph = model.graph.as_mut().context("it has no graph")?;
    let constants = Constants::of(graph);
    let mut nodes = Vec::new();
    let mut added = Vec::new();
    let mut smoothed = HashSet::new();
    let mut fused = HashSet::new();
    for (index, node) in graph.nodes.iter().enumerate() {
        let Some(matrix) = constants.linear_weights(node) else {
            nodes.extend((!fused.contains(&index)).then(|| node.clone()));
            continue;
        };
        let input = &node.inputs[0];
        let product = &node.outputs[0];
        let factors = &factors[input];
        if smoothed.insert(input) {
            added.push(Tensor::vector(name(input, "smoothing"), factors.iter().map(|factor| factor.recip())));
            nodes.push(new_node("", "Mul", vec![input.clone(), name(input, "smoothing")], name(input, "smoothed")));
        }
        let (rounded, scales) = weights::quantise(matrix.values(), factors);
        added.push(Tensor::new(name(product, "weights"), INT8, matrix.shape.clone(), rounded));
        added.push(Tensor::vector(name(product, "scales"), scales));
        // On a CPU without VNNI, ONNX Runtime shifts the weights and this zero point to uint8.
        added.push(Tensor::new(name(product, "zero"), INT8, Vec::new(), vec![0]));
        let mut inputs = vec![name(input, "smoothed")];
        inputs.extend(["weights", "scales", "zero"].map(|part| name(product, part)));

        let mut output = product;
        if reads.get(product) == Some(&1)
            && let Some((next, reader)) = graph.nodes.iter().enumerate().find(|(_, it)| it.inputs.contains(product))
            && let Some(bias) = constants.bias(reader, matrix.shape[1])
        {
            inputs.push(bias.name.clone());
            output = &reader.outputs[0];
            fused.insert(next);
        }
        nodes.push(new_node(RUNTIME_DOMAIN, "DynamicQuantizeMatMul", inputs, output.clone()));
    }
    graph.nodes = nodes;
    graph.initializers.extend(added);
    if model.operator_sets.iter().all(|set| set.domain != RUNTIME_DOMAIN) {
        model.operator_sets.push(OperatorSet { domain: RUNTIME_DOMAIN.into(), version: 1 });
    }
    drop_unread_initializers(model);
    Ok(())
}

fn name(tensor: &str, part: &str) -> String {
    format!("{tensor}/int8/{part}")
}

fn new_node(domain: &str, operator: &str, inputs: Vec<String>, output: String) -> Node {
    Node { domain: domain.into(), operator: operator.into(), inputs, outputs: vec![output], ..Node::default() }
}

/// Counts the nodes and graph outputs that read each tensor. A subgraph may read those of the graph around it.
fn count_reads(model: &Model) -> HashMap<String, usize> {
    let nodes = model.nodes();
    let graphs = model.graph.iter().chain(nodes.iter().flat_map(|node| node.subgraphs()));
    let outputs = graphs.flat_map(|graph| &graph.outputs).map(|output| &output.name);
    let mut reads = HashMap::new();
    for name in nodes.iter().flat_map(|node| &node.inputs).chain(outputs) {
        *reads.entry(name.clone()).or_default() += 1;
    }
    reads
}

fn drop_unread_initializers(model: &mut Model) {
    let reads = count_reads(model);
    let Some(graph) = &mut model.graph else { return };
    // Some exporters list initializers as inputs too, and one that was dropped would then have to be sent.
    let initializers: HashSet<_> = graph.initializers.iter().map(|tensor| &tensor.name).collect();
    graph.inputs.retain(|input| !initializers.contains(&input.name));
    graph.initializers.retain(|tensor| reads.contains_key(&tensor.name));
}
