//! Turns a chunk's answers into a part, and tells whether a stored part answers a chunk.

use anyhow::Result;
use arrow_schema::SchemaRef;
use serde_json::to_string;

use super::{Answered, Prediction, parquet};
use crate::batch::{columns::Columns, json, manifest::Format, openai, row::Row};

pub struct Encoder<'a> {
    pub format: Format,
    pub columns: Columns<'a>,
    /// Parquet parts give the kept columns these types. Other formats have none.
    pub schema: Option<SchemaRef>,
    /// OpenAI's answers name the model so.
    pub model: String,
}

impl Encoder<'_> {
    pub fn extension(&self) -> &'static str {
        if self.format == Format::Parquet { "parquet" } else { "jsonl" }
    }

    /// Encodes a part. There must be at least one row.
    pub fn part(&self, answered: &[Answered]) -> Result<Vec<u8>> {
        if let Some(schema) = &self.schema {
            return parquet::part(answered, schema, self.columns);
        }
        let mut content = String::new();
        for Answered { row, prediction } in answered {
            content += &self.opening(row);
            content += &match prediction {
                Prediction::Embedding(vector) => to_string(vector)? + "}",
                Prediction::Label(label, score) => format!(r#"{},"score":{}}}"#, to_string(label)?, to_string(score)?),
                Prediction::Score(score) => to_string(score)? + "}",
                Prediction::Response { vectors, tokens } => openai::closing(row, &self.model, vectors, *tokens)?,
            };
            content.push('\n');
        }
        Ok(content.into())
    }

    /// Returns true if a part is whole, and has exactly these rows, each with the fields that it would be given now.
    pub fn holds(&self, part: &[u8], rows: &[&Row]) -> bool {
        if rows.is_empty() || rows.iter().any(|row| row.fields.is_err()) {
            return false;
        }
        if let Some(schema) = &self.schema {
            return parquet::holds(part.to_vec().into(), rows, schema, self.columns);
        }
        let Ok(part) = std::str::from_utf8(part) else { return false };
        let lines: Vec<_> = part.split_inclusive('\n').collect();
        let answers = |(line, row): (&&str, &&Row)| {
            line.starts_with(&self.opening(row)) && line.ends_with('\n') && json::members(line).is_ok()
        };
        lines.len() == rows.len() && lines.iter().zip(rows).all(answers)
    }

    /// Returns a row's line up to the value of its first result.
    fn opening(&self, row: &Row) -> String {
        if self.format == Format::Openai {
            return openai::opening(row);
        }
        let fields = row.readable();
        let members = self.columns.kept(fields.names()).into_iter().map(|index| {
            let (name, value) = &fields.0[index];
            format!("{}:{value},", json::string(&self.columns.output_name(name, fields.names())))
        });
        format!("{{{}\"{}\":", String::from_iter(members), self.columns.gained[0])
    }
}
