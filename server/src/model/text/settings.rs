//! Sets a tokenizer up as Transformers and sentence-transformers do, from the files around `tokenizer.json`.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use tokenizers::{
    AddedToken, NormalizerWrapper, PreTokenizerWrapper, Tokenizer, TruncationDirection, TruncationParams,
};

use super::architecture::Architecture;
use crate::model::{Options, Task, source::Source};

const DEFAULT_MAX_TOKENS: u64 = 512;
/// Transformers writes a huge number where a tokenizer has no limit.
const NO_LIMIT: f64 = 16_777_216.0;
/// Early releases of sentence-transformers named `sentence_bert_config.json` after these architectures.
const EARLY_NAMES: [&str; 6] = ["roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"];
/// These settings of `sentence_bert_config.json` change the tokens in ways that are not reproduced here.
const UNSUPPORTED: [&str; 6] =
    ["processing_kwargs", "processor_kwargs", "tokenizer_args", "query_length", "document_length", "query_expansion"];

pub struct Settings {
    /// These are the contents of `sentence_bert_config.json`, `tokenizer_config.json` and `config.json`.
    sentence: Value,
    pub tokenizer: Value,
    pub config: Value,
}

impl Settings {
    pub fn read(source: &mut Source) -> Result<Self> {
        let mut sentence = source.json("sentence_bert_config.json")?;
        for name in EARLY_NAMES {
            if sentence.is_null() && !source.json_aside("modules.json")?.is_null() {
                sentence = source.json(&format!("sentence_{name}_config.json"))?;
            }
        }
        check_sentence_config(&sentence)?;
        Ok(Self { sentence, tokenizer: source.json("tokenizer_config.json")?, config: source.json("config.json")? })
    }

    /// Applies the settings, and returns the truncation that the tokenizer now has.
    pub fn apply(
        &self,
        tokenizer: &mut Tokenizer,
        source: &mut Source,
        options: &Options,
        fixed_length: Option<usize>,
    ) -> Result<TruncationParams> {
        self.adjust_steps(tokenizer, source, options.task)?;
        self.add_missing_tokens(tokenizer, source)?;
        if self.tokenizer["split_special_tokens"] == true {
            tokenizer.set_encode_special_tokens(true);
            source.note("split_special_tokens", true);
        }
        let saved = tokenizer.get_truncation().cloned();
        let direction = match self.tokenizer["truncation_side"].as_str() {
            Some("left") => TruncationDirection::Left,
            Some("right") => TruncationDirection::Right,
            Some(other) => bail!("truncation_side in tokenizer_config.json is {other:?}, and not left or right"),
            None => saved.as_ref().map_or(TruncationDirection::Right, |saved| saved.direction),
        };
        if direction == TruncationDirection::Left {
            source.note("truncation_side", "left");
        }
        let limit = self.max_tokens(source, options.max_length, saved.map(|saved| saved.max_length as u64))?;
        let max_length = limit.min(fixed_length.unwrap_or(usize::MAX));
        ensure!(max_length > 4, "its limit of {max_length} tokens leaves no room for a text");
        let truncation = TruncationParams { max_length, direction, ..TruncationParams::default() };
        tokenizer.with_padding(None).with_truncation(Some(truncation.clone())).map_err(anyhow::Error::from_boxed)?;
        Ok(truncation)
    }

