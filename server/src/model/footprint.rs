//! Estimates the memory that running an item takes, beyond the weights.

use serde_json::Value;

const FLOAT_BYTES: usize = 4;

/// Holds the sizes of a transformer's layer. Only one layer's activations are alive at a time, so depth does not count.
#[derive(Clone, Copy)]
pub struct Layer {
    width: usize,
    inner_width: usize,
    heads: usize,
}

impl Layer {
    /// Reads the sizes from `config.json`. Where it has none, they are BERT-base's.
    pub fn of(config: &Value) -> Self {
        let size =
            |names: &[&str]| names.iter().find_map(|name| config[name].as_u64()).map(|size| size.min(1 << 20) as usize);
        let width = size(&["hidden_size", "dim", "d_model", "n_embd"]).unwrap_or(768);
        Self {
            width,
            inner_width: size(&["intermediate_size", "hidden_dim", "d_ff", "n_inner"]).unwrap_or(4 * width),
            heads: size(&["num_attention_heads", "n_heads", "num_heads", "n_head"]).unwrap_or(width / 64),
        }
    }

    /// Returns the bytes for a text of this many tokens. A few copies of each activation are alive at once, and
    /// attention grows with the square of the length.
    pub fn run_bytes(self, tokens: usize) -> usize {
        let per_token = 8 * self.width + 3 * self.inner_width + 2 * self.heads * tokens;
        (FLOAT_BYTES * per_token).saturating_mul(tokens)
    }
}

/// Returns the bytes for an image of this many pixels, as the model sees it. The figure covers ResNet-50 and ViT-base.
pub fn image_run_bytes(pixels: usize) -> usize {
    300 * pixels
}

/// Returns the bytes for raw tensors of this many elements. Nothing is known of the graph, so this covers only their
/// copies and outputs of the same size.
pub fn tensors_run_bytes(elements: usize) -> usize {
    3 * size_of::<f64>() * elements
}
