//! An inference request and its response over REST: JSON, then any binary tensors.

use std::fmt;

use bytes::Bytes;
use half::f16;
use serde::{
    Deserialize, Serialize, Serializer,
    de::{self, DeserializeSeed, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

use super::http::{explain, parse_json};
use crate::{
    failure::{Failure, Result, require},
    tensor::{DataType, Element, Tensor, write_string},
};

const MAX_TENSORS: usize = 1024;

#[derive(Debug)]
pub struct InferRequest {
    pub id: Option<String>,
    pub inputs: Vec<Tensor>,
    /// Each output that was asked for is listed with whether it should be binary.
    pub outputs: Vec<(String, bool)>,
    pub binary_by_default: bool,
    pub prompt_name: Option<String>,
}

#[derive(Deserialize)]
struct Header<'a> {
    id: Option<String>,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    inputs: Vec<Input<'a>>,
    outputs: Option<Vec<RequestedOutput>>,
}

#[derive(Deserialize)]
struct Input<'a> {
    name: String,
    datatype: String,
    shape: Vec<i64>,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct RequestedOutput {
    name: String,
    parameters: Option<Parameters>,
}

#[derive(Default, Deserialize)]
struct Parameters {
    binary_data_size: Option<usize>,
    binary_data: Option<bool>,
    binary_data_output: Option<bool>,
    prompt_name: Option<String>,
}

/// Parses an inference request. `json_length` is the header `Inference-Header-Content-Length`.
pub fn parse(body: &Bytes, json_length: Option<usize>) -> Result<InferRequest> {
    let json_length = json_length.unwrap_or(body.len());
    require!(
        json_length <= body.len(),
        "the body is cut short: it has {} bytes, and its JSON alone should have {json_length}",
        body.len()
    );
    let header: Header = parse_json(&body[..json_length])?;
    let mut binary = body.slice(json_length..);
    require!(header.inputs.len() <= MAX_TENSORS, "the request has over {MAX_TENSORS} inputs");

    let mut inputs = Vec::new();
    for Input { name, datatype, shape, parameters, data } in header.inputs {
        let datatype = datatype.parse()?;
        let data = match (parameters.unwrap_or_default().binary_data_size, data) {
            (Some(size), None) => {
                require!(
                    size <= binary.len(),
                    "the body is cut short: input {name:.64?} needs {size} bytes, and {} are left",
                    binary.len()
                );
                binary.split_to(size)
            }
            (None, Some(json)) => {
                let mut bytes = Vec::new();
                let outcome = Flatten { datatype, out: &mut bytes }.deserialize(json);
                outcome.map_err(|error| {
                    Failure::bad_input(format!("the data of input {name:.64?}: {}", explain(&error)))
                })?;
                bytes.into()
            }
            _ => {
                return Err(Failure::bad_input(format!("input {name:.64?} must have either data or binary_data_size")));
            }
        };
        inputs.push(Tensor::checked(name, datatype, shape, data)?);
    }
    require!(binary.is_empty(), "the body has {} bytes that belong to no input", binary.len());

    let Parameters { binary_data_output, prompt_name, .. } = header.parameters.unwrap_or_default();
    let binary_by_default = binary_data_output.unwrap_or(false);
    let outputs = header.outputs.into_iter().flatten();
    let outputs = outputs
        .map(|output| (output.name, output.parameters.unwrap_or_default().binary_data.unwrap_or(binary_by_default)));
    Ok(InferRequest { id: header.id, inputs, outputs: outputs.collect(), binary_by_default, prompt_name })
}

/// Writes flat or nested JSON straight into a tensor's bytes.
struct Flatten<'a> {
    datatype: DataType,
    out: &'a mut Vec<u8>,
}

impl<'de> DeserializeSeed<'de> for Flatten<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> std::result::Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

/// Appends an integer to `out`. Returns false if the datatype is not an integer type, or cannot hold the value.
pub fn write_integer(datatype: DataType, value: i128, out: &mut Vec<u8>) -> bool {
    fn write<T: Element + TryFrom<i128>>(value: i128, out: &mut Vec<u8>) -> bool {
        T::try_from(value).map(|value| value.write(out)).is_ok()
    }
    match datatype {
        DataType::Uint8 => write::<u8>(value, out),
        DataType::Uint16 => write::<u16>(value, out),
        DataType::Uint32 => write::<u32>(value, out),
        DataType::Uint64 => write::<u64>(value, out),
        DataType::Int8 => write::<i8>(value, out),
        DataType::Int16 => write::<i16>(value, out),
        DataType::Int32 => write::<i32>(value, out),
        DataType::Int64 => write::<i64>(value, out),
        _ => false,
    }
}

