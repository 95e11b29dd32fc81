//! Lays tokens out as the tensors that a graph takes.

use anyhow::bail;
use ort::value::DynValue;

use super::TextEncoder;
use crate::{
    failure::{Failure, Result},
    model::Item,
    tensor::{DataType, Signature},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Ids,
    Mask,
    TypeIds,
    Positions,
}

impl TextEncoder {
    /// Builds the input tensors for a batch, padded on the right to the longest item or to the graph's fixed length.
    pub fn batch(&self, items: &[&Item]) -> Result<Vec<(&str, DynValue)>> {
        let length = self.fixed_length.or(items.iter().map(|item| item.length()).max()).unwrap_or(0);
        let tensor = |input: &Signature, role: Role| {
            let mut values = vec![if role == Role::Ids { i64::from(self.pad_id) } else { 0 }; items.len() * length];
            for (row, item) in values.chunks_mut(length).zip(items) {
                let Item::Text(tokens) = item else { continue };
                for (index, value) in row[..tokens.len()].iter_mut().enumerate() {
                    *value = match role {
                        Role::Ids => tokens.ids[index].into(),
                        Role::TypeIds => tokens.type_ids[index].into(),
                        Role::Mask => 1,
                        Role::Positions => self.first_position + index as i64,
                    };
                }
            }
            let shape = [items.len(), length];
            match input.datatype {
                DataType::Int32 => {
                    let values: Vec<_> = values.into_iter().map(|value| value as i32).collect();
                    ort::value::Tensor::from_array((shape, values)).map(|tensor| tensor.into_dyn())
                }
                _ => ort::value::Tensor::from_array((shape, values)).map(|tensor| tensor.into_dyn()),
            }
        };
        self.inputs
            .iter()
            .map(|(input, role)| Ok((input.name.as_str(), tensor(input, *role).map_err(Failure::internal)?)))
            .collect()
    }
}

pub fn role(input: &Signature) -> anyhow::Result<Role> {
    let is_token_matrix = matches!(input.datatype, DataType::Int64 | DataType::Int32) && input.shape.len() == 2;
    match input.name.as_str() {
        "input_ids" if is_token_matrix => Ok(Role::Ids),
        "attention_mask" | "input_mask" if is_token_matrix => Ok(Role::Mask),
        "token_type_ids" | "segment_ids" if is_token_matrix => Ok(Role::TypeIds),
        "position_ids" if is_token_matrix => Ok(Role::Positions),
        name => bail!("its input {name:?}, {} {:?}, is not one that a tokenizer makes", input.datatype, input.shape),
    }
}
