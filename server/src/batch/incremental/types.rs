//! Keeps all of a snapshot's Parquet parts at one schema, though different runs wrote them.

use anyhow::Result;
use arrow_schema::Schema;
use base64::{Engine, prelude::BASE64_STANDARD};

use crate::batch::{input::Input, output::parquet, schema};

pub fn decode(stored: &str) -> Result<Schema> {
    Ok(parquet::decode(BASE64_STANDARD.decode(stored)?.into())?.schema().as_ref().clone())
}

/// Returns the schema for a run. It is the stored one if that suits the changed files, or else the whole input.
pub fn choose(stored: Option<&str>, changed: &Input, whole: &Input) -> Result<String> {
    if let Some(stored) = stored
        && suits(stored, &survey(changed)?)?
    {
        return Ok(stored.into());
    }
    // A few files may need less than the others do, as when all their numbers are integers.
    let needed = survey(whole)?;
    Ok(match stored {
        Some(stored) if suits(stored, &needed)? => stored.into(),
        _ => needed,
    })
}

fn survey(input: &Input) -> Result<String> {
    let empty = arrow_array::RecordBatch::new_empty(schema::survey(input)?.into());
    Ok(BASE64_STANDARD.encode(parquet::encode(&empty)?))
}

fn suits(stored: &str, needed: &str) -> Result<bool> {
    let stored = decode(stored)?;
    Ok(decode(needed)?.fields().iter().all(|field| stored.fields().iter().any(|it| it == field)))
}
