//! Why a request or a row got no result.

use std::time::Duration;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    BadInput(String),
    #[error("{0}")]
    TooLarge(String),
    /// The input is within the limits, but this process's memory cap is too low for it.
    #[error("{0}")]
    OverCap(String),
    #[error("{0}")]
    NotFound(String),
    #[error("the server is too busy to answer in time")]
    Overloaded { retry_after: Duration },
    /// The text names the limit on work in progress that has been reached.
    #[error("the server is too busy: {0}")]
    Full(&'static str),
    #[error("the model is loading")]
    Loading,
    #[error("{0}")]
    Internal(String),
}

impl Failure {
    pub fn bad_input(cause: impl ToString) -> Self {
        Self::BadInput(cause.to_string())
    }

    pub fn internal(cause: impl ToString) -> Self {
        Self::Internal(cause.to_string())
    }

    /// Says which of a request's items the failure is about.
    pub fn of_item(self, index: usize) -> Self {
        let located = |cause| format!("item {index}: {cause}");
        match self {
            Self::BadInput(cause) => Self::BadInput(located(cause)),
            Self::TooLarge(cause) => Self::TooLarge(located(cause)),
            Self::OverCap(cause) => Self::OverCap(located(cause)),
            other => other,
        }
    }

    /// Returns how long the client should wait, in whole seconds as `Retry-After` has it.
    pub fn retry_after(&self) -> Option<u64> {
        match self {
            Self::Overloaded { retry_after } => Some(retry_after.as_secs() + 1),
            Self::Full(_) | Self::Loading => Some(1),
            _ => None,
        }
    }
}

/// Returns [`Failure::BadInput`] with the message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::failure::Failure::BadInput(format!($($message)+)));
        }
    };
}
pub(crate) use require;
