//! The prompts that sentence-transformers puts before a text, such as `query: `.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use serde_json::Value;

use crate::{
    failure::{Failure, Result},
    model::Options,
};

const MAX_PROMPT_BYTES: usize = 8 << 10;

pub struct Prompts {
    by_name: BTreeMap<String, Prompt>,
    default: Prompt,
}

#[derive(Clone, Default)]
pub struct Prompt {
    pub text: String,
    /// The prompt takes up this many tokens at the start of a text, with any special token before it.
    pub tokens: usize,
}

impl Prompts {
    /// Joins the prompts of `config_sentence_transformers.json` and those of the flags, which win.
    pub fn new(
        config: &Value,
        options: &Options,
        count_tokens: impl Fn(&str) -> Result<usize>,
    ) -> anyhow::Result<Self> {
        let saved: Option<BTreeMap<String, Option<String>>> = serde_json::from_value(config["prompts"].clone())
            .context("prompts in config_sentence_transformers.json must map names to texts")?;
        let saved = saved.into_iter().flatten().map(|(name, text)| (name, text.unwrap_or_default()));
        let mut prompts = Self { by_name: BTreeMap::new(), default: Prompt::default() };
        for (name, text) in saved.chain(options.prompts.clone()) {
            ensure!(text.len() <= MAX_PROMPT_BYTES, "the prompt {name:?} is over {MAX_PROMPT_BYTES} bytes");
            let tokens = if text.is_empty() { 0 } else { count_tokens(&text)? };
            prompts.by_name.insert(name, Prompt { text, tokens });
        }
        let (setting, name) = match &options.prompt_name {
            Some(name) => ("--prompt-name", Some(name.as_str())),
            None => ("default_prompt_name", config["default_prompt_name"].as_str()),
        };
        prompts.default = prompts.get(name).context(setting)?.clone();
        Ok(prompts)
    }

    /// Returns the prompt of this name, or else the default, which may be empty.
    pub fn get(&self, name: Option<&str>) -> Result<&Prompt> {
        let Some(name) = name else { return Ok(&self.default) };
        self.by_name.get(name).ok_or_else(|| {
            Failure::bad_input(format!(
                "the model has no prompt named {name:.64?}; it has {:?}, and --prompt NAME=TEXT adds one",
                self.names()
            ))
        })
    }

    pub fn names(&self) -> Vec<&String> {
        self.by_name.keys().collect()
    }

    pub fn are_all_empty(&self) -> bool {
        self.by_name.values().all(|prompt| prompt.text.is_empty())
    }
}
