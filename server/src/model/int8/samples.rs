//! The items on which a model is calibrated and then checked. They are fixed, so every replica and worker has the same.

use std::io::Cursor;

use image::{ImageFormat, Rgb, RgbImage};

use crate::model::{Item, Model, Task};

/// It has one text on each line.
const TEXTS: &str = include_str!("texts.txt");
const PICTURES: u32 = 12;
const PICTURE_SIDE: u32 = 224;

pub struct Samples {
    pub for_calibration: Vec<Item>,
    pub for_checking: Vec<Item>,
}

impl Samples {
    pub fn new(model: &Model) -> anyhow::Result<Self> {
        let mut items = Vec::new();
        if model.task == Task::ImageClassification {
            for seed in 0..PICTURES {
                items.push(model.image(picture(seed)?.into())?);
            }
        } else {
            let texts: Vec<_> = TEXTS.lines().collect();
            for (index, text) in texts.iter().enumerate() {
                // Every other query is the start of its own text, so that some pairs are relevant and some are not.
                let query: String = texts[index - index % 2].chars().take(30).collect();
                items.push(model.text(text, (model.task == Task::Reranking).then_some(&query))?);
            }
        }
        let for_checking = items.split_off(items.len() / 3);
        Ok(Self { for_calibration: items, for_checking })
    }
}

/// Returns a PNG of overlapping discs, most of them small. This "dead leaves" model has the edges and the spectrum of a
/// photograph.
fn picture(seed: u32) -> image::ImageResult<Vec<u8>> {
    let mut state = u64::from(seed);
    let mut below = |bound: u32| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as u32 % bound
    };
    let tint = [(); 3].map(|()| below(128));
    let mut picture = RgbImage::new(PICTURE_SIDE, PICTURE_SIDE);
    for disc in 0..(8u32 << (seed * 3 % 8)) {
        let radius = PICTURE_SIDE / (1 + below(1 + disc.min(60)));
        let [left, top] = [(); 2].map(|()| below(PICTURE_SIDE));
        let colour = Rgb(tint.map(|tint| (tint + below(128)) as u8));
        let span = |centre: u32| centre.saturating_sub(radius)..(centre + radius).min(PICTURE_SIDE);
        for (x, y) in span(left).flat_map(|x| span(top).map(move |y| (x, y))) {
            if x.abs_diff(left).pow(2) + y.abs_diff(top).pow(2) < radius.pow(2) {
                picture.put_pixel(x, y, colour);
            }
        }
    }
    let mut encoded = Cursor::new(Vec::new());
    picture.write_to(&mut encoded, ImageFormat::Png).map(|()| encoded.into_inner())
}
