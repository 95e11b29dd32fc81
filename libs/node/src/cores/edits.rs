//! Journaled writes to cgroup files, and their undoing.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use gleaner_policy::cpuset::CpuSet;
use serde::{Deserialize, Serialize};

use super::{Cgroups, suspects};
use crate::{Error, Result, error::read_text, journal::Journal};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Setting {
    /// Relative to the tree's root.
    pub file: String,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Exactly(String),
    /// The file's own CPUs without these, if that leaves any.
    Avoiding(CpuSet),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Edit {
    pub original: String,
    /// The value in force and the one about to be written, since we may die between them.
    pub ours: Vec<String>,
    /// For `cpu.idle`, the group's weight: its file and its value. Clearing the flag resets it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight: Option<(String, String)>,
}

pub struct Edits {
    root: PathBuf,
    journal: Journal<Edit>,
}

impl Edits {
    pub fn open(cgroups: &Cgroups, state_folder: &Path) -> Self {
        let mut journal = Journal::open(state_folder);
        journal.recover(|| suspects::find(cgroups));
        Self { root: cgroups.root().into(), journal }
    }

    /// Goes on after a failure, so that as much as possible is restored.
    pub fn undo_all(&mut self) -> Result<()> {
        self.apply(&[]).map(drop)
    }

    /// Makes these settings, in order, the only ones in force. Returns the files that had to be repaired.
    pub(super) fn apply<'a>(&mut self, settings: &'a [Setting]) -> Result<Vec<&'a str>> {
        let journaled = self.journal.entries().keys();
        let unwanted: Vec<_> =
            journaled.filter(|file| settings.iter().all(|wanted| wanted.file != **file)).cloned().collect();
        let undone: Vec<_> = unwanted.iter().map(|file| self.undo(file)).collect();
        undone.into_iter().collect::<Result<()>>()?;
        let mut repaired = Vec::new();
        for setting in settings {
            if unless_gone(self.set(setting))? {
                repaired.push(setting.file.as_str());
            }
        }
        Ok(repaired)
    }

    /// True if someone had overwritten our value.
    fn set(&mut self, Setting { file, value }: &Setting) -> Result<bool> {
        let path = self.root.join(file);
        let current = read(&path)?;
        let known = self.journal.entries().get(file);
        let in_force = known.filter(|edit| edit.ours.contains(&current));
        let overwritten = known.is_some() && in_force.is_none();
        // What the kubelet or systemd wrote last is what they expect to find.
        let original = in_force.map_or(&current, |edit| &edit.original);
        let value = match value {
            Value::Exactly(value) => value.clone(),
            Value::Avoiding(cpus) => {
                original.parse::<CpuSet>().map_err(|error| Error::malformed(&path, error))?.avoiding(*cpus).to_string()
            }
        };
        if current == value {
            return Ok(false);
        }
        let edit = match in_force {
            Some(edit) => Edit { ours: vec![current, value.clone()], ..edit.clone() },
            None => Edit { original: current, ours: vec![value.clone()], weight: self.weight_beside(file) },
        };
        self.journal.record(file, edit)?;
        write(&path, &value).map(|()| overwritten)
    }

    fn weight_beside(&self, file: &str) -> Option<(String, String)> {
        let group = file.strip_suffix("cpu.idle")?;
        let mut files = ["cpu.weight", "cpu.shares"].into_iter().map(|name| format!("{group}{name}"));
        files.find_map(|file| read(&self.root.join(&file)).ok().map(|weight| (file, weight)))
    }

    fn undo(&mut self, file: &str) -> Result<()> {
        let (path, edit) = (self.root.join(file), &self.journal.entries()[file]);
        unless_gone(read(&path).and_then(|current| {
            match edit.original.as_str() {
                _ if !edit.ours.contains(&current) => return Ok(()),
                // The kernel will not empty a cpuset that has processes. Every CPU means the same.
                "" => write(&path, &read(&self.root.join("cpuset.cpus.effective"))?)?,
                original => write(&path, original)?,
            }
            edit.weight.iter().try_for_each(|(file, weight)| write(&self.root.join(file), weight))
        }))?;
        self.journal.forget(file);
        Ok(())
    }
}

/// For a value that should outlive the agent.
pub(super) fn set_for_good(path: &Path, value: &str) -> Result<()> {
    unless_gone(read(path).and_then(|current| if current == value { Ok(()) } else { write(path, value) }))
}

/// v1's freezer reads `FREEZING` until the last process has stopped.
pub(super) fn read(path: &Path) -> Result<String> {
    read_text(path).map(|text| if text == "FREEZING" { "FROZEN".into() } else { text })
}

fn write(path: &Path, value: &str) -> Result<()> {
    let file = std::fs::File::options().write(true).truncate(true).open(path);
    file.and_then(|mut file| file.write_all(value.as_bytes())).map_err(Error::io(path))
}

/// Pods end at any moment, and take their files with them.
fn unless_gone<T: Default>(outcome: Result<T>) -> Result<T> {
    outcome.or_else(|error| if error.is_gone() { Ok(T::default()) } else { Err(error) })
}
