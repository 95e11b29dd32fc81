//! The input's files as a snapshot knows them, and how to tell that one is unchanged.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::batch::{
    Options,
    input::Input,
    output::{ChunkId, Tally},
    pipeline,
};

/// A source is the least that can be replaced: one table, or the images that share a part.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Source {
    pub files: Vec<SourceFile>,
    #[serde(flatten)]
    pub tally: Tally,
    /// Maps the path of each of its parts and files of rejections to its size.
    pub results: BTreeMap<String, u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SourceFile {
    pub name: String,
    size: u64,
    version: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sha256: Option<String>,
    /// Its folders' names give its rows these fields, whose types depend on the other folders.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    partitions: Vec<(String, String)>,
}

/// Maps the name of each file of the input to its description.
pub type SourceFiles = BTreeMap<String, SourceFile>;

pub fn describe(input: &Input) -> Result<SourceFiles> {
    let is_hashed = input.is_known_by_content();
    let files = input.files.iter().enumerate().map(|(index, file)| {
        let described = SourceFile {
            name: file.name.clone(),
            size: file.size,
            version: file.version.trim_matches('"').into(),
            sha256: is_hashed.then(|| input.sha256(file)).transpose()?,
            partitions: if input.is_images() { Vec::new() } else { input.partition_fields(index).0 },
        };
        Ok((file.name.clone(), described))
    });
    files.collect()
}

impl SourceFile {
    fn is_same(&self, other: &Self) -> bool {
        let has_same_content = match (&self.sha256, &other.sha256) {
            (Some(own), Some(others)) => own == others,
            _ => !self.version.is_empty() && self.version == other.version,
        };
        has_same_content && (&self.name, self.size, &self.partitions) == (&other.name, other.size, &other.partitions)
    }
}

impl Source {
    /// Returns the source with its files' present descriptions, unless one of them has changed or gone.
    pub fn if_unchanged(&self, present: &SourceFiles) -> Option<Self> {
        let files = self.files.iter().map(|old| present.get(&old.name).filter(|new| new.is_same(old)).cloned());
        Some(Self { files: files.collect::<Option<_>>()?, ..self.clone() })
    }

    pub fn has_same_files(&self, other: &Self) -> bool {
        self.files.len() == other.files.len() && self.files.iter().zip(&other.files).all(|(a, b)| a.is_same(b))
    }

    pub fn first_name(&self) -> &str {
        self.files.first().map_or("", |file| &file.name)
    }
}

/// Returns true if the sources have exactly the present files, all unchanged.
pub fn are_current(sources: &[Source], present: &SourceFiles) -> bool {
    let files = || sources.iter().flat_map(|source| &source.files);
    files().count() == present.len() && files().all(|old| present.get(&old.name).is_some_and(|new| new.is_same(old)))
}

/// Holds the sources that a run is to process. Each key is what the names of the source's chunks start with.
pub type Pending = BTreeMap<String, Source>;

/// Divides the input's files into sources.
pub fn divide(options: &Options, input: &Input, described: &SourceFiles) -> Result<Pending> {
    let source = |files| Source { files, ..Source::default() };
    if !input.is_images() {
        let tables = input.files.iter().enumerate();
        return Ok(tables
            .map(|(table, it)| (format!("{table:06}"), source(vec![described[&it.name].clone()])))
            .collect());
    }
    let mut rows = input.rows(0)?;
    let mut pending = Pending::new();
    loop {
        let chunk = pipeline::next_chunk(&mut rows, options)?;
        if chunk.is_empty() {
            return Ok(pending);
        }
        let files = chunk.iter().map(|row| described[&input.file_of(0, row).name].clone());
        pending.insert(ChunkId { table: 0, index: pending.len() }.to_string(), source(files.collect()));
    }
}

/// Returns the key of the pending source that has this chunk.
pub fn key_of<'a>(pending: &Pending, chunk: &'a str) -> &'a str {
    if pending.contains_key(chunk) { chunk } else { chunk.split('-').next().unwrap_or_default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(versions: &[(&str, &str)]) -> SourceFiles {
        let mut files = SourceFiles::new();
        for &(name, version) in versions {
            let file = SourceFile {
                name: name.into(),
                size: 1,
                version: version.into(),
                sha256: None,
                partitions: Vec::new(),
            };
            files.insert(name.into(), file);
        }
        files
    }

    #[test]
    fn sources_are_current_until_a_file_comes_changes_or_goes() {
        let published = files(&[("a", "1"), ("b", "1")]);
        let sources = [Source { files: published.values().cloned().collect(), ..Source::default() }];
        assert!(are_current(&sources, &published));
        assert!(!are_current(&sources, &files(&[("a", "1"), ("b", "1"), ("c", "1")])));
        assert!(!are_current(&sources, &files(&[("a", "1"), ("b", "2")])));
        assert!(!are_current(&sources, &files(&[("a", "1"), ("c", "1")])));
        assert!(!are_current(&sources, &files(&[("a", "1")])));
    }
}
