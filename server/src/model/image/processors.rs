//! Reads the settings of Transformers' image processors, and timm's, as those libraries do.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{
    resize::Filter,
    steps::{Scaling, Steps},
};
use crate::model::source::Source;

const IMAGENET: [[f64; 3]; 2] = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]];
const CLIP: [[f64; 3]; 2] = [[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]];
const HALVES: [[f64; 3]; 2] = [[0.5; 3]; 2];
/// Transformers has no processor of their own for these model types, and lends them another's.
const BORROWED_PROCESSORS: [(&str, &[&str]); 6] = [
    ("vit", &["dinat", "ijepa", "swiftformer", "swin", "swinv2", "vitmsn"]),
    ("convnext", &["convnextv2", "cvt", "regnet", "resnet"]),
    ("bit", &["dinov2", "focalnet", "hiera"]),
    ("beit", &["data2vecvision"]),
    ("mobilevit", &["mobilevitv2"]),
    ("pvt", &["pvtv2"]),
];

pub fn load(source: &mut Source) -> Result<Steps> {
    let saved = source.json("preprocessor_config.json")?;
    let config = if saved.is_null() { source.json("config.json")? } else { source.json_aside("config.json")? };
    let nested = source.json_aside("processor_config.json")?["image_processor"].take();
    let (file, settings) =
        if nested.is_null() { ("preprocessor_config.json", &saved) } else { ("processor_config.json", &nested) };
    let steps = match (&settings["data_config"], &config["pretrained_cfg"]) {
        (timm @ Value::Object(_), _) => timm_steps(timm).with_context(|| format!("its {file}")),
        (_, timm @ Value::Object(_)) if settings.is_null() => timm_steps(timm).context("its pretrained_cfg"),
        _ if settings.is_null() => bail!("it has no {file}, and no config.json with timm's pretrained_cfg"),
        _ => transformers_steps(settings, &config).with_context(|| format!("its {file}")),
    }?;
    ensure!(steps.scale.iter().all(|scale| scale.is_finite()), "its {file} has a standard deviation of zero");
    // The digest implies the plain reading of the settings, with no padding and no sampling of nearest pixels.
    let implied = if saved.is_null() { timm_steps(&config["pretrained_cfg"]).ok() } else { plain_steps(&saved) };
    if implied.as_ref() != Some(&steps) || steps.may_pad() || steps.rounds_to_even || steps.filter == Filter::Nearest {
        source.note("image_processor", file);
        source.note("settings", settings.to_string().as_bytes());
    }
    tracing::info!(?steps, "image settings");
    Ok(steps)
}

/// Returns the settings that a processor has where its file leaves them out.
fn defaults(family: &str) -> Option<Value> {
    let square = |side: u32| json!({"height": side, "width": side});
    let short = |side: u32| json!({"shortest_edge": side});
    let (size, crop, resample, [mean, deviation]) = match family {
        "beit" | "siglip" => (square(224), None, 3, HALVES),
        "bit" | "clip" => (short(224), Some(224), 3, CLIP),
        "convnext" => (short(384), None, 3, HALVES),
        "deit" => (square(256), Some(224), 3, HALVES),
        "efficientnet" => (square(346), None, 3, HALVES),
        "levit" | "poolformer" => (short(224), Some(224), 3, IMAGENET),
        "mobilenetv1" | "mobilenetv2" => (short(256), Some(224), 2, HALVES),
        "mobilevit" => (short(224), Some(256), 3, HALVES),
        "pvt" => (square(224), None, 3, IMAGENET),
        "segformer" => (square(512), None, 2, IMAGENET),
        "vit" => (square(224), None, 2, HALVES),
        _ => return None,
    };
    Some(json!({
        "size": size, "resample": resample, "image_mean": mean, "image_std": deviation,
        "do_center_crop": crop.is_some(), "crop_size": crop.unwrap_or(if family == "efficientnet" { 289 } else { 224 }),
        "crop_pct": if family == "poolformer" { 0.9 } else { 0.875 },
    }))
}

