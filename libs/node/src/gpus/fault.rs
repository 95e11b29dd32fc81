use nvml_wrapper::error::NvmlError;

use crate::Error;

/// Explains why a GPU, or every GPU, is left at its default clock.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub reason: &'static str,
    pub message: String,
}

impl Fault {
    pub(super) const NO_DRIVER: &str = "NvmlUnavailable";

    pub fn new(reason: &'static str, message: impl ToString) -> Self {
        Self { reason, message: message.to_string() }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        use NvmlError::*;
        let reason = match &error {
            Error::Nvml(NoPermission) => "NoPermission",
            Error::Nvml(NotSupported | FunctionNotFound | FailedToLoadSymbol(_)) => "NotSupported",
            Error::Nvml(GpuLost | ResetRequired | NotFound) => "GpuLost",
            Error::NoNvml(_)
            | Error::Nvml(Uninitialized | DriverNotLoaded | LibRmVersionMismatch | LibloadingError(_)) => {
                Self::NO_DRIVER
            }
            Error::Io { .. } => "JournalFailed",
            _ => "LockRefused",
        };
        Self::new(reason, error)
    }
}
