//! JPEG and PNG to tensors, with the model's own preprocessing.

use std::io::Cursor;

use anyhow::{Context, bail};
use bytes::Bytes;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};
use ort::value::DynValue;
use serde_json::Value;

use super::{
    Item,
    resize::{Filter, resize_and_crop},
    source::Source,
};
use crate::{
    failure::{Failure, Result, require},
    tensor::{DataType, Signature},
};

/// The batching policy counts an image as having this length, which allows batches of up to eight.
pub const LENGTH: usize = 128;
const MAX_PIXELS: u64 = 50_000_000;
/// The aspect ratio is limited, since scaling a thin strip by its short side would make it enormous.
const MAX_ASPECT: u32 = 50;

pub struct ImageEncoder {
    input: Signature,
    channels_last: bool,
    steps: Steps,
}

#[derive(Debug, PartialEq)]
struct Steps {
    /// The short side is scaled to this before the middle is cut out. With `None` the whole
    /// image is stretched to `stretch`.
    short_side: Option<u32>,
    stretch: (u32, u32),
    /// The crop is given as width and height.
    crop: (u32, u32),
    filter: Filter,
    /// Each channel's value is `byte * scale + offset`.
    scale: [f32; 3],
    offset: [f32; 3],
}

impl ImageEncoder {
    pub fn load(source: &mut Source, inputs: &[Signature]) -> anyhow::Result<Self> {
        let (input, channels_last) = match inputs {
            [input] if matches!(input.datatype, DataType::Fp32 | DataType::Fp16) && input.shape.len() == 4 => {
                (input, input.shape[3] == 3)
            }
            _ => bail!("it should have one input, a batch of FP32 or FP16 images"),
        };
        let steps = match source.json("preprocessor_config.json")? {
            Value::Null => timm_steps(&source.json("config.json")?["pretrained_cfg"])
                .context("it has no preprocessor_config.json, and no config.json with timm's pretrained_cfg")?,
            config => {
                transformers_steps(&config).context("its preprocessor_config.json gives no size from 1 to 4096")?
            }
        };
        Ok(Self { input: input.clone(), channels_last, steps })
    }

