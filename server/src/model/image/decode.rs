//! Checks and decodes JPEG and PNG.

use std::io::Cursor;

use bytes::Bytes;
use image::{ColorType, DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage, metadata::Orientation};

use crate::failure::{Failure, Result, require};

const MAX_PIXELS: u64 = 50_000_000;
/// The aspect ratio is limited, since scaling a thin strip by its short side would make it enormous.
const MAX_ASPECT: u32 = 50;
const START_OF_SCAN: u8 = 0xda;
const PROGRESSIVE_FRAME: u8 = 0xc2;

/// Returns the memory that decoding takes. It reads only the header, so that a bad or huge image is refused at once.
pub fn decoding_bytes(encoded: &[u8]) -> Result<usize> {
    let mut decoder = decoder(encoded)?;
    let (width, height) = decoder.dimensions();
    let rgb = 3 * width as usize * height as usize;
    let is_upright = decoder.orientation().map_err(corrupt)? == Orientation::NoTransforms;
    let decoded = decoder.total_bytes() as usize;
    let beside = match decoder.color_type() {
        // The decoder keeps every coefficient, in two bytes, until the last scan.
        _ if encoded.starts_with(&[0xff]) && has_several_scans(encoded) => 2 * rgb,
        ColorType::Rgb8 if is_upright => 0,
        _ => rgb,
    };
    Ok(encoded.len() + decoded.max(rgb) + beside)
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

/// Returns a JPEG from each of its headers on, ending with its first scan.
fn segments(jpeg: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(jpeg.get(2..), |rest| match **rest {
        [0xff, 0xff, ..] => rest.get(1..),
        [0xff, marker, high, low, ..] if marker != START_OF_SCAN => {
            Some(rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default())
        }
        _ => None,
    })
}

/// Returns true if a JPEG has its end marker. It looks past the headers, since a thumbnail among them
/// has a marker of its own.
fn has_end_marker(jpeg: &[u8]) -> bool {
    segments(jpeg).last().unwrap_or_default().windows(2).rev().any(|pair| pair == [0xff, 0xd9])
}

/// Returns true if a JPEG is progressive, or its first scan has fewer than three colours.
fn has_several_scans(jpeg: &[u8]) -> bool {
    segments(jpeg).any(|rest| matches!(rest, [0xff, PROGRESSIVE_FRAME, ..] | [0xff, START_OF_SCAN, _, _, ..3, ..]))
}

/// Decodes an image, and turns it upright as its EXIF data says.
pub fn decode(encoded: &[u8]) -> Result<RgbImage> {
    let decode = || {
        let mut decoder = decoder(encoded)?;
        let orientation = decoder.orientation().map_err(corrupt)?;
        // It is turned after it is made RGB, so that a larger form is never held twice.
        let mut image = DynamicImage::from(DynamicImage::from_decoder(decoder).map_err(corrupt)?.into_rgb8());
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
