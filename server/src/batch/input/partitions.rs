//! Columns whose values are in the names of folders, such as `lang=en/`, as Hive, Spark and Arrow write them.

use std::collections::BTreeSet;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::{
    batch::{json, row::Fields},
    storage::Entry,
};

const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

#[derive(Clone, Serialize, Deserialize)]
pub struct Partitions {
    /// These columns have a value that is not a plain integer, so all their values are text.
    texts: BTreeSet<String>,
}

impl Partitions {
    pub fn of(files: &[Entry]) -> Self {
        let is_integer = |value: &str| value.parse::<i64>().is_ok_and(|number| number.to_string() == value);
        let pairs = files.iter().flat_map(|file| pairs(&file.name));
        Self { texts: pairs.filter(|(_, value)| value != NULL && !is_integer(value)).map(|(name, _)| name).collect() }
    }

    pub fn fields(&self, file: &Entry) -> Fields {
        let field = |(name, value): (String, String)| match value.as_str() {
            NULL => (name, "null".into()),
            _ if self.texts.contains(&name) => (name, json::string(&value)),
            _ => (name, value),
        };
        Fields(pairs(&file.name).map(field).collect())
    }
}

fn pairs(path: &str) -> impl Iterator<Item = (String, String)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8().map_or(text.into(), Into::into);
    let folders = path.rsplit_once('/').unwrap_or_default().0.split('/');
    let pairs = folders.filter_map(|folder| folder.split_once('=')).filter(|(name, _)| !name.is_empty());
    pairs.map(move |(name, value)| (decode(name), decode(value)))
}
