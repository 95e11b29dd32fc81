//! The Open Inference Protocol's view of each task, which REST and gRPC share.

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;

use super::{check_count, items};
use crate::{
    failure::{Failure, Result, require},
    model::{Answer, Item, Model, Task, TextOptions},
    tensor::{DataType, Signature, Tensor, match_up},
};

pub const SERVER_NAME: &str = "gleaner-server";
pub const EXTENSIONS: [&str; 1] = ["binary_tensor_data"];
pub const PLATFORM: &str = "onnx_onnxv1";

pub fn inputs(model: &Model) -> Vec<Signature> {
    let names: &[_] = match model.task {
        Task::Tensors => return model.inputs.clone(),
        Task::Embedding | Task::TextClassification => &["text"],
        Task::Reranking => &["query", "text"],
        Task::ImageClassification => &["image"],
    };
    names.iter().map(|name| Signature::new(name, DataType::Bytes, &[-1])).collect()
}

pub fn outputs(model: &Model) -> Vec<Signature> {
    let score = Signature::new("score", DataType::Fp32, &[-1]);
    match model.task {
        Task::Tensors => model.outputs.clone(),
        Task::Embedding => vec![Signature::new("embedding", DataType::Fp32, &[-1, -1])],
        Task::Reranking => vec![score],
        Task::TextClassification | Task::ImageClassification => {
            vec![
                Signature::new("label", DataType::Bytes, &[-1]),
                score,
                Signature::new("scores", DataType::Fp32, &[-1, -1]),
            ]
        }
    }
}

/// Returns the items to run and the outputs to give. A request that names no output gets them all.
pub fn prepare(
    model: &Model,
    tensors: Vec<Tensor>,
    requested: &[&str],
    prompt_name: Option<&str>,
) -> Result<(Vec<Item>, Vec<Signature>)> {
    let signatures = inputs(model);
    let offered = outputs(model);
    let tensors = match_up(tensors, &signatures)?;
    let mut wanted = Vec::<Signature>::new();
    for name in requested {
        let names = || offered.iter().map(|output| &output.name).collect::<Vec<_>>();
        let output = offered.iter().find(|output| output.name == *name);
        let output = output.ok_or_else(|| {
            Failure::bad_input(format!("the model has no output {name:.64?}; its outputs are {:?}", names()))
        })?;
        require!(!wanted.contains(output), "output {name:?} is asked for twice");
        wanted.push(output.clone());
    }
    let wanted = if wanted.is_empty() { offered } else { wanted };

    let takes_text = model.task.takes_text();
    require!(takes_text || prompt_name.is_none(), "prompt_name does not apply to the task {}", model.task);
    if model.task == Task::Tensors {
        signatures.iter().zip(&tensors).try_for_each(|(signature, tensor)| signature.check_shape(&tensor.shape))?;
        return Ok((vec![Item::Tensors { inputs: tensors, outputs: wanted.clone() }], wanted));
    }
    for Tensor { name, shape, .. } in &tensors {
        // Triton's clients often send a column.
        require!(matches!(shape[..], [_] | [_, 1]), "input {name:?} has the shape {shape:?}, and the model takes [-1]");
        check_count(shape[0] as usize)?;
    }
    let options = TextOptions { prompt_name, ..TextOptions::default() };
    let items = match &tensors[..] {
        [images] if !takes_text => items(images.strings(), |image| model.image(image_bytes(images, image))),
        [queries, texts] => pairs(model, &queries.texts()?, &texts.texts()?, options),
        [texts, ..] => items(texts.texts()?, |text| model.text_with(text, None, options)),
        [] => Ok(Vec::new()),
    };
    Ok((items?, wanted))
}

fn pairs(model: &Model, queries: &[&str], texts: &[&str], options: TextOptions) -> Result<Vec<Item>> {
    require!(
        queries.len() == 1 || queries.len() == texts.len(),
        "give one query, or one for each of the {} texts",
        texts.len()
    );
    items(texts.iter().zip(queries.iter().cycle()), |(text, query)| model.text_with(text, Some(query), options))
}

/// Returns an image's bytes. JSON can carry an image only as base64, which no JPEG or PNG can be mistaken for.
fn image_bytes(tensor: &Tensor, element: &[u8]) -> Bytes {
    BASE64_STANDARD.decode(element).map_or_else(|_| tensor.data.slice_ref(element), Into::into)
}

pub fn respond(model: &Model, mut answers: Vec<Answer>, wanted: &[Signature]) -> Vec<Tensor> {
    if model.task == Task::Tensors {
        return answers.pop().unwrap_or_default().tensors;
    }
    let rows = answers.len() as i64;
    let tops = || answers.iter().map(|answer| model.top_label(&answer.values));
    let output = |Signature { name, .. }: &Signature| match name.as_str() {
        "label" => Tensor::of_strings(name, vec![rows], tops().map(|(label, _)| label)),
        "score" => Tensor::of(name, DataType::Fp32, vec![rows], tops().map(|(_, score)| score)),
        _ => {
            let width = answers.first().map_or(0, |answer| answer.values.len() as i64);
            Tensor::of(
                name,
                DataType::Fp32,
                vec![rows, width],
                answers.iter().flat_map(|answer| answer.values.iter().copied()),
            )
        }
    };
    wanted.iter().map(output).collect()
}