    /// Chooses the limit as the libraries do. `saved` is from `tokenizer.json`, which says only how it was last called.
    fn max_tokens(&self, source: &mut Source, asked: Option<u32>, saved: Option<u64>) -> Result<usize> {
        let choose = |own: &[Option<u64>; 3]| own[0].or(own[1..].iter().flatten().copied().min()).or(saved);
        let usual = [
            &self.sentence["max_seq_length"],
            &self.tokenizer["model_max_length"],
            &self.config["max_position_embeddings"],
        ];
        let aliases = [&Value::Null, &self.tokenizer["max_len"], &self.config["n_positions"]];
        let limit = |value: &Value| value.as_f64().filter(|limit| (1.0..NO_LIMIT).contains(limit)).map(|it| it as u64);
        let own = std::array::from_fn(|index| limit(usual[index]).or(limit(aliases[index])));
        let positions = Architecture(&self.config).positions();
        if let Some(asked) = asked.map(u64::from) {
            let ceiling = own[1..].iter().chain([&positions]).flatten().copied().min().unwrap_or(u64::MAX);
            ensure!(asked <= ceiling, "--max-length {asked} is above the model's limit of {ceiling}");
            return Ok(asked as usize);
        }
        let within = |limit: Option<u64>| limit.unwrap_or(DEFAULT_MAX_TOKENS).min(positions.unwrap_or(u64::MAX));
        let chosen = within(choose(&own));
        // The digest implies the limit that whole numbers under the usual names give.
        if chosen != within(choose(&usual.map(|value| limit(value).filter(|limit| value.is_u64() && *limit >= 8)))) {
            source.note("max_tokens", chosen);
        }
        Ok(chosen as usize)
    }

    /// Returns the tokenizer's class in lower case and without its suffix, as in `xlmroberta`. Returns `None` for the
    /// generic class, which takes `tokenizer.json` as it is.
    fn class(&self) -> Option<String> {
        let named = self.tokenizer["tokenizer_class"].as_str().or(self.config["tokenizer_class"].as_str());
        let name = named.or(self.config["model_type"].as_str()).unwrap_or_default().to_lowercase().replace('-', "");
        let class = name.trim_end_matches("fast").trim_end_matches("tokenizer");
        (!matches!(class, "pretrained" | "tokenizersbackend")).then(|| class.into())
    }

    fn adjust_steps(&self, tokenizer: &mut Tokenizer, source: &mut Source, task: Task) -> Result<()> {
        let saved = [json!(tokenizer.get_normalizer()), json!(tokenizer.get_pre_tokenizer())];
        let [mut normalizer, mut splitter] = saved.clone();
        if let Some(class) = self.class() {
            apply_class(&class, &self.tokenizer, &mut normalizer, &mut splitter, source)?;
        }
        if self.sentence["do_lower_case"] == true && add_lowercase(&mut normalizer) && task == Task::Reranking {
            source.note("lowercase_query", true);
        }
        if normalizer != saved[0] {
            let normalizer: NormalizerWrapper = serde_json::from_str(&normalizer.to_string())
                .context("do_lower_case, strip_accents and tokenize_chinese_chars must be true or false")?;
            tokenizer.with_normalizer(Some(normalizer)).map_err(anyhow::Error::from_boxed)?;
        }
        if splitter != saved[1] {
            tokenizer.with_pre_tokenizer(Some(serde_json::from_str::<PreTokenizerWrapper>(&splitter.to_string())?));
        }
        Ok(())
    }

    fn add_missing_tokens(&self, tokenizer: &mut Tokenizer, source: &mut Source) -> Result<()> {
        let mut listed: Vec<_> = self.tokenizer["added_tokens_decoder"].as_object().into_iter().flatten().collect();
        listed.sort_by_key(|(id, _)| id.parse::<u32>().ok());
        for (_, token) in listed {
            if token["content"].as_str().is_some_and(|content| tokenizer.token_to_id(content).is_none()) {
                let token: AddedToken = serde_json::from_value(token.clone()).context("added_tokens_decoder")?;
                source.note("added_token", &token.content);
                tokenizer.add_tokens([token]).map_err(|error| anyhow!("added_tokens_decoder: {error}"))?;
            }
        }
        Ok(())
    }
}

