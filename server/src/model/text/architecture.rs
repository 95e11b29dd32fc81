//! What a model's `config.json` implies for its positions and its padding.

use serde_json::Value;

/// These model types number their positions from the padding token's ID plus one, as RoBERTa does.
const OFFSET_POSITIONS: [&str; 12] = [
    "camembert",
    "data2vec-text",
    "esm",
    "ibert",
    "longformer",
    "luke",
    "mpnet",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
];
/// These also have a table of positions, but use it from its first row.
const PLAIN_POSITIONS: [&str; 5] = ["albert", "bert", "distilbert", "electra", "gpt2"];
const DECODER_PREFIXES: [&str; 7] = ["bloom", "gemma", "gpt", "llama", "mistral", "phi", "qwen"];

pub struct Architecture<'a>(pub &'a Value);

impl Architecture<'_> {
    pub fn model_type(&self) -> &str {
        self.0["model_type"].as_str().unwrap_or_default()
    }

    pub fn first_position(&self) -> u64 {
        if OFFSET_POSITIONS.contains(&self.model_type()) { self.pad_id().map_or(2, |id| u64::from(id) + 1) } else { 0 }
    }

    /// Returns the most tokens that the model's table of positions has room for, if it has such a table.
    pub fn positions(&self) -> Option<u64> {
        let has_table = (self.first_position() > 0 || PLAIN_POSITIONS.contains(&self.model_type()))
            && self.0["position_embedding_type"].as_str().is_none_or(|kind| kind == "absolute");
        let rows = self.0["max_position_embeddings"].as_u64().or(self.0["n_positions"].as_u64());
        rows.filter(|_| has_table)?.checked_sub(self.first_position())
    }

    pub fn pad_id(&self) -> Option<u32> {
        self.0["pad_token_id"].as_u64().map(|id| id as u32)
    }

    /// Returns true if a classifier would read padding. A decoder scores its last token that is not the padding token,
    /// and so the very last if it has none.
    pub fn scores_padding(&self) -> bool {
        self.pad_id().is_none() && DECODER_PREFIXES.iter().any(|prefix| self.model_type().starts_with(prefix))
    }
}
