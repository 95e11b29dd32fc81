//! Which files make up a model, and the digest that identifies its results.

mod folder;
mod graph;
mod hub;
mod in_step;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    fmt::Debug,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use sha2::{Digest, Sha256};

use self::{folder::Folder, hub::Repository};
use crate::storage::Access;

const DEFAULT_FILES: [&str; 2] = ["onnx/model.onnx", "model.onnx"];
/// Any of these shows that the folder above `onnx/` belongs to the same model.
const ROOT_FILES: [&str; 5] = [
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
];

/// Finds a model's files, and keeps its digest.
///
/// The digest covers the contents of the main files, in the order in which they are read, and then the notes. Batch
/// outputs record it, so it must change when a model's results do and only then. A newly supported setting is therefore
/// read with [`Self::json_aside`], and goes in with [`Self::note`] where it makes a difference.
pub struct Source {
    folder: Folder,
    /// The ONNX file has this name within the folder, and this local path.
    model_file: (String, PathBuf),
    /// Settings are looked for in these subfolders, in order.
    search_path: Vec<String>,
    fetched: HashMap<String, Option<PathBuf>>,
    digested: Vec<(PathBuf, Stamp)>,
    notes: Vec<String>,
    /// The graph and its weights have this size.
    pub weight_bytes: usize,
}

#[derive(PartialEq)]
struct Stamp {
    size: u64,
    modified: SystemTime,
}

impl Stamp {
    fn of(path: &Path) -> std::io::Result<Self> {
        let metadata = path.metadata()?;
        Ok(Self { size: metadata.len(), modified: metadata.modified()? })
    }
}

impl Source {
    /// Fetches the ONNX file and its weights. `uri` names its folder or repository, or the file itself.
    pub fn open(uri: &str, file: Option<&str>, access: Access, cache: &Path) -> Result<Self> {
        let (folder, candidates) = locate(uri, file, access, cache)?;
        let mut source = Self {
            folder,
            model_file: Default::default(),
            search_path: vec![String::new()],
            fetched: HashMap::new(),
            digested: Vec::new(),
            notes: Vec::new(),
            weight_bytes: 0,
        };
        for candidate in &candidates {
            if let Some(path) = source.fetch(candidate, true)? {
                source.adopt_graph(candidate, path)?;
                return Ok(source);
            }
        }
        // The hub also answers so for a private repository that the token does not cover, which may be put right.
        candidates.iter().for_each(|candidate| source.folder.forget(candidate));
        bail!(
            "there is no {} in {}; check --model, or name the ONNX file with --file",
            candidates.join(" or "),
            source.folder.name
        )
    }

    fn adopt_graph(&mut self, name: &str, path: PathBuf) -> Result<()> {
        let beside = name.rsplit_once('/').map_or("", |(folder, _)| folder);
        self.search_path.push(beside.into());
        self.add_to_digest(&path)?;
        let weights = graph::weight_files(std::fs::read(&path)?);
        self.model_file = (name.into(), path);
        for file in weights.iter().map(|file| format!("{beside}/{file}")) {
            let file = file.trim_start_matches('/');
            let missing = format!("the graph keeps weights in {}, which does not exist", self.describe(file));
            let path = self.fetch(file, true)?.context(missing)?;
            self.add_to_digest(&path)?;
        }
        self.weight_bytes = self.digested.iter().map(|(_, stamp)| stamp.size as usize).sum();
        Ok(())
    }

    pub fn model_path(&self) -> &Path {
        &self.model_file.1
    }

    pub fn describe(&self, file: &str) -> String {
        self.folder.describe(file)
    }

    pub fn describe_model(&self) -> String {
        self.describe(&self.model_file.0)
    }

    /// Looks for settings in this subfolder before any other.
    pub fn prefer(&mut self, subfolder: &str) {
        self.search_path.insert(0, subfolder.into());
    }

    /// Fetches a file that belongs with the model, and adds it to the digest.
    pub fn companion(&mut self, file: &str) -> Result<Option<PathBuf>> {
        let path = self.find(file)?;
        path.iter().try_for_each(|path| self.add_to_digest(path))?;
        Ok(path)
    }

    /// Parses a JSON file that belongs with the model, and adds it to the digest. Returns null if there is no such file.
    pub fn json(&mut self, file: &str) -> Result<Value> {
        self.companion(file)?;
        self.json_aside(file)
    }

    /// Parses a JSON file as [`Self::json`] does, but leaves it out of the digest.
    pub fn json_aside(&mut self, file: &str) -> Result<Value> {
        let Some(path) = self.find(file)? else { return Ok(Value::Null) };
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", self.describe(file)))?;
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .with_context(|| format!("{} is not valid JSON", self.describe(file)))
    }

    /// Adds a setting to the digest. The value's `Debug` form is thereby a stored format.
    pub fn note(&mut self, setting: &str, value: impl Debug) {
        self.notes.push(format!("\n{setting}={value:?}"));
    }

