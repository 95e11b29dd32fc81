//! Resizing that gives the same bytes as Pillow, through which these models saw their training
//! images. The resizing crates round differently, and that moves a ResNet's scores by 0.03.

use std::{f64::consts::PI, ops::Range};

use image::RgbImage;

/// Weights are fixed-point numbers with this many bits after the point.
const PRECISION: u32 = 22;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    Nearest,
    Lanczos,
    Bilinear,
    Bicubic,
    Box,
    Hamming,
}

impl Filter {
    /// Returns the filter that has this number in Pillow.
    pub fn numbered(number: u64) -> Option<Self> {
        [Self::Nearest, Self::Lanczos, Self::Bilinear, Self::Bicubic, Self::Box, Self::Hamming]
            .get(number as usize)
            .copied()
    }

    fn radius(self) -> f64 {
        match self {
            Self::Nearest | Self::Box => 0.5,
            Self::Bilinear | Self::Hamming => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, offset: f64) -> f64 {
        let x = offset.abs();
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match self {
            Self::Nearest | Self::Box => f64::from(offset > -0.5 && offset <= 0.5),
            _ if x >= self.radius() => 0.0,
            Self::Bilinear => 1.0 - x,
            Self::Hamming => sinc(x) * (0.54 + 0.46 * (PI * x).cos()),
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => -0.5 * (((x - 5.0) * x + 8.0) * x - 4.0),
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// Describes the source pixels that make one new pixel: the first of them, and a weight for each.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

fn taps(filter: Filter, old_size: u32, new_size: u32, wanted: Range<u32>) -> Vec<Taps> {
    let scale = f64::from(old_size) / f64::from(new_size);
    if filter == Filter::Nearest {
        // Pillow adds the steps up, and its rounding errors decide between two pixels that are equally near.
        let centres = std::iter::successors(Some(scale * 0.5), |centre| Some(centre + scale));
        let nearest =
            |centre: f64| Taps { first: (centre as usize).min(old_size as usize - 1), weights: vec![1 << PRECISION] };
        return centres.take(wanted.end as usize).skip(wanted.start as usize).map(nearest).collect();
    }
    // When shrinking, the filter widens, so that every source pixel counts.
    let stretch = scale.max(1.0);
    let taps_of = |position: u32| {
        let centre = (f64::from(position) + 0.5) * scale;
        let reach = filter.radius() * stretch;
        let sources = (centre - reach + 0.5) as usize..((centre + reach + 0.5) as usize).min(old_size as usize);
        let weights: Vec<_> =
            sources.clone().map(|source| filter.weight((source as f64 - centre + 0.5) / stretch)).collect();
        let total: f64 = weights.iter().sum();
        let fixed = weights.iter().map(|weight| (weight / total * f64::from(1 << PRECISION)).round() as i32);
        Taps { first: sources.start, weights: fixed.collect() }
    };
    wanted.map(taps_of).collect()
}

const HALF: i32 = 1 << (PRECISION - 1);

fn to_byte(sum: i32) -> u8 {
    (sum >> PRECISION).clamp(0, 255) as u8
}

/// Resizes an image to `size`, and returns these columns and rows of it as RGB bytes. The rest is never computed.
pub fn resize_region(
    image: &RgbImage,
    filter: Filter,
    size: (u32, u32),
    columns: Range<u32>,
    rows: Range<u32>,
) -> Vec<u8> {
    let across = taps(filter, image.width(), size.0, columns);
    let down = taps(filter, image.height(), size.1, rows);
    let top = down.first().map_or(0, |taps| taps.first);
    let bottom = down.iter().map(|taps| taps.first + taps.weights.len()).max().unwrap_or(top);

    let mut narrowed = Vec::with_capacity((bottom - top) * across.len() * 3);
    for row in image.chunks_exact(image.width() as usize * 3).take(bottom).skip(top) {
        for Taps { first, weights } in &across {
            let weighted = row.as_chunks::<3>().0[*first..].iter().zip(weights);
            let sums = weighted.fold([HALF; 3], |sums, (pixel, weight)| {
                std::array::from_fn(|at| sums[at] + i32::from(pixel[at]) * weight)
            });
            narrowed.extend(sums.map(to_byte));
        }
    }

    let mut result = Vec::with_capacity(down.len() * across.len() * 3);
    for Taps { first, weights } in &down {
        let mut sums = vec![HALF; across.len() * 3];
        for (row, weight) in narrowed.chunks_exact(sums.len()).skip(first - top).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += i32::from(*value) * weight);
        }
        result.extend(sums.into_iter().map(to_byte));
    }
    result
}
