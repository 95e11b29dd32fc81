//! Seeded fuzzing of the parsers that face the network: valid requests, then damaged.

use bytes::Bytes;
use proptest::{prelude::*, test_runner::RngSeed};
use prost::Message;
use serde_json::json;

use super::{grpc, wire};
use crate::tensor::{DataType, Tensor, with_element};

fn tensors() -> impl Strategy<Value = Tensor> {
    let parts = (prop::sample::select(&DataType::ALL[..]), prop::collection::vec(0..4i64, 0..3), any::<u8>());
    parts.prop_map(|(datatype, shape, seed)| {
        let count = shape.iter().product::<i64>() as usize;
        // Bytes this small make no NaN, which JSON cannot carry.
        let byte = if datatype == DataType::Bool { seed % 2 } else { seed % 64 };
        with_element!(datatype,
            T => Tensor { name: "x".into(), datatype, shape, data: vec![byte; count * size_of::<T>()].into() },
            bytes => Tensor::of_strings("x", shape, (0..count).map(|index| "\u{e9}\"".repeat(index)))
        )
    })
}

/// Builds a request from a rendered response, which has the same form except for the name of its list.
fn rest_request(tensor: &Tensor, is_binary: bool) -> (Vec<u8>, Option<usize>) {
    let asked = wire::InferRequest {
        id: None,
        inputs: vec![],
        outputs: vec![],
        binary_by_default: is_binary,
        prompt_name: None,
    };
    let (mut body, json_length) = wire::render("m", &asked, std::slice::from_ref(tensor)).unwrap();
    let at = body.windows(9).position(|window| window == b"\"outputs\"").unwrap();
    body[at..at + 9].copy_from_slice(b" \"inputs\"");
    (body, json_length)
}

/// Generates positions, each with a byte to put there. `None` cuts the rest off.
fn damage() -> impl Strategy<Value = Vec<(prop::sample::Index, Option<u8>)>> {
    let bytes = prop_oneof![any::<u8>(), prop::sample::select(&b"0189-[]{},\"e."[..])];
    prop::collection::vec((any::<prop::sample::Index>(), prop::option::weighted(0.9, bytes)), 1..4)
}

fn damaged(mut body: Vec<u8>, damage: Vec<(prop::sample::Index, Option<u8>)>) -> Bytes {
    for (place, byte) in damage {
        let at = place.index(body.len());
        match byte {
            Some(byte) => body[at] = byte,
            None => body.truncate(at + 1),
        }
    }
    body.into()
}

/// Returns true if a tensor's data matches its shape, which the rest of the server relies on once it is accepted.
fn is_whole(tensor: &Tensor) -> bool {
    with_element!(tensor.datatype, T => tensor.data.len() == tensor.len() * size_of::<T>(), bytes => tensor.strings().count() == tensor.len())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: std::env::var("PROPTEST_CASES").map_or(2000, |cases| cases.parse().unwrap()),
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_tensor_survives_rest(tensor in tensors(), is_binary: bool) {
        let (body, json_length) = rest_request(&tensor, is_binary);
        let parsed = wire::parse(&body.into(), json_length).unwrap().inputs;
        // serde_json may read a double one unit off in its last place.
        prop_assert!(parsed == [tensor.clone()] || (tensor.datatype == DataType::Fp64 && !is_binary && is_whole(&parsed[0])));
    }

    #[test]
    fn a_damaged_rest_request_is_refused_or_whole(tensor in tensors(), is_binary: bool, damage in damage()) {
        let (body, json_length) = rest_request(&tensor, is_binary);
        let inputs = wire::parse(&damaged(body, damage), json_length).map(|request| request.inputs);
        prop_assert!(inputs.unwrap_or_default().iter().all(is_whole));
    }

    #[test]
    fn a_damaged_grpc_request_is_refused_or_whole(tensor in tensors(), damage in damage()) {
        let header = grpc::api::Tensor { name: tensor.name, datatype: tensor.datatype.to_string(), shape: tensor.shape, contents: None };
        let request = grpc::api::ModelInferRequest { inputs: vec![header], raw_input_contents: vec![tensor.data], ..Default::default() };
        let request = grpc::api::ModelInferRequest::decode(damaged(request.encode_to_vec(), damage)).unwrap_or_default();
        prop_assert!(grpc::tensors(request.inputs, request.raw_input_contents).unwrap_or_default().iter().all(is_whole));
    }
}

#[test]
fn deep_nesting_is_refused_without_overflowing_the_stack() {
    let data = format!("{}1{}", "[".repeat(100_000), "]".repeat(100_000));
    let body = json!({"inputs": [{"name": "x", "datatype": "INT8", "shape": [1], "data": "DATA"}]})
        .to_string()
        .replace("\"DATA\"", &data);
    assert!(wire::parse(&body.into(), None).unwrap_err().to_string().contains("recursion limit"));
}

#[test]
fn grpc_contents_are_packed_and_checked_for_range() {
    let tensor = |values: Vec<i32>| {
        let contents = Some(grpc::api::Contents { int_contents: values, ..Default::default() });
        grpc::tensors(
            vec![grpc::api::Tensor { name: "x".into(), datatype: "INT16".into(), shape: vec![2], contents }],
            vec![],
        )
    };
    assert_eq!(tensor(vec![1, -2]).unwrap()[0].data, [1, 0, 0xfe, 0xff][..]);
    assert!(tensor(vec![1, 40_000]).unwrap_err().to_string().contains("do not fit INT16"));
}