fn transformers_steps(saved: &Value, config: &Value) -> Result<Steps> {
    let class = ["image_processor_type", "feature_extractor_type"].into_iter().find_map(|name| saved[name].as_str());
    for setting in ["do_pad", "use_square_size"] {
        ensure!(saved[setting] != true, "{setting} is not supported");
    }
    let Some(name) = class.or(config["model_type"].as_str()) else {
        for setting in ["do_flip_channel_order", "include_top", "rescale_offset"] {
            ensure!(saved[setting] != true, "{setting} needs an image_processor_type");
        }
        ensure!(saved["do_resize"] != false, "do_resize is false, which needs an image_processor_type");
        return plain_steps(saved).context("there is no size from 1 to 4096");
    };
    let family = name.to_lowercase().replace(['-', '_'], "");
    let family = family.split("imageprocessor").next().unwrap_or_default().trim_end_matches("featureextractor");
    let lender = BORROWED_PROCESSORS.iter().find(|(_, borrowers)| borrowers.contains(&family));
    let family = lender.map_or(family, |(lender, _)| lender);
    let mut settings = defaults(family).with_context(|| format!("the image_processor_type {name} is not supported"))?;
    let is_size_square = settings["size"]["height"].is_number() && family != "siglip";
    for (name, value) in saved.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        settings[name] = value.clone();
    }
    let (scaling, crop) = geometry(family, &settings, is_size_square)?;
    let filter = settings["resample"].as_u64().and_then(Filter::numbered).context("resample must be from 0 to 5")?;
    colours(family, &settings, Steps::new(scaling, crop, filter))
}

/// Returns the scaling and the crop. `is_size_square` says whether a bare number means a square or the short side.
fn geometry(family: &str, settings: &Value, is_size_square: bool) -> Result<(Scaling, (u32, u32))> {
    let size = &settings["size"];
    let short = side(&size["shortest_edge"]).or(side(size).filter(|_| !is_size_square));
    ensure!(size["longest_edge"].is_null(), "size.longest_edge is not supported");
    let scaling =
        short.map(Scaling::ShortSide).or(rectangle(size).map(|(width, height)| Scaling::Stretch(width, height)));
    let scaling = scaling.context("size must have a shortest_edge, or a height and a width, from 1 to 4096")?;
    let crop = (settings["do_center_crop"] == true).then(|| rectangle(&settings["crop_size"]));
    let mut crop =
        crop.map(|crop| crop.context("crop_size must have a height and a width from 1 to 4096")).transpose()?;
    let enlarged =
        |side: u32| anyhow::Ok((f64::from(side) / crop_share(settings).context("crop_pct is too low")?) as u32);
    let scaling = match (family, scaling) {
        _ if settings["do_resize"] == false => Scaling::None,
        ("convnext", Scaling::ShortSide(short @ 384..)) => Scaling::Stretch(short, short),
        ("convnext", Scaling::ShortSide(short)) => {
            ensure!(crop.is_none_or(|crop| crop == (short, short)), "crop_size with crop_pct is not supported");
            crop = Some((short, short));
            Scaling::ShortSide(enlarged(short)?)
        }
        ("levit", Scaling::ShortSide(short)) => Scaling::ShortSide((256.0 / 224.0 * f64::from(short)) as u32),
        ("poolformer", Scaling::Stretch(width, height)) if width != height => {
            Scaling::Stretch(enlarged(width)?, enlarged(height)?)
        }
        ("poolformer", Scaling::ShortSide(short) | Scaling::Stretch(short, _)) => Scaling::ShortSide(enlarged(short)?),
        _ => scaling,
    };
    match (scaling, crop) {
        (_, Some(crop)) => Ok((scaling, crop)),
        (Scaling::Stretch(width, height), None) => Ok((scaling, (width, height))),
        _ => bail!("do_resize and do_center_crop leave images of different sizes, which is not supported"),
    }
}

fn colours(family: &str, settings: &Value, steps: Steps) -> Result<Steps> {
    let statistic = |name: &str| channels(&settings[name]).with_context(|| format!("{name} must have 1 or 3 numbers"));
    let (mut mean, mut deviation) = if settings["do_normalize"] == false || family == "mobilevit" {
        ([0.0; 3], [1.0; 3])
    } else {
        (statistic("image_mean")?, statistic("image_std")?)
    };
    if family == "efficientnet" && settings["rescale_offset"] == true && settings["do_rescale"] != false {
        mean = mean.map(|mean| mean + 1.0);
    }
    if family == "efficientnet" && settings["include_top"] != false {
        let again = statistic("image_std")?;
        deviation = std::array::from_fn(|channel| deviation[channel] * again[channel]);
    }
    let is_bgr = family == "mobilevit" && settings["do_flip_channel_order"] != false;
    Ok(Steps { is_bgr, ..steps.normalized(rescale(settings), mean, deviation) })
}

