//! How a download or a job lookup fails.

use std::error::Error;
use std::time::Duration;
use std::{fmt, io};

use http::StatusCode;

use crate::engine::handler_error::Permanent;
use crate::event::Checksum;

/// A request to O3O failed. With `?` in a handler, it is retried unless it [is permanent](Self::is_permanent).
///
/// Its text never has a link's query or a credential.
#[derive(Debug)]
#[non_exhaustive]
pub enum FetchError {
    /// The link is under neither base URL, so it was not fetched. It is retried, which lets a
    /// corrected setting take effect.
    ForeignLink(crate::event::Link),
    /// A job output needs credentials, and the downloader has none.
    NoCredentials,
    /// The event has no file: a close at version 0, or an output without link, size or checksum.
    NoFile,
    /// The file is larger than the cap on memory, so it was not fetched.
    OverCap {
        /// The size that the event declares.
        size: u64,
        /// The cap.
        cap: usize,
    },
    /// Connecting failed, or the connection broke.
    Network(Box<dyn Error + Send + Sync>),
    /// Nothing arrived for this long.
    Stalled(Duration),
    /// The answer was not 200. That includes a redirect, which is never followed.
    #[non_exhaustive]
    Refused {
        /// The answer's status.
        status: StatusCode,
        /// `error.code` of O3O's body, such as `link_expired`.
        code: Option<String>,
        /// `error.message`.
        message: Option<String>,
        /// `error.detail.reason`, such as `no_keys_configured`.
        reason: Option<String>,
        /// `error.request_id`, to look for in O3O's log.
        request_id: Option<String>,
    },
    /// No request was sent, because an earlier 429 asked this process to wait. This much of the wait is left.
    RateLimited(Duration),
    /// The answer was 200, but not what was asked for.
    Unreadable(String),
    /// The file ended early.
    TooShort {
        /// The size that the event declares.
        expected: u64,
        /// What arrived.
        received: u64,
    },
    /// The file went on past its declared size.
    TooLong {
        /// The size that the event declares.
        expected: u64,
    },
    /// The file has the right size and other content.
    WrongChecksum {
        /// The digest that the event declares.
        expected: Checksum,
        /// The digest of what arrived.
        received: Checksum,
    },
    /// The destination could not be written.
    Write(io::Error),
}

impl FetchError {
    /// Whether the file is gone for good (any 410, as for `link_expired` and `gone`), absent or over the cap.
    ///
    /// Even a 401 or 404 is worth retrying: a key can be corrected, and a proxy says 404 during a deploy.
    pub fn is_permanent(&self) -> bool {
        matches!(self, Self::NoFile | Self::OverCap { .. } | Self::Refused { status: StatusCode::GONE, .. })
    }

    pub(super) fn from_answer(status: StatusCode, body: &[u8]) -> Self {
        let body: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
        let text = |path| body.pointer(path)?.as_str().map(crate::base::error_text::scrub);
        Self::Refused {
            status,
            code: text("/error/code"),
            message: text("/error/message"),
            reason: text("/error/detail/reason"),
            request_id: text("/error/request_id"),
        }
    }
}

impl fmt::Display for FetchError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ForeignLink(link) => {
                write!(f, "{link:?} is not under O3O's base URL: if it is O3O's, set public_base")
            }
            Self::NoCredentials => {
                f.write_str("a job output needs DocBuilder credentials, and the downloader has none")
            }
            Self::NoFile => f.write_str("the event has no link, size and sha256 to download from"),
            Self::OverCap { size, cap } => write!(f, "the file has {size} bytes, over the cap of {cap}"),
            Self::Network(_) => f.write_str("the connection failed"),
            Self::Stalled(limit) => write!(f, "the server sent nothing for {limit:?}"),
            Self::Refused { status, .. } if status.is_redirection() => {
                write!(f, "O3O answered {status}, and redirects are not followed: check the base URL")
            }
            Self::Refused { status, code, message, reason, request_id } => {
                write!(f, "O3O answered {status}")?;
                [code, reason, message, request_id].into_iter().flatten().try_for_each(|part| write!(f, ", {part:?}"))
            }
            Self::RateLimited(left) => {
                write!(f, "O3O's rate limit was reached, and it asked for no request for another {left:.0?}")
            }
            Self::Unreadable(why) => write!(f, "the answer is unreadable: {why}"),
            Self::TooShort { expected, received } => {
                write!(f, "the file was cut short at {received} of {expected} bytes")
            }
            Self::TooLong { expected } => write!(f, "the file is longer than the declared {expected} bytes"),
            Self::WrongChecksum { expected, received } => write!(f, "the file's sha256 is {received}, not {expected}"),
            Self::Write(_) => f.write_str("the file could not be written"),
        }
    }
}

impl Error for FetchError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::Network(error) => Some(&**error),
            Self::Write(error) => Some(error),
            _ => self.is_permanent().then_some(&Permanent),
        }
    }
}