fn check_sentence_config(config: &Value) -> Result<()> {
    let is_set = |value: &Value| match value {
        Value::Object(fields) => fields.keys().any(|key| key != "trust_remote_code"),
        other => !other.is_null(),
    };
    let is_other = |value: &Value, known: [&str; 2]| !value.is_null() && !known.iter().any(|known| value == known);
    let modalities = &config["modality_config"];
    let refused = UNSUPPORTED.into_iter().map(|name| (name, is_set(&config[name]))).chain([
        ("transformer_task", is_other(&config["transformer_task"], ["feature-extraction", "sequence-classification"])),
        ("modality_config.message, a chat template", !modalities["message"].is_null()),
        ("method_output_name", is_other(&modalities["text"]["method_output_name"], ["last_hidden_state", "logits"])),
    ]);
    for (name, is_refused) in refused {
        ensure!(!is_refused, "sentence_bert_config.json sets {name}, which is not supported");
    }
    Ok(())
}

/// Applies what a tokenizer's class takes from `tokenizer_config.json` over what `tokenizer.json` says.
fn apply_class(
    class: &str,
    settings: &Value,
    normalizer: &mut Value,
    splitter: &mut Value,
    source: &mut Source,
) -> Result<()> {
    if normalizer["type"] == "BertNormalizer" {
        // Unless it is set, `strip_accents` follows `lowercase`.
        let effect = |it: &Value| {
            let strips = it["strip_accents"].as_bool().or(it["lowercase"].as_bool());
            [it["lowercase"].as_bool(), strips, it["handle_chinese_chars"].as_bool()].map(Option::unwrap_or_default)
        };
        let before = effect(normalizer);
        let names = [
            ("do_lower_case", "lowercase"),
            ("strip_accents", "strip_accents"),
            ("tokenize_chinese_chars", "handle_chinese_chars"),
        ];
        for (setting, field) in names {
            settings.get(setting).into_iter().for_each(|value| normalizer[field] = value.clone());
        }
        if effect(normalizer) != before {
            source.note("bert_normalizer", effect(normalizer));
        }
    }
    if matches!(class, "albert" | "debertav2") && settings["do_lower_case"] == true && add_lowercase(normalizer) {
        source.note("do_lower_case", true);
    }
    ensure!(
        settings["split_by_punct"] != true || splitter.to_string().contains("Punctuation"),
        "tokenizer_config.json sets split_by_punct, which tokenizer.json lacks; save the tokenizer again"
    );
    if matches!(class, "xlmroberta" | "camembert") && splitter["type"] == "Metaspace" {
        *splitter = json!({"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, splitter]});
        source.note("whitespace_split", true);
    }
    let Some(adds_space) = settings["add_prefix_space"].as_bool() else { return Ok(()) };
    let last = match splitter.get_mut("pretokenizers").and_then(Value::as_array_mut) {
        Some(steps) => steps.last_mut().filter(|step| step["type"] == "Metaspace"),
        None => Some(splitter),
    };
    match last {
        Some(step) if step["type"] == "ByteLevel" && step["add_prefix_space"] != adds_space => {
            step["add_prefix_space"] = adds_space.into();
        }
        Some(step) if step["type"] == "Metaspace" && (step["prepend_scheme"] != "never") != adds_space => {
            step["prepend_scheme"] = if adds_space { "always" } else { "never" }.into();
        }
        _ => return Ok(()),
    }
    source.note("add_prefix_space", adds_space);
    Ok(())
}

/// Makes a normalizer lower the case first. Returns false if it already lowers it.
fn add_lowercase(normalizer: &mut Value) -> bool {
    let mut steps = match normalizer["normalizers"].as_array() {
        Some(steps) => steps.clone(),
        None => Vec::from_iter((!normalizer.is_null()).then(|| normalizer.clone())),
    };
    if steps.iter().any(|step| step["type"] == "Lowercase" || step["lowercase"] == true) {
        return false;
    }
    steps.insert(0, json!({"type": "Lowercase"}));
    *normalizer = json!({"type": "Sequence", "normalizers": steps});
    true
}