    pub fn batch(&self, items: &[&Item]) -> Result<Vec<(&str, DynValue)>> {
        let width = self.steps.crop.0 as usize;
        let height = self.steps.crop.1 as usize;
        let mut values = vec![0.0; items.len() * 3 * height * width];
        for (planes, item) in values.chunks_mut(3 * height * width).zip(items) {
            let Item::Image(encoded) = item else { continue };
            for (index, pixel) in self.steps.fit(&decode(encoded)?).chunks_exact(3).enumerate() {
                for (channel, byte) in pixel.iter().enumerate() {
                    let place = if self.channels_last { index * 3 + channel } else { channel * height * width + index };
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

impl Steps {
    fn fit(&self, image: &RgbImage) -> Vec<u8> {
        let (width, height) = image.dimensions();
        let scaled = |side: u32, short: u32| (u64::from(short) * u64::from(side) / u64::from(width.min(height))) as u32;
        let (new_width, new_height) =
            self.short_side.map_or(self.stretch, |short| (scaled(width, short), scaled(height, short)));
        resize_and_crop(image, self.filter, (new_width.max(self.crop.0), new_height.max(self.crop.1)), self.crop)
    }
}

fn transformers_steps(config: &Value) -> Option<Steps> {
    let rectangle = |size: &Value| {
        side(size).map(|side| (side, side)).or_else(|| Some((side(&size["width"])?, side(&size["height"])?)))
    };
    let crop = rectangle(&config["crop_size"]).filter(|_| config["do_center_crop"] != false);
    let crop_share = config["crop_pct"].as_f64().filter(|share| *share > 0.1);
    // A bare number is the short side where a crop follows, and otherwise a square.
    let short = side(&config["size"]["shortest_edge"])
        .or(side(&config["size"]).filter(|_| crop.is_some() || crop_share.is_some()));
    let (short_side, stretch, crop) = match (short, crop_share) {
        // ConvNeXt's processor, which ResNets share, stretches from 384 up.
        (Some(short @ 384..), Some(_)) => (None, (short, short), (short, short)),
        (Some(short), Some(share)) => (Some((f64::from(short) / share) as u32), (short, short), (short, short)),
        (Some(short), None) => (Some(short), (short, short), crop.unwrap_or((short, short))),
        (None, _) => rectangle(&config["size"]).map(|size| (None, size, crop.unwrap_or(size)))?,
    };
    let rescale =
        if config["do_rescale"] == false { 1.0 } else { config["rescale_factor"].as_f64().unwrap_or(1.0 / 255.0) };
    let statistic = |name: &str, neutral| {
        if config["do_normalize"] == false { [neutral; 3] } else { channels(&config[name]).unwrap_or([0.5; 3]) }
    };
    let (scale, offset) = affine(rescale, statistic("image_mean", 0.0), statistic("image_std", 1.0));
    Some(Steps {
        short_side,
        stretch,
        crop,
        filter: config["resample"].as_u64().and_then(Filter::numbered).unwrap_or(Filter::Bilinear),
        scale,
        offset,
    })
}

fn timm_steps(config: &Value) -> Option<Steps> {
    let crop = (side(&config["input_size"][2])?, side(&config["input_size"][1])?);
    let enlarged = |side: u32| {
        (f64::from(side) / config["crop_pct"].as_f64().filter(|share| *share > 0.1).unwrap_or(0.875)) as u32
    };
    let (scale, offset) = affine(1.0 / 255.0, channels(&config["mean"])?, channels(&config["std"])?);
    Some(Steps {
        short_side: (config["crop_mode"] != "squash").then(|| enlarged(crop.0.min(crop.1))),
        stretch: (enlarged(crop.0), enlarged(crop.1)),
        crop,
        filter: if config["interpolation"] == "bicubic" { Filter::Bicubic } else { Filter::Bilinear },
        scale,
        offset,
    })
}

fn side(value: &Value) -> Option<u32> {
    value.as_u64().filter(|side| (1..=4096).contains(side)).map(|side| side as u32)
}

fn channels(value: &Value) -> Option<[f64; 3]> {
    value.as_f64().map(|all| [all; 3]).or_else(|| serde_json::from_value(value.clone()).ok())
}

fn affine(rescale: f64, mean: [f64; 3], deviation: [f64; 3]) -> ([f32; 3], [f32; 3]) {
    (
        deviation.map(|deviation| (rescale / deviation) as f32),
        std::array::from_fn(|channel| (-mean[channel] / deviation[channel]) as f32),
    )
}

/// Reads only the header, so that a bad or huge image is refused at once.
pub fn check(encoded: &[u8]) -> Result<()> {
    decoder(encoded).map(drop)
}

fn decoder(encoded: &[u8]) -> Result<impl ImageDecoder> {
    let format =
        image::guess_format(encoded).ok().filter(|format| matches!(format, ImageFormat::Jpeg | ImageFormat::Png));
    let format = format.ok_or_else(|| Failure::bad_input("the image is not a JPEG or a PNG"))?;
    // The JPEG decoder would fill the missing part with grey.
    require!(format != ImageFormat::Jpeg || has_end_marker(encoded), "the image is cut short");
    let decoder = ImageReader::with_format(Cursor::new(encoded), format).into_decoder().map_err(corrupt)?;
    let (width, height) = decoder.dimensions();
    if u64::from(width) * u64::from(height) > MAX_PIXELS {
        return Err(Failure::TooLarge(format!(
            "the image is {width} x {height}, and the limit is {MAX_PIXELS} pixels"
        )));
    }
    let short = width.min(height);
    let long = width.max(height);
    require!(
        short > 0 && long / short <= MAX_ASPECT,
        "the image is {width} x {height}, and no side may be over {MAX_ASPECT} times the other"
    );
    Ok(decoder)
}

/// Returns true if a JPEG has its end marker. It looks past the headers, since a thumbnail among them
/// has a marker of its own.
fn has_end_marker(jpeg: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    let mut rest = jpeg.get(2..).unwrap_or_default();
    while let &[0xff, marker @ ..=0xfe, high, low, ..] = rest
        && marker != START_OF_SCAN
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.windows(2).rev().any(|pair| pair == [0xff, 0xd9])
}

/// Decodes an image, and turns it upright as its EXIF data says.
fn decode(encoded: &[u8]) -> Result<RgbImage> {
    let decode = || {
        let mut decoder = decoder(encoded)?;
        let orientation = decoder.orientation().map_err(corrupt)?;
        let mut image = DynamicImage::from_decoder(decoder).map_err(corrupt)?;
        image.apply_orientation(orientation);
        Ok(image.into_rgb8())
    };
    // A panic is blamed on the image, or every rerun of a batch job would stop at the same file.
    std::panic::catch_unwind(decode)
        .unwrap_or_else(|_| Err(Failure::bad_input("the image is corrupt: its decoder panicked")))
}

fn corrupt(error: image::ImageError) -> Failure {
    Failure::bad_input(format!("the image is corrupt: {error}"))
}

pub fn sample() -> Option<Bytes> {
    let mut encoded = Cursor::new(Vec::new());
    RgbImage::new(256, 256).write_to(&mut encoded, ImageFormat::Png).ok().map(|()| encoded.into_inner().into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_family_of_processors_is_read_as_its_library_reads_it() {
        let geometry = |steps: Option<Steps>| steps.map(|steps| (steps.short_side, steps.crop));
        let of = |config| geometry(transformers_steps(&config));
        assert_eq!(of(json!({"size": 224, "crop_pct": 0.875})), Some((Some(256), (224, 224))));
        assert_eq!(of(json!({"size": {"shortest_edge": 384}, "crop_pct": 0.875})), Some((None, (384, 384))));
        assert_eq!(of(json!({"size": 224})), Some((None, (224, 224))));
        assert_eq!(
            of(json!({"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 192}})),
            Some((Some(256), (192, 224)))
        );
        assert_eq!(of(json!({})), None);
        let timm =
            json!({"input_size": [3, 224, 224], "crop_pct": 0.95, "mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5]});
        assert_eq!(geometry(timm_steps(&timm)), Some((Some(235), (224, 224))));
    }
}
