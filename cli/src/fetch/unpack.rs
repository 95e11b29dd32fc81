//! Writes what `gleaner-server export` sends into a folder, where it appears only once all of it has arrived.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{ErrorKind, Write},
    path::{Component, Path},
};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};

/// Maps the names of files to their sizes.
pub type Sizes = BTreeMap<String, u64>;

/// Returns a hidden folder, which is removed unless it is published. It is beside the destination, or within one that
/// exists, since the working folder, a link or a mount point cannot be replaced.
pub fn draft_for(destination: &Path) -> Result<TempDir> {
    let is_free = !destination.exists() || destination.read_dir().is_ok_and(|mut files| files.next().is_none());
    ensure!(is_free, "{} is not an empty folder, so old results would be mixed with new", destination.display());
    let destination = std::path::absolute(destination)?;
    let parent = destination.parent().filter(|_| !destination.exists()).unwrap_or(&destination);
    let draft = std::fs::create_dir_all(parent)
        .and_then(|()| tempfile::Builder::new().prefix(".gleaner-fetch-").tempdir_in(parent));
    draft.with_context(|| format!("cannot write in {}", parent.display()))
}

pub fn publish(draft: &Path, destination: &Path) -> std::io::Result<()> {
    if draft.parent() != Some(&std::path::absolute(destination)?) {
        return std::fs::rename(draft, destination);
    }
    if destination.read_dir()?.count() > 1 {
        return Err(ErrorKind::DirectoryNotEmpty.into());
    }
    for file in draft.read_dir()?.collect::<Result<Vec<_>, _>>()? {
        std::fs::rename(file.path(), destination.join(file.file_name()))?;
    }
    Ok(())
}

/// Writes the stream's files into the folder, and returns their sizes. The stream has those as a line of JSON, and
/// then the bytes of each file, in the order of their names.
pub async fn unpack(stream: impl AsyncRead + Unpin, folder: &Path) -> Result<Sizes> {
    let mut stream = BufReader::with_capacity(1 << 16, stream);
    let mut list = String::new();
    stream.read_line(&mut list).await?;
    let files: Sizes = serde_json::from_str(&list).context("the list of files did not arrive")?;
    let bar = ProgressBar::new(files.values().sum())
        .with_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {eta}")?)
        .with_finish(ProgressFinish::AndClear);
    for (name, size) in &files {
        let is_inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside, "the output has a file named {name:?}, which would lie outside the folder");
        let path = folder.join(name);
        let failed = || format!("cannot write {}", path.display());
        std::fs::create_dir_all(path.parent().unwrap_or(folder)).with_context(failed)?;
        let mut file = bar.wrap_write(File::create_new(&path).with_context(failed)?);
        let mut left = *size as usize;
        while left > 0 {
            let bytes = stream.fill_buf().await?;
            let count = bytes.len().min(left);
            ensure!(count > 0, "the connection ended in the middle of {name}");
            file.write_all(&bytes[..count]).with_context(failed)?;
            stream.consume(count);
            left -= count;
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    const STREAM: &str = r#"{"a/b":2,"b":0,"c":3}
x
yz
"#;

    #[tokio::test]
    async fn files_are_written_only_inside_the_folder_and_a_cut_stream_is_an_error() {
        let folder = tempfile::tempdir().unwrap();
        unpack(STREAM.as_bytes(), folder.path()).await.unwrap();
        let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!(["a/b", "b", "c"].map(read), ["x\n", "", "yz\n"]);
        assert!(draft_for(folder.path()).unwrap_err().to_string().contains("not an empty folder"));

        let cuts = (0..STREAM.len()).map(|end| STREAM[..end].to_owned());
        for stream in cuts.chain([STREAM.replace("a/b", "../b")]) {
            let draft = draft_for(&folder.path().join("new")).unwrap();
            assert!(unpack(stream.as_bytes(), draft.path()).await.is_err(), "{stream}");
        }
        assert_eq!(folder.path().read_dir().unwrap().count(), 3);
    }

    #[test]
    fn a_new_or_empty_folder_is_filled_however_it_is_named_and_nothing_is_overwritten() {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| root.path().join(name);
        ["here", "linked", "used"].into_iter().try_for_each(|name| std::fs::create_dir(path(name))).unwrap();
        std::os::unix::fs::symlink("linked", path("link")).unwrap();
        for name in ["new/folder/", "here/.", "link"] {
            let draft = draft_for(&path(name)).unwrap();
            std::fs::write(draft.path().join("a"), "new").unwrap();
            publish(draft.path(), &path(name)).unwrap();
            drop(draft);
            assert_eq!(Vec::from_iter(path(name).read_dir().unwrap().map(|it| it.unwrap().file_name())), ["a"]);
        }

        let draft = draft_for(&path("used")).unwrap();
        [draft.path().join("a"), path("used/a")].iter().try_for_each(|file| std::fs::write(file, "")).unwrap();
        assert!(publish(draft.path(), &path("used")).is_err());
    }
}