    /// Returns the model's digest, which is the same wherever its files came from.
    pub fn fingerprint(&self) -> Result<String> {
        let mut digest = Sha256::new();
        for (path, _) in &self.digested {
            std::io::copy(&mut std::fs::File::open(path)?, &mut digest)?;
        }
        self.notes.iter().for_each(|note| digest.update(note));
        self.check_unchanged()?;
        Ok(hex(&digest.finalize()))
    }

    /// Fails if a file has been replaced since it was first read, since what is read now would be another model.
    pub fn check_unchanged(&self) -> Result<()> {
        for (path, stamp) in &self.digested {
            let is_same = Stamp::of(path).is_ok_and(|now| now == *stamp);
            ensure!(is_same, "{} has changed since the model was loaded", path.display());
        }
        Ok(())
    }

    fn add_to_digest(&mut self, path: &Path) -> Result<()> {
        self.digested.push((path.into(), Stamp::of(path)?));
        Ok(())
    }

    fn find(&mut self, file: &str) -> Result<Option<PathBuf>> {
        let places: Vec<_> = self.search_path.iter().map(|folder| format!("{folder}/{file}")).collect();
        places.iter().find_map(|place| self.fetch(place.trim_start_matches('/'), false).transpose()).transpose()
    }

    fn fetch(&mut self, file: &str, is_required: bool) -> Result<Option<PathBuf>> {
        let parts: Vec<_> = file.split('/').filter(|part| *part != ".").collect();
        ensure!(
            !parts.iter().any(|part| matches!(*part, "" | "..")),
            "{file:?} is not a path within the model's folder"
        );
        let file = parts.join("/");
        if let Some(known) = self.fetched.get(&file) {
            return Ok(known.clone());
        }
        let path = self.folder.fetch(&file, is_required)?;
        self.fetched.insert(file, path.clone());
        Ok(path)
    }
}

/// Returns the commit that a hub model is at. It need not have an ONNX file, since other servers' models are pinned too.
pub fn commit(uri: &str, file: Option<&str>, access: Access) -> Result<String> {
    let repository = Repository::parse(uri.strip_prefix("hf://").context("it is not on the hub")?, access)?;
    let files: Vec<_> = file.into_iter().chain(["config.json"]).chain(DEFAULT_FILES).map(String::from).collect();
    repository.commit(&files)?.context("it may not exist, or need a token in HF_TOKEN, or the mirror tells no commits")
}

/// Returns the model's root folder, and the names that its ONNX file may have there. A model keeps its settings at its
/// root, so they must be found even if `uri` names a subfolder or a file in one.
fn locate(uri: &str, file: Option<&str>, access: Access, cache: &Path) -> Result<(Folder, Vec<String>)> {
    let names = |file: Option<&str>| file.map_or(DEFAULT_FILES.map(String::from).into(), |file| vec![file.to_owned()]);
    if let Some(repository) = uri.strip_prefix("hf://") {
        let names = names(file);
        return Ok((Folder::on_hub(&Repository::parse(repository, access)?, &names, access, cache)?, names));
    }
    let (location, query) = uri.split_once('?').filter(|_| uri.starts_with("http")).unwrap_or((uri, ""));
    let (location, names) = match location.rsplit_once('/').unwrap_or((".", location)) {
        ("", name) if name.ends_with(".onnx") && file.is_none() => ("/", names(Some(name))),
        (folder, name) if name.ends_with(".onnx") && file.is_none() => (folder, names(Some(name))),
        _ => (location, names(file)),
    };
    let mut named = Folder::open(location, query, access, cache)?;
    let absolute = absolute_folder(location);
    if let Some((root, subfolder)) = split_root(absolute.as_deref().unwrap_or(location))
        && named.fetch(ROOT_FILES[0], false)?.is_none()
    {
        let mut root = Folder::open(root, query, access, cache)?;
        // Above a folder of any other name there may be other models, so only `modules.json` counts.
        let signs = if subfolder.split('/').next() == Some("onnx") { &ROOT_FILES[..] } else { &ROOT_FILES[..1] };
        if signs.iter().find_map(|sign| root.fetch(sign, false).transpose()).transpose()?.is_some() {
            return Ok((root, names.iter().map(|name| format!("{subfolder}/{name}")).collect()));
        }
    }
    Ok((named, names))
}

/// Returns a local folder's full path. Links are followed only to get past `..`, since `onnx/` may itself be one.
fn absolute_folder(location: &str) -> Option<String> {
    let path = std::path::absolute(location).ok().filter(|_| !location.contains("://"))?;
    let path = if path.iter().any(|part| part == "..") { path.canonicalize().ok()? } else { path };
    path.into_os_string().into_string().ok()
}

/// Splits a folder's location into the folder that may be its model's root, and the rest.
fn split_root(location: &str) -> Option<(&str, &str)> {
    let location = location.trim_end_matches('/');
    let (parent, _) = location.rsplit_once('/')?;
    let root = parent.strip_suffix("/onnx").filter(|root| !root.ends_with('/')).unwrap_or(parent);
    // A root that ends in a slash is only a scheme, as in `s3:/`.
    (!root.is_empty() && !root.ends_with('/')).then(|| (root, &location[root.len() + 1..]))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