/// Reads settings that name no processor, taking each at its word.
fn plain_steps(settings: &Value) -> Option<Steps> {
    let crop = rectangle(&settings["crop_size"]).filter(|_| settings["do_center_crop"] != false);
    let share = crop_share(settings);
    // A bare number is the short side where a crop follows, and otherwise a square.
    let short = side(&settings["size"]["shortest_edge"])
        .or(side(&settings["size"]).filter(|_| crop.is_some() || share.is_some()));
    let (scaling, crop) = match (short, share) {
        (Some(short @ 384..), Some(_)) => (Scaling::Stretch(short, short), (short, short)),
        (Some(short), Some(share)) => (Scaling::ShortSide((f64::from(short) / share) as u32), (short, short)),
        (Some(short), None) => (Scaling::ShortSide(short), crop.unwrap_or((short, short))),
        (None, _) => {
            rectangle(&settings["size"]).map(|size| (Scaling::Stretch(size.0, size.1), crop.unwrap_or(size)))?
        }
    };
    let statistic = |name: &str, neutral| {
        if settings["do_normalize"] == false { [neutral; 3] } else { channels(&settings[name]).unwrap_or([0.5; 3]) }
    };
    let filter = settings["resample"].as_u64().and_then(Filter::numbered).unwrap_or(Filter::Bilinear);
    let steps = Steps::new(scaling, crop, filter);
    Some(steps.normalized(rescale(settings), statistic("image_mean", 0.0), statistic("image_std", 1.0)))
}

fn timm_steps(settings: &Value) -> Result<Steps> {
    let crop = side(&settings["input_size"][2]).zip(side(&settings["input_size"][1]));
    let crop = crop.context("input_size must have a height and a width from 1 to 4096")?;
    let enlarged = |side: u32| (f64::from(side) / crop_share(settings).unwrap_or(0.875)) as u32;
    let scaling = match settings["crop_mode"].as_str().unwrap_or("center") {
        "squash" => Scaling::Stretch(enlarged(crop.0), enlarged(crop.1)),
        "center" if crop.0 == crop.1 => Scaling::ShortSide(enlarged(crop.0)),
        mode => bail!("crop_mode {mode} is not supported with an input_size of {} x {}", crop.0, crop.1),
    };
    let filter = match settings["interpolation"].as_str().unwrap_or("bicubic") {
        "bicubic" => Filter::Bicubic,
        "bilinear" => Filter::Bilinear,
        "lanczos" => Filter::Lanczos,
        "nearest" => Filter::Nearest,
        other => bail!("interpolation {other} is not supported"),
    };
    let statistic = |name: &str| channels(&settings[name]).with_context(|| format!("{name} must have 1 or 3 numbers"));
    let steps = Steps::new(scaling, crop, filter).normalized(1.0 / 255.0, statistic("mean")?, statistic("std")?);
    Ok(Steps { rounds_to_even: true, ..steps })
}

fn rescale(settings: &Value) -> f64 {
    if settings["do_rescale"] == false { 1.0 } else { settings["rescale_factor"].as_f64().unwrap_or(1.0 / 255.0) }
}

fn crop_share(settings: &Value) -> Option<f64> {
    settings["crop_pct"].as_f64().filter(|share| *share > 0.1)
}

fn side(value: &Value) -> Option<u32> {
    value.as_u64().filter(|side| (1..=4096).contains(side)).map(|side| side as u32)
}

/// Returns a width and a height. A list has the height first.
fn rectangle(size: &Value) -> Option<(u32, u32)> {
    let named = side(&size["width"]).zip(side(&size["height"]));
    named.or(side(&size[1]).zip(side(&size[0]))).or(side(size).map(|side| (side, side)))
}

fn channels(value: &Value) -> Option<[f64; 3]> {
    let one = value.as_f64().or(value[0].as_f64().filter(|_| value[1].is_null()));
    one.map(|all| [all; 3]).or_else(|| serde_json::from_value(value.clone()).ok())
}
