//! Follows a page of `docs/guides` as a reader would: it saves each block of YAML, and runs each block of commands.

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::{
    cluster::Namespace,
    process::{programs, run},
    repository,
};

pub struct Guide {
    page: String,
    /// The reader works in this folder.
    pub folder: TempDir,
    /// These commands set the reader's shell up.
    prelude: String,
}

impl Guide {
    pub fn open(name: &str, Namespace(namespace): Namespace) -> Result<Self> {
        let page = std::fs::read_to_string(repository().join(format!("docs/guides/{name}.md")))?;
        let folder = tempfile::tempdir()?;
        let kubeconfig = folder.path().join("kubeconfig").display().to_string();
        std::fs::copy(std::env::var("KUBECONFIG")?, &kubeconfig)?;
        run(
            "kubectl",
            &["--kubeconfig", &kubeconfig, "config", "set-context", "--current", "--namespace", namespace],
            "",
        )?;
        let prelude = format!(
            "cd '{}'; export KUBECONFIG='{kubeconfig}' PATH='{}':$PATH; trap 'jobs -p | xargs -r kill || true' EXIT\n",
            folder.path().display(),
            programs()?.display()
        );
        Ok(Self { page, folder, prelude })
    }

    /// Changes something that cannot be in the lab as it is on the page.
    pub fn replacing(mut self, written: &str, in_the_lab: &str) -> Result<Self> {
        ensure!(self.page.contains(written), "the guide no longer has {written:?}");
        self.page = self.page.replace(written, in_the_lab);
        Ok(self)
    }

    pub fn with_variable(mut self, name: &str, value: &str) -> Self {
        self.prelude += &format!("export {name}='{value}'\n");
        self
    }

    /// Follows the section whose heading starts with this number, and returns what its commands printed.
    pub fn follow(&self, step: u32) -> Result<String> {
        let section = self.page.split("\n## ").find(|section| section.starts_with(&format!("{step}. ")));
        let pieces: Vec<_> = section.with_context(|| format!("the guide has no step {step}"))?.split("```").collect();
        let mut printed = String::new();
        for [prose, block] in pieces.as_chunks().0 {
            match block.split_once('\n') {
                Some(("yaml", manifest)) => {
                    let file = prose.rsplit('`').find(|word| word.ends_with(".yaml")).context("no file is named")?;
                    std::fs::write(self.folder.path().join(file), manifest)?;
                }
                Some(("sh", commands)) => {
                    let script = format!("{}{commands}", self.prelude);
                    let output = run("bash", &["-euo", "pipefail", "-c", &script], "")?;
                    eprintln!("{commands}{output}\n");
                    printed += &(output + "\n");
                }
                _ => {}
            }
        }
        Ok(printed)
    }
}
