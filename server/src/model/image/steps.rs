//! The steps from a decoded image to a model's input.

use image::RgbImage;

use super::resize::{Filter, resize_region};

/// Sizes are given as width and height.
#[derive(Clone, Debug, PartialEq)]
pub struct Steps {
    pub scaling: Scaling,
    /// The middle of the scaled image is cut out at this size, and padded with black where it is smaller.
    pub crop: (u32, u32),
    /// torchvision rounds half a pixel of margin to even, where Transformers rounds it down.
    pub rounds_to_even: bool,
    pub filter: Filter,
    /// Each channel's value is `byte * scale + offset`.
    pub scale: [f32; 3],
    pub offset: [f32; 3],
    pub is_bgr: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    None,
    ShortSide(u32),
    Stretch(u32, u32),
}

impl Steps {
    /// Returns the steps that scale and crop an image, and leave its bytes as they are.
    pub fn new(scaling: Scaling, crop: (u32, u32), filter: Filter) -> Self {
        Self { scaling, crop, rounds_to_even: false, filter, scale: [1.0; 3], offset: [0.0; 3], is_bgr: false }
    }

    /// Makes each channel's value `(byte * rescale - mean) / deviation`.
    pub fn normalized(self, rescale: f64, mean: [f64; 3], deviation: [f64; 3]) -> Self {
        let scale = deviation.map(|deviation| (rescale / deviation) as f32);
        Self { scale, offset: std::array::from_fn(|channel| (-mean[channel] / deviation[channel]) as f32), ..self }
    }

    /// Returns true if some image would be smaller than the crop.
    pub fn may_pad(&self) -> bool {
        match self.scaling {
            Scaling::None => true,
            Scaling::ShortSide(short) => short < self.crop.0.max(self.crop.1),
            Scaling::Stretch(width, height) => width < self.crop.0 || height < self.crop.1,
        }
    }

    /// Returns the scaled and cropped image, as rows of RGB bytes.
    pub fn fit(&self, image: &RgbImage) -> Vec<u8> {
        let (width, height) = image.dimensions();
        let scaled = |side: u32, short: u32| (u64::from(short) * u64::from(side) / u64::from(width.min(height))) as u32;
        let size = match self.scaling {
            Scaling::None => (width, height),
            Scaling::ShortSide(short) => (scaled(width, short), scaled(height, short)),
            Scaling::Stretch(width, height) => (width, height),
        };
        let middle = |side: u32, crop: u32| {
            let margin = side.saturating_sub(crop);
            let start = margin / 2 + u32::from(self.rounds_to_even && margin % 4 == 3);
            start..start + crop.min(side)
        };
        let (columns, rows) = (middle(size.0, self.crop.0), middle(size.1, self.crop.1));
        let (crop_width, crop_height) = (self.crop.0 as usize, self.crop.1 as usize);
        let left = (crop_width - columns.len()).div_ceil(2);
        let top = (crop_height - rows.len()).div_ceil(2);
        let kept = resize_region(image, self.filter, size, columns.clone(), rows);
        let mut padded = vec![0; crop_width * crop_height * 3];
        for (row, kept) in padded.chunks_mut(crop_width * 3).skip(top).zip(kept.chunks(columns.len() * 3)) {
            row[left * 3..][..kept.len()].copy_from_slice(kept);
        }
        padded
    }
}
