//! Versioned JSON files that are replaced whole, so that a reader never sees half of one.

use std::path::Path;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Error, Result, error::read_text};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    data: T,
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let text = match read_text(path) {
        Err(error) if error.is_gone() => return Ok(None),
        text => text?,
    };
    let envelope: Envelope<serde_json::Value> =
        serde_json::from_str(&text).map_err(|error| Error::malformed(path, error))?;
    if envelope.version > VERSION {
        return Err(Error::NewerFormat { path: path.into(), found: envelope.version, known: VERSION });
    }
    serde_json::from_value(envelope.data).map_err(|error| Error::malformed(path, error))
}

/// There is no fsync: what these files describe does not survive a reboot either.
pub fn write(path: &Path, data: &impl Serialize) -> Result<()> {
    let text =
        serde_json::to_vec(&Envelope { version: VERSION, data }).map_err(|error| Error::malformed(path, error))?;
    let draft = path.with_extension("draft");
    let outcome = std::fs::write(&draft, text).and_then(|()| std::fs::rename(&draft, path));
    outcome.map_err(Error::io(path)).inspect_err(|_| remove(&draft))
}

/// If it is there.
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
