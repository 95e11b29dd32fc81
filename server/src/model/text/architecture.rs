//! What a model's `config.json` implies for its positions and its padding.

use serde_json::Value;

use crate::model::Task;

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
const DECODER_PREFIXES: [&str; 13] = [
    "bloom",
    "falcon",
    "gemma",
    "gpt",
    "llama",
    "mistral",
    "mixtral",
    "mpt",
    "phi",
    "qwen",
    "smollm",
    "stablelm",
    "starcoder",
];
/// These mix each token with its neighbours outside attention, where the mask does not reach.
const UNMASKED_NEIGHBOURS: [&str; 4] = ["convbert", "funnel", "mobilebert", "nystromformer"];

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

    /// Returns true if padding would change an item's result in spite of the mask.
    pub fn reads_padding(&self, task: Task) -> bool {
        let is_decoder = DECODER_PREFIXES.iter().any(|prefix| self.model_type().starts_with(prefix));
        // A decoder scores its last token that is not the padding token, and so the very last if it has none.
        let scores_padding = is_decoder && task != Task::Embedding && self.pad_id().is_none();
        scores_padding || UNMASKED_NEIGHBOURS.contains(&self.model_type())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn padding_is_read_by_convolutions_and_by_a_decoder_with_no_padding_token() {
        let reads = |model_type: &str, pad_id: Option<u32>| {
            let config = json!({"model_type": model_type, "pad_token_id": pad_id});
            [Task::Embedding, Task::TextClassification].map(|task| Architecture(&config).reads_padding(task))
        };
        assert_eq!(reads("bert", None), [false, false]);
        assert_eq!(reads("mobilebert", Some(0)), [true, true]);
        assert_eq!(reads("falcon", None), [false, true]);
        assert_eq!(reads("qwen3", Some(7)), [false, false]);
    }
}
