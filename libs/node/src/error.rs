use std::{
    io,
    path::{Path, PathBuf},
};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} cannot be understood: {cause}", path.display())]
    Malformed { path: PathBuf, cause: String },
    #[error("{} has format version {found}, and this release reads up to {known}", path.display())]
    NewerFormat { path: PathBuf, found: u32, known: u32 },
    #[error("{} is neither a cgroup v2 tree with cpuset, nor v1 with cpu, cpuacct, cpuset, freezer and memory", .0.display())]
    UnsupportedCgroups(PathBuf),
    #[error("no libnvidia-ml.so.1 under {0}")]
    NoNvml(String),
    #[error("NVML: {0}")]
    Nvml(nvml_wrapper::error::NvmlError),
}

impl From<nvml_wrapper::error::NvmlError> for Error {
    fn from(error: nvml_wrapper::error::NvmlError) -> Self {
        Self::Nvml(error)
    }
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }

    pub(crate) fn malformed(path: &Path, cause: impl ToString) -> Self {
        Self::Malformed { path: path.into(), cause: cause.to_string() }
    }

    /// Returns true if the file does not exist, or its cgroup was removed while it was open.
    pub(crate) fn is_gone(&self) -> bool {
        let no_device = Some(rustix::io::Errno::NODEV.raw_os_error());
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound || cause.raw_os_error() == no_device)
    }
}

/// Returns a small file's text, without trailing whitespace.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut text = std::fs::read_to_string(path).map_err(Error::io(path))?;
    text.truncate(text.trim_end().len());
    Ok(text)
}
