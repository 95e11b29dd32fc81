//! Versioned JSON files that are replaced whole, so that a reader never sees half of one.

use std::path::Path;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{Error, Result, error::read_text};

#[derive(Serialize, Deserialize)]
pub(crate) struct Envelope<T> {
    pub version: u32,
    pub data: T,
}

/// Reads a file whose format is at version 1.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    read_up_to(path, 1)?.map(|envelope| decode(path, envelope.data)).transpose()
}

pub(crate) fn read_up_to(path: &Path, known: u32) -> Result<Option<Envelope<Value>>> {
    let text = match read_text(path) {
        Err(error) if error.is_gone() => return Ok(None),
        text => text?,
    };
    let envelope: Envelope<Value> = serde_json::from_str(&text).map_err(|error| Error::malformed(path, error))?;
    if envelope.version > known {
        return Err(Error::NewerFormat { path: path.into(), found: envelope.version, known });
    }
    Ok(Some(envelope))
}

pub(crate) fn decode<T: DeserializeOwned>(path: &Path, data: Value) -> Result<T> {
    serde_json::from_value(data).map_err(|error| Error::malformed(path, error))
}

/// Writes a file whose format is at version 1.
pub fn write(path: &Path, data: &impl Serialize) -> Result<()> {
    write_version(path, 1, data)
}

/// Replaces a file atomically. There is no fsync, since what these files describe does not survive a reboot either.
pub(crate) fn write_version(path: &Path, version: u32, data: &impl Serialize) -> Result<()> {
    let text = serde_json::to_vec(&Envelope { version, data }).map_err(|error| Error::malformed(path, error))?;
    let draft = path.with_extension("draft");
    let outcome = std::fs::write(&draft, text).and_then(|()| std::fs::rename(&draft, path));
    outcome.map_err(Error::io(path)).inspect_err(|_| remove(&draft))
}

/// Removes a file, and ignores any failure, such as its absence.
pub fn remove(path: &Path) {
    _ = std::fs::remove_file(path);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_version_one_and_names_what_it_cannot_read() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state.json");
        let read_back = |text: &str| {
            std::fs::write(&path, text).unwrap();
            read::<Vec<u32>>(&path).map_err(|error| error.to_string())
        };
        assert_eq!(read::<Vec<u32>>(&path).unwrap(), None);
        assert_eq!(read_back(r#"{"version":1,"data":[7]}"#), Ok(Some(vec![7])));
        assert!(read_back(r#"{"version":2,"data":{}}"#).unwrap_err().contains("format version 2"));
        assert!(read_back(r#"{"version":1,"da"#).unwrap_err().contains("state.json cannot be understood"));
    }
}
