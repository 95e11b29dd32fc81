//! What sentence-transformers does after the transformer, as its `modules.json` lists it.

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use super::{Pooling, not_finite};
use crate::{
    failure::{Failure, Result, require},
    model::{Options, source::Source},
    tensor::Signature,
};

const TOKEN_OUTPUTS: [&str; 2] = ["last_hidden_state", "token_embeddings"];

pub struct Embedding {
    /// The results of several poolings are joined end to end.
    poolings: Vec<Pooling>,
    pools_prompt: bool,
    normalize: bool,
    /// Every embedding is cut to this width, after it is normalised.
    truncate_dim: Option<usize>,
    shortening: Shortening,
}

/// Says which widths the model was trained to be cut to.
enum Shortening {
    None,
    Any,
    Only(Vec<usize>),
}

/// Holds what `modules.json` says.
#[derive(Default)]
struct Modules {
    is_listed: bool,
    pooling_folder: Option<String>,
    normalize: bool,
    /// This layer can be run only as a part of the graph.
    other_layer: Option<String>,
}

impl Embedding {
    /// Returns the steps, and the one of `outputs` that they start from.
    pub fn load<'a>(
        source: &mut Source,
        options: &Options,
        outputs: &[&'a Signature],
        has_prompts: bool,
    ) -> anyhow::Result<(Self, &'a Signature)> {
        let library = source.json_aside("config_sentence_transformers.json")?;
        if let Some(kind) = library["model_type"].as_str().filter(|kind| *kind != "SentenceTransformer") {
            bail!("model_type in config_sentence_transformers.json is {kind}, which makes no dense embeddings");
        }
        let modules = Modules::read(source)?;
        let pooling_file = format!("{}/config.json", modules.pooling_folder.as_deref().unwrap_or("1_Pooling"));
        let pooling_config = source.json(&pooling_file)?;
        let pools_prompt = pooling_config["include_prompt"] != false || !has_prompts;

        let named = |name: &str| outputs.iter().copied().find(|output| output.name == name);
        let tokens = TOKEN_OUTPUTS.into_iter().find_map(named);
        let pooled = named("sentence_embedding");
        let output = if pools_prompt { pooled.or(tokens) } else { tokens.or(pooled) }.unwrap_or(outputs[0]);
        let is_pooled = output.shape.len() == 2;
        ensure!(output.name != "logits", "its output is logits; export it for feature extraction");
        ensure!(
            pools_prompt || !(is_pooled || pooled.is_some() && modules.other_layer.is_some()),
            "{pooling_file} sets include_prompt to false, and the graph pools the prompt with the text"
        );
        if let Some(layer) = modules.other_layer.as_ref().filter(|_| !is_pooled || output.name == "pooler_output") {
            bail!("modules.json has a {layer} layer that the graph lacks; export it with a sentence_embedding output");
        }
        ensure!(
            output.name != "pooler_output" || pooling_config.is_null(),
            "its output is pooler_output, which is not what {pooling_file} pools; export it with last_hidden_state"
        );

        let config = source.json_aside("config.json")?;
        let (poolings, chosen_by) = if is_pooled {
            ensure!(options.pooling.is_none(), "--pooling cannot change its output {}, which is pooled", output.name);
            (Vec::new(), "the graph")
        } else {
            choose_poolings(options.pooling, &modules, (&pooling_file, &pooling_config), &config)?
        };
        if pooling_config.is_null() && !is_pooled && poolings != [Pooling::Mean] {
            source.note("pooling", Pooling::names(&poolings));
        }
        let truncate_dim: Option<std::num::NonZeroUsize> = serde_json::from_value(library["truncate_dim"].clone())
            .context("truncate_dim in config_sentence_transformers.json must be a positive number")?;
        let truncate_dim = truncate_dim.map(usize::from);
        truncate_dim.iter().for_each(|width| source.note("truncate_dim", width));
        let shortening = match serde_json::from_value(config["matryoshka_dimensions"].clone()) {
            _ if options.matryoshka => Shortening::Any,
            Ok(widths) => Shortening::Only(widths),
            _ if config["is_matryoshka"] == true || truncate_dim.is_some() => Shortening::Any,
            _ => Shortening::None,
        };
        let normalize = modules.normalize || !modules.is_listed;
        let pooling = if is_pooled { output.name.clone() } else { Pooling::names(&poolings) };
        tracing::info!(pooling, chosen_by, normalize, "embedding settings");
        Ok((Self { poolings, pools_prompt, normalize, truncate_dim, shortening }, output))
    }

    /// Pools a text's tokens, of which the first `prompt_length` are its prompt.
    pub fn pool(&self, tokens: &[f32], width: usize, prompt_length: usize) -> Result<Vec<f32>> {
        let skipped = if self.pools_prompt { 0 } else { prompt_length };
        require!(skipped * width < tokens.len(), "the text has no tokens after its prompt");
        Ok(self.poolings.iter().flat_map(|pooling| pooling.pool(&tokens[skipped * width..], width, skipped)).collect())
    }

