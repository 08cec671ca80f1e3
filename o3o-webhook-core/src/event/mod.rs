//! What O3O says happened.

pub(crate) mod completion;
pub(crate) mod delivery;
mod document;
mod file;
mod job;
mod json;
mod user;

pub use document::{Document, Saved};
pub use file::{Checksum, File, Link};
pub use job::{Job, JobError, Output};
pub use user::{User, Users};

use serde::Deserialize;

use crate::verify::secrets::Sender;
use json::{Field, Unreadable};

/// One callback's content.
///
/// Only what correctness needs is required of the body. Any other field that is absent or has an
/// unexpected type takes its empty value; [`Delivery::json`](crate::Delivery::json) has the original.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// `document.saved`: a new version exists.
    Saved(Saved),
    /// `document.closed`: everyone has left. Open the document under a new key next time.
    Closed(Document),
    /// `job.done`: a DocBuilder job has its outputs.
    JobDone(Job),
    /// `job.failed`: a DocBuilder job ended in an error.
    JobFailed(Job),
    /// An authentic event that this release does not know.
    Unknown(Unknown),
}

/// An event of a new kind. Its content is in [`Delivery::json`](crate::Delivery::json).
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unknown {
    /// Its name, such as `document.renamed`.
    pub name: String,
    /// The document key or job id, if the body has one in the usual place.
    pub subject: Option<String>,
}

impl Event {
    /// The name that `X-O3O-Event` has for it.
    pub fn name(&self) -> &str {
        match self {
            Self::Saved(_) => "document.saved",
            Self::Closed(_) => "document.closed",
            Self::JobDone(_) => "job.done",
            Self::JobFailed(_) => "job.failed",
            Self::Unknown(unknown) => &unknown.name,
        }
    }

    /// The document key or job id. Only an unknown event can lack one.
    pub fn subject(&self) -> Option<&str> {
        match self {
            Self::Saved(saved) => Some(&saved.key),
            Self::Closed(document) => Some(&document.key),
            Self::JobDone(job) | Self::JobFailed(job) => Some(&job.id),
            Self::Unknown(unknown) => unknown.subject.as_deref(),
        }
    }

    /// The document, if this is a save or a close.
    pub fn document(&self) -> Option<&Document> {
        match self {
            Self::Saved(saved) => Some(saved),
            Self::Closed(document) => Some(document),
            _ => None,
        }
    }

    /// The sender decides which shape is read, so one sender cannot pass off the other's event.
    pub(crate) fn parse(sender: Sender, body: &[u8]) -> Result<Self, Unreadable> {
        let text = std::str::from_utf8(body).map_err(|_| "the body is not UTF-8")?;
        match sender {
            Sender::Gate => document::parse(text),
            Sender::DocBuilder => parse_job_event(text),
        }
    }
}

fn parse_job_event(text: &str) -> Result<Event, Unreadable> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Body<'a> {
        #[serde(borrow)]
        event: Field<'a>,
        job: Field<'a>,
    }

    let body: Body = json::object(text)?;
    let name: String = body.event.required_text("event")?.into();
    let job = Job::parse(body.job);
    Ok(match name.as_str() {
        "job.done" => Event::JobDone(job?),
        "job.failed" => Event::JobFailed(job?),
        _ => Event::Unknown(Unknown { name, subject: job.ok().map(|job| job.id) }),
    })
}
