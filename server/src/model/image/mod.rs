//! JPEG and PNG to tensors, with the model's own preprocessing.

mod decode;
mod processors;
mod resize;
mod steps;

use anyhow::bail;
pub use decode::{decoding_bytes, sample};
use ort::value::DynValue;

use self::steps::Steps;
use super::{Item, footprint, source::Source};
use crate::{
    failure::{Failure, Result},
    memory::Memory,
    tensor::{DataType, Signature},
};

/// The batching policy counts an image as having this length, which allows batches of up to eight.
pub const LENGTH: usize = 128;

pub struct ImageEncoder {
    input: Signature,
    channels_last: bool,
    steps: Steps,
}

impl ImageEncoder {
    pub fn load(source: &mut Source, inputs: &[Signature]) -> anyhow::Result<Self> {
        let (input, channels_last) = match inputs {
            [input] if matches!(input.datatype, DataType::Fp32 | DataType::Fp16) && input.shape.len() == 4 => {
                (input, input.shape[3] == 3)
            }
            _ => bail!("it should have one input, a batch of FP32 or FP16 images"),
        };
        Ok(Self { input: input.clone(), channels_last, steps: processors::load(source)? })
    }

    pub fn run_bytes(&self) -> usize {
        footprint::image_run_bytes(self.steps.crop.0 as usize * self.steps.crop.1 as usize)
    }

    pub fn batch(&self, items: &[&Item], memory: &Memory) -> Result<Vec<(&str, DynValue)>> {
        let width = self.steps.crop.0 as usize;
        let height = self.steps.crop.1 as usize;
        let mut values = vec![0.0; items.len() * 3 * height * width];
        for (planes, item) in values.chunks_mut(3 * height * width).zip(items) {
            let Item::Image { encoded, decoding_bytes } = item else { continue };
            let _reservation = memory.scratch.reserve(*decoding_bytes);
            let pixels = self.steps.fit(&decode::decode(encoded)?);
            for (index, pixel) in pixels.chunks_exact(3).enumerate() {
                for (channel, byte) in pixel.iter().enumerate() {
                    let plane = if self.steps.is_bgr { 2 - channel } else { channel };
                    let place = if self.channels_last { index * 3 + plane } else { plane * height * width + index };
                    planes[place] = f32::from(*byte) * self.steps.scale[channel] + self.steps.offset[channel];
                }
            }
        }
        let shape = if self.channels_last { [items.len(), height, width, 3] } else { [items.len(), 3, height, width] };
        let value = if self.input.datatype == DataType::Fp16 {
            let values: Vec<_> = values.into_iter().map(half::f16::from_f32).collect();
            ort::value::Tensor::from_array((shape, values)).map(|tensor| tensor.into_dyn())
        } else {
            ort::value::Tensor::from_array((shape, values)).map(|tensor| tensor.into_dyn())
        };
        Ok(vec![(&self.input.name, value.map_err(Failure::internal)?)])
    }
}