    pub fn finish(&self, mut vector: Vec<f32>) -> Result<Vec<f32>> {
        if !norm(&vector).is_finite() {
            return Err(not_finite());
        }
        self.normalize(&mut vector);
        vector.truncate(self.truncate_dim.unwrap_or(usize::MAX));
        Ok(vector)
    }

    /// Fails unless embeddings of `full` dimensions may be cut to `asked`.
    pub fn check_dimensions(&self, asked: usize, full: usize) -> Result<()> {
        let cause = match &self.shortening {
            _ if asked == full => return Ok(()),
            _ if !(1..full).contains(&asked) => format!("dimensions must be from 1 to {full}"),
            Shortening::None => format!(
                "this model's embeddings have {full} dimensions, and its files do not say that they can be shortened; \
                if it was trained for that, serve it with --matryoshka"
            ),
            Shortening::Only(widths) if !widths.contains(&asked) => {
                format!("dimensions must be one of this model's matryoshka_dimensions, {widths:?}")
            }
            _ => return Ok(()),
        };
        Err(Failure::BadInput(cause))
    }

    /// Cuts an embedding. One that had unit length has it again, as OpenAI's do.
    pub fn shorten(&self, vector: &mut Vec<f32>, dimensions: usize) {
        if dimensions < vector.len() {
            vector.truncate(dimensions);
            self.normalize(vector);
        }
    }

    fn normalize(&self, vector: &mut [f32]) {
        if self.normalize {
            let norm = norm(vector).max(1e-12);
            vector.iter_mut().for_each(|value| *value /= norm);
        }
    }
}

fn norm(vector: &[f32]) -> f32 {
    vector.iter().map(|value| value * value).sum::<f32>().sqrt()
}

impl Modules {
    fn read(source: &mut Source) -> anyhow::Result<Self> {
        let listed = source.json("modules.json")?;
        ensure!(listed.is_null() || listed.is_array(), "modules.json is not a list");
        let mut modules = Self { is_listed: listed.is_array(), ..Self::default() };
        for module in listed.as_array().into_iter().flatten() {
            let class = module["type"].as_str().unwrap_or_default();
            let name = class.rsplit('.').next().unwrap_or_default();
            let folder = module["path"].as_str().filter(|folder| !folder.is_empty());
            match (name, class.starts_with("sentence_transformers.")) {
                ("Transformer", _) | ("Dropout", true) => {}
                ("Pooling", true) if !modules.normalize => {
                    modules.pooling_folder = Some(folder.unwrap_or("1_Pooling").into());
                }
                ("Normalize", true) => {
                    let config =
                        folder.map(|folder| source.json_aside(&format!("{folder}/config.json"))).transpose()?;
                    for setting in ["module_input_name", "module_output_name"] {
                        let value = config.as_ref().and_then(|config| config[setting].as_str());
                        ensure!(
                            value.is_none_or(|value| value == "sentence_embedding"),
                            "its Normalize module sets {setting}, which is not supported"
                        );
                    }
                    modules.normalize = true;
                }
                (_, is_standard) => {
                    // The graph's output comes after this layer, and must not be normalised for an earlier one's sake.
                    if std::mem::take(&mut modules.normalize) {
                        source.note("normalize_before", name);
                    }
                    modules.other_layer = Some(if is_standard { name } else { class }.into());
                }
            }
        }
        Ok(modules)
    }
}

/// Returns the poolings, and what chose them. `saved` is the Pooling module's file, with its content.
fn choose_poolings(
    asked: Option<Pooling>,
    modules: &Modules,
    saved: (&str, &Value),
    config: &Value,
) -> anyhow::Result<(Vec<Pooling>, &'static str)> {
    let (file, content) = saved;
    if !content.is_null() {
        let poolings = Pooling::listed_in(content).with_context(|| format!("{file} has an unknown pooling_mode"))?;
        let names = Pooling::names(&poolings);
        ensure!(asked.is_none_or(|asked| poolings == [asked]), "--pooling differs from {names}, which {file} sets");
        return Ok((poolings, "the model's files"));
    }
    if let Some(asked) = asked {
        return Ok((vec![asked], "--pooling"));
    }
    ensure!(!modules.is_listed, "it has a modules.json, but no {file}; add that file, or set --pooling");
    let is_causal = config["architectures"][0].as_str().is_some_and(|name| name.ends_with("ForCausalLM"));
    let default = if is_causal && config["is_causal"] != false { Pooling::Last } else { Pooling::Mean };
    Ok((vec![default], "default, since the model's files do not say; see --pooling"))
}