impl<'de> Visitor<'de> for Flatten<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a value that {} can hold", self.datatype)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> std::result::Result<(), A::Error> {
        while elements.next_element_seed(Flatten { datatype: self.datatype, out: self.out })?.is_some() {}
        Ok(())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> std::result::Result<(), E> {
        match self.datatype {
            DataType::Bool => value.write(self.out),
            _ => return Err(E::invalid_type(de::Unexpected::Bool(value), &self)),
        }
        Ok(())
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> std::result::Result<(), E> {
        if write_integer(self.datatype, value.into(), self.out) { Ok(()) } else { self.visit_f64(value as f64) }
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> std::result::Result<(), E> {
        if write_integer(self.datatype, value.into(), self.out) { Ok(()) } else { self.visit_f64(value as f64) }
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> std::result::Result<(), E> {
        match self.datatype {
            DataType::Fp16 if f16::from_f64(value).is_finite() => f16::from_f64(value).write(self.out),
            DataType::Fp32 if (value as f32).is_finite() => (value as f32).write(self.out),
            DataType::Fp64 => value.write(self.out),
            _ => return Err(E::invalid_value(de::Unexpected::Other(&format!("the number {value}")), &self)),
        }
        Ok(())
    }

    fn visit_str<E: de::Error>(self, value: &str) -> std::result::Result<(), E> {
        match self.datatype {
            DataType::Bytes => write_string(value.as_bytes(), self.out),
            _ => return Err(E::invalid_type(de::Unexpected::Other("a string"), &self)),
        }
        Ok(())
    }
}

#[derive(Serialize)]
struct Response<'a> {
    model_name: &'a str,
    model_version: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    outputs: Vec<Output<'a>>,
}

#[derive(Serialize)]
struct Output<'a> {
    name: &'a str,
    datatype: String,
    shape: &'a [i64],
    #[serde(flatten)]
    content: Content<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content<'a> {
    Data(#[serde(serialize_with = "flat_json")] &'a Tensor),
    Parameters { binary_data_size: usize },
}

fn flat_json<S: Serializer>(tensor: &&Tensor, out: S) -> std::result::Result<S::Ok, S::Error> {
    match tensor.datatype {
        DataType::Bool => out.collect_seq(tensor.values::<bool>()),
        DataType::Uint8 => out.collect_seq(tensor.values::<u8>()),
        DataType::Uint16 => out.collect_seq(tensor.values::<u16>()),
        DataType::Uint32 => out.collect_seq(tensor.values::<u32>()),
        DataType::Uint64 => out.collect_seq(tensor.values::<u64>()),
        DataType::Int8 => out.collect_seq(tensor.values::<i8>()),
        DataType::Int16 => out.collect_seq(tensor.values::<i16>()),
        DataType::Int32 => out.collect_seq(tensor.values::<i32>()),
        DataType::Int64 => out.collect_seq(tensor.values::<i64>()),
        DataType::Fp16 => out.collect_seq(tensor.values::<f16>().map(f16::to_f32)),
        DataType::Fp32 => out.collect_seq(tensor.values::<f32>()),
        DataType::Fp64 => out.collect_seq(tensor.values::<f64>()),
        DataType::Bytes => out.collect_seq(tensor.strings().map(String::from_utf8_lossy)),
    }
}

/// Returns a response's body, and the length of its JSON if binary tensors follow that.
pub fn render(model_name: &str, request: &InferRequest, tensors: &[Tensor]) -> Result<(Vec<u8>, Option<usize>)> {
    let is_binary = |tensor: &Tensor| {
        request
            .outputs
            .iter()
            .find(|(name, _)| *name == tensor.name)
            .map_or(request.binary_by_default, |(_, binary)| *binary)
    };
    for tensor in tensors.iter().filter(|tensor| !is_binary(tensor)) {
        require!(
            tensor.is_finite(),
            "output {:?} has NaN or an infinity, which JSON cannot carry; ask for it as binary_data",
            tensor.name
        );
    }
    let outputs = tensors.iter().map(|tensor| Output {
        name: &tensor.name,
        datatype: tensor.datatype.to_string(),
        shape: &tensor.shape,
        content: if is_binary(tensor) {
            Content::Parameters { binary_data_size: tensor.data.len() }
        } else {
            Content::Data(tensor)
        },
    });
    let response = Response { model_name, model_version: "1", id: request.id.as_deref(), outputs: outputs.collect() };
    let mut body = serde_json::to_vec(&response).map_err(Failure::internal)?;
    let json_length = tensors.iter().any(is_binary).then_some(body.len());
    tensors.iter().filter(|tensor| is_binary(tensor)).for_each(|tensor| body.extend_from_slice(&tensor.data));
    Ok((body, json_length))
}
