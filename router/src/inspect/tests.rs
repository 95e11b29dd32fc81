use gleaner_policy::fleet::balance::Key;
use serde_json::{Value, json};

use super::*;

fn head(method: &str, path: &str) -> Parts {
    hyper::Request::builder().method(method).uri(path).body(()).unwrap().into_parts().0
}

fn profile(path: &str, body: impl Into<Bytes>) -> Profile {
    let head = head("POST", path);
    Profile::of_http(Route::of(&head, false), &head, &Targets::default(), || body.into())
}

fn conversation(body: Value) -> Option<Affinity> {
    profile("/v1/completions", body.to_string()).request.affinity
}

/// Returns a framed `ModelInferRequest` for the model `m`, with a `sequence_id` below 128.
pub fn inference(id: u8) -> Vec<u8> {
    [&b"\0\0\0\0\x16\x0a\x01m\x22\x11\x0a\x0bsequence_id\x12\x02\x10"[..], &[id]].concat()
}

#[test]
fn only_checks_and_metadata_are_not_load() {
    let is_load = |method, path: &str| Route::of(&head(method, path), path.contains('.')).is_load();
    for path in ["/health", "/readyz", "/v2/health/live", "/v2/models/m/ready", "/v2/models/m/config", "/v1/models"] {
        assert!(!is_load("GET", path), "{path}");
    }
    assert!(!is_load("POST", "/grpc.health.v1.Health/Check"));
    assert!(!is_load("POST", "/inference.GRPCInferenceService/ModelMetadata"));
    assert!(is_load("GET", "/") && is_load("GET", "/predict") && is_load("POST", "/v2/models/ready/infer"));
    assert!(is_load("POST", "/tei.v1.Embed/Embed"));
}

#[test]
fn a_plain_requests_body_is_not_looked_at() {
    let head = head("POST", "/v1/embeddings");
    let profile = Profile::of_http(Route::of(&head, false), &head, &Targets::default(), || unreachable!());
    assert_eq!(profile, Profile::default());
}

#[test]
fn a_conversation_is_known_by_its_opening_in_each_api() {
    let system = json!({"role": "system", "content": "Be brief."});
    let user = |text| json!({"role": "user", "content": text});
    let answer = json!({"role": "assistant", "content": null, "tool_calls": []});
    let raw =
        |text, more| format!("<|im_start|>system\nBe brief.<|im_start|>user\n{text}<|im_start|>assistant\n{more}");
    // Each case has a first turn, a later turn, and another conversation's first turn.
    let cases = [
        (
            "messages",
            [json!([system, user("a")]), json!([system, user("a"), answer, user("b")]), json!([system, user("b")])],
        ),
        ("input", [json!("a"), json!([user("a"), answer, user("b")]), json!("b")]),
        ("text_input", [json!(raw("a", "")), json!(raw("a", &raw("b", ""))), json!(raw("b", ""))]),
        ("prompt_cache_key", [json!("a"), json!("a"), json!("b")]),
    ];
    for (field, turns) in cases {
        let [first, later, other] = turns.map(|value| conversation(json!({field: value, "model": "m"})));
        assert!(first.is_some() && first == later && first != other, "{field}");
    }
}

/// In OpenAI's Responses API, `prompt` names a stored template and `text` sets the answer's format.
#[test]
fn a_body_with_several_apis_names_for_a_prompt_is_still_read() {
    let plain = conversation(json!({"input": "a"}));
    let body = json!({"input": "a", "stream": true, "prompt": null, "text": {"format": {"type": "text"}}});
    let request = profile("/v1/responses", body.to_string()).request;
    assert!(plain.is_some() && request.affinity == plain);
    assert!(matches!(request.work, Work::Generation { is_streamed: true, .. }));
}

#[test]
fn a_body_with_no_opening_has_no_affinity_and_is_still_a_generation() {
    for body in
        [json!({"prompt": "Once"}), json!({"prompt": [1, 2]}), json!({"messages": [7]}), json!({"messages": {}})]
    {
        assert_eq!(conversation(body), None);
    }
    let work = |path, body: &'static str| profile(path, body).request.work;
    assert_eq!(work("/generate", "{\"stream\": tr"), Work::Generation { prompt_bytes: 13, is_streamed: false });
    assert_eq!(work("/generate", "{\"stream\": true}"), Work::Generation { prompt_bytes: 16, is_streamed: true });
    assert_eq!(work("/generate_stream", "{}"), Work::Generation { prompt_bytes: 2, is_streamed: true });
}

#[test]
fn a_sequence_is_read_from_json_that_binary_tensors_follow() {
    let read = |id: &str| {
        let json = format!(r#"{{"inputs": [], "parameters": {{"sequence_id": {id}, "sequence_end": true}}}}"#);
        profile("/v2/models/m/versions/2/infer", [json.as_bytes(), &[0xff, 0]].concat()).sequence
    };
    let sequence = |id| Some(Sequence { key: Key::of("m").and(id), is_start: false, is_end: true });
    assert_eq!([read("18446744073709551615"), read(r#""\u00e9""#)], [sequence("18446744073709551615"), sequence("é")]);
    assert_eq!([read("0"), read("\"\""), read("null"), read("[")], [None; 4]);
}

#[test]
fn a_sequence_is_read_from_a_message_that_is_cut_short_after_its_parameters() {
    let mut message = [&inference(7)[..], b"\x22\x14\x0a\x0esequence_start\x12\x02\x08\x01", b"\x3a\xff\x7f"].concat();
    message[3] = 0x50;
    let expected = Sequence { key: Key::of("m").and("7"), is_start: true, is_end: false };
    assert_eq!(sequence::in_message(&message), Some(expected));
    assert!((0..inference(7).len()).all(|length| sequence::in_message(&message[..length]).is_none()));
    message[0] = 1;
    assert_eq!([sequence::in_message(&message), sequence::in_message(&inference(0))], [None; 2]);
}
