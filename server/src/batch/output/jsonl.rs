use anyhow::Result;
use serde::{Serializer, ser::SerializeMap};

use super::{Answered, Prediction, Rejection, kept};

pub(super) fn part(rows: &[Answered], keep: &[String]) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    for Answered { fields, prediction, .. } in rows {
        let mut serializer = serde_json::Serializer::new(&mut content);
        let mut object = serializer.serialize_map(None)?;
        for (index, name) in kept(fields.names(), keep, prediction.names()) {
            object.serialize_entry(&name, &fields.0[index].1)?;
        }
        match prediction {
            Prediction::Embedding(vector) => object.serialize_entry("embedding", vector)?,
            Prediction::Label(label, score) => {
                object.serialize_entry("label", label).and_then(|()| object.serialize_entry("score", score))?;
            }
            Prediction::Score(score) => object.serialize_entry("score", score)?,
        }
        object.end()?;
        content.push(b'\n');
    }
    Ok(content)
}

pub(super) fn rejections(rejections: &[Rejection]) -> Result<Vec<u8>> {
    let lines = rejections.iter().map(|rejection| serde_json::to_string(rejection).map(|line| line + "\n"));
    Ok(lines.collect::<Result<String, _>>()?.into_bytes())
}
