//! A repository on the Hugging Face hub, or on a mirror of it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use reqwest::Url;

use crate::storage::{Access, web::Site};

pub struct Repository {
    /// The name has the form `owner/name`.
    pub name: String,
    pub revision: String,
    url: Url,
    token: Option<String>,
}

impl Repository {
    /// Parses `owner/name` with an optional `@revision`.
    pub fn parse(location: &str, access: Access) -> Result<Self> {
        let (name, revision) = location.split_once('@').unwrap_or((location, "main"));
        let parts: Vec<_> = name.trim_end_matches('/').split('/').collect();
        ensure!(
            parts.len() == 2 && !parts.contains(&""),
            "hf://{name} should be hf://owner/name[@revision]; name a file in it with --file"
        );
        let endpoint = access.endpoint.map(Into::into).or_else(|| access.variable("HF_ENDPOINT"));
        let mut url = Url::parse(endpoint.as_deref().unwrap_or("https://huggingface.co"))
            .context("the hub's endpoint is not a valid URL")?;
        url.path_segments_mut().ok().context("the hub's endpoint has no path")?.pop_if_empty().extend(&parts);
        let saved_token = || {
            let home = access
                .variable("HF_HOME")
                .map(PathBuf::from)
                .or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface")))?;
            Some(std::fs::read_to_string(home.join("token")).ok()?.trim().to_owned())
        };
        let token = access.variable("HF_TOKEN").or_else(saved_token);
        Ok(Self { name: parts.join("/"), revision: revision.into(), url, token })
    }

    /// Returns the repository's files at a revision.
    pub fn site(&self, revision: &str) -> Result<Site> {
        let mut url = self.url.clone();
        url.path_segments_mut().ok().context("the hub's endpoint has no path")?.extend(["resolve", revision]);
        Site::new(url, self.token.clone())
    }

    /// Returns the commit that the revision is at, which the hub tells with any file. Returns `None` if it has none of
    /// these files, or is a mirror that tells no commits.
    pub fn commit(&self, files: &[String]) -> Result<Option<String>> {
        if is_commit(&self.revision) {
            return Ok(Some(self.revision.clone()));
        }
        let site = self.site(&self.revision)?;
        let commit = files.iter().find_map(|file| site.header(file, "x-repo-commit").transpose()).transpose()?;
        Ok(commit.filter(|commit| is_commit(commit)))
    }
}

pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}
