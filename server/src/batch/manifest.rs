//! The manifest, which records the job whose results an output folder holds.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Options;
use crate::{
    model::{Precision, hex},
    storage::Entry,
};

/// The format version covers the manifest, the names of the other files, and the rule by which chunks are cut.
const VERSION: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Jsonl,
    Parquet,
    /// Answers to the requests in a file for OpenAI's Batch API
    Openai,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    version: u32,
    /// `model` and `input` are only for people to read. The digests decide, so a model or an input may move.
    model: String,
    input: String,
    model_sha256: String,
    input_sha256: String,
    task: String,
    /// The model's digest covers the precision too. It is here so that a refusal can name it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    int8: bool,
    max_length: Option<u32>,
    column: String,
    query_column: String,
    keep: Vec<String>,
    encoding: Option<String>,
    format: Format,
    pub rows_per_part: u32,
}

impl Manifest {
    pub fn new(options: &Options, format: Format, model_sha256: String, input_sha256: String) -> Self {
        Self {
            version: VERSION,
            model: without_credentials(&options.model.model),
            input: options.input.clone(),
            model_sha256,
            input_sha256,
            task: options.model.task.to_string(),
            int8: options.model.precision == Precision::Int8,
            max_length: options.model.max_length,
            column: options.column.clone(),
            query_column: options.query_column.clone(),
            keep: options.keep.clone(),
            encoding: options.encoding.map(|encoding| encoding.name().into()),
            format,
            rows_per_part: options.rows_per_part,
        }
    }

    pub fn is_version_1(&self) -> bool {
        self.version == 1
    }

    pub fn model(&self) -> String {
        self.model.clone()
    }

    /// Returns a digest that is the same for every shard of a job, wherever each finds the model and the input.
    pub fn digest(&self) -> String {
        let job = Self { model: String::new(), input: String::new(), ..self.clone() };
        hex(&Sha256::digest(serde_json::json!(job).to_string()))
    }

    /// Returns a digest of what decides each row's result, whatever the input and the size of the parts.
    pub fn settings_digest(&self) -> String {
        Self { input_sha256: String::new(), rows_per_part: 0, ..self.clone() }.digest()
    }

    fn check_input(&self, sha256: &str) -> Result<()> {
        ensure!(
            self.input_sha256 == sha256,
            "it holds the results of another input, or of {} before it changed",
            self.input
        );
        Ok(())
    }

    /// Fails, naming the difference, unless this job can resume from the stored one.
    pub fn check_against(&self, old: &Self) -> Result<()> {
        ensure!(self.int8 == old.int8, "it was made with --precision {}", if old.int8 { "int8" } else { "fp32" });
        let or_settings = match old.is_version_1() {
            true => {
                "or an earlier release wrote it, which ignored some of this model's settings and so gave wrong results"
            }
            false => "or of other files or settings",
        };
        ensure!(
            self.model_sha256 == old.model_sha256,
            "it holds the results of another model ({}), {or_settings}",
            old.model
        );
        old.check_input(&self.input_sha256)?;
        let same = [
            ("task", self.task == old.task),
            ("max-length", self.max_length == old.max_length),
            ("column", self.column == old.column),
            ("query-column", self.query_column == old.query_column),
            ("keep", self.keep == old.keep),
            ("encoding", self.encoding == old.encoding),
            ("format", self.format == old.format),
            ("rows-per-part", self.rows_per_part == old.rows_per_part),
        ];
        same.into_iter().try_for_each(|(flag, is_same)| {
            ensure!(is_same, "it was made with another --{flag}");
            Ok(())
        })
    }
}

/// Lists the files that a planned job covers, and fixes its model's commit.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    version: u32,
    /// Version 1 did not record where the input was.
    input: Option<String>,
    input_sha256: String,
    files: Vec<String>,
    #[serde(default)]
    model: String,
    commit: Option<String>,
}

impl Listing {
    pub fn new(options: &Options, files: &[Entry], input_sha256: String, commit: Option<String>) -> Self {
        let files = files.iter().map(|file| file.name.clone()).collect();
        let model = without_credentials(&options.model.model);
        Self { version: VERSION, input: Some(options.input.clone()), input_sha256, files, model, commit }
    }

    /// Returns the commit to use, if the job was planned with this model.
    pub fn commit_of(&self, model: &str) -> Option<&str> {
        self.commit.as_deref().filter(|_| self.model == model)
    }

    pub fn inherit_commit(&mut self, earlier: &Self) {
        if let Some(commit) = earlier.commit_of(&self.model) {
            tracing::info!("going on with {} at {commit}, which the earlier results came from", self.model);
            self.commit = Some(commit.into());
        }
    }

    /// Fails unless this listing's job can resume from the results that the manifest describes.
    pub fn check_against(&self, manifest: &Manifest) -> Result<()> {
        manifest.check_input(&self.input_sha256)
    }

    /// Drops the files that were added to the input after the listing.
    pub fn narrow(&self, files: &mut Vec<Entry>, input: &str) -> Result<()> {
        let added = files.extract_if(.., |file| self.files.binary_search(&file.name).is_err()).count();
        let is_elsewhere =
            self.input.as_ref().is_some_and(|it| it.trim_end_matches('/') != input.trim_end_matches('/'));
        ensure!(files.len() == self.files.len() && !(is_elsewhere && added > 0), "{}", self.mismatch(input));
        Ok(())
    }

    pub fn check_fingerprint(&self, sha256: &str, input: &str) -> Result<()> {
        ensure!(self.input_sha256 == sha256, "{}", self.mismatch(input));
        Ok(())
    }

    fn mismatch(&self, input: &str) -> String {
        match self.input.as_ref().filter(|planned| *planned != input) {
            Some(planned) => format!("another job, over {planned}, has been planned in this output folder"),
            None => format!("a file of {input} has changed or gone since the job was planned"),
        }
    }
}

pub fn parse<T: serde::de::DeserializeOwned>(stored: &[u8]) -> Result<T> {
    let version = serde_json::from_slice::<serde_json::Value>(stored)?["version"].as_u64().unwrap_or(0);
    ensure!(version <= VERSION.into(), "it has format version {version}, and this release reads up to {VERSION}");
    Ok(serde_json::from_slice(stored)?)
}

fn without_credentials(uri: &str) -> String {
    match reqwest::Url::parse(uri) {
        Ok(url) if uri.starts_with("http") => format!("{}{}", url.origin().ascii_serialization(), url.path()),
        _ => uri.into(),
    }
}
