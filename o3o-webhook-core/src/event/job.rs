//! DocBuilder's events.

use jiff::Timestamp;
use serde::Deserialize;

use super::File;
use super::json::{Field, Unreadable, missing};

/// A DocBuilder job.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Job {
    /// The id that DocBuilder gave the job.
    pub id: String,
    /// What was asked for, such as `convert`.
    pub kind: String,
    /// Where it stands, such as `done`.
    pub status: String,
    /// When it was submitted.
    pub created_at: Option<Timestamp>,
    /// When work on it began.
    pub started_at: Option<Timestamp>,
    /// When it ended.
    pub finished_at: Option<Timestamp>,
    /// When DocBuilder drops its results.
    pub expires_at: Option<Timestamp>,
    /// The files that it made.
    pub outputs: Vec<Output>,
    /// Why it failed.
    pub error: Option<JobError>,
}

/// One file made by a [`Job`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// DocBuilder's id for the file.
    pub file_id: String,
    /// A suggested name. It can hold any character: escape it in paths.
    pub filename: String,
    /// Such as `pdf`.
    pub format: String,
    /// The media type.
    pub content_type: String,
    /// The page count, where the format has one.
    pub pages: Option<u64>,
    /// When the link stops working.
    pub expires_at: Option<Timestamp>,
    file: Option<File>,
}

impl Output {
    /// The link, size and checksum, unless the callback lacks one of them.
    pub fn file(&self) -> Option<&File> {
        self.file.as_ref()
    }

    fn parse(field: Field<'_>) -> Self {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Fields<'a> {
            #[serde(borrow)]
            file_id: Field<'a>,
            url: Field<'a>,
            filename: Field<'a>,
            format: Field<'a>,
            content_type: Field<'a>,
            size: Field<'a>,
            sha256: Field<'a>,
            pages: Field<'a>,
            expires_at: Field<'a>,
        }

        let output: Fields = field.object().unwrap_or_default();
        Self {
            file_id: output.file_id.text(),
            filename: output.filename.text(),
            format: output.format.text(),
            content_type: output.content_type.text(),
            pages: output.pages.get(),
            expires_at: output.expires_at.time(),
            file: File::parse(output.url, output.size, output.sha256).ok(),
        }
    }
}

/// Why a [`Job`] failed.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobError {
    /// A name for programs.
    pub code: String,
    /// A sentence for people.
    pub message: String,
}

/// The message may quote the signed URL of the job's source.
impl std::fmt::Debug for JobError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let message = crate::base::error_text::scrub(&self.message);
        f.debug_struct("JobError").field("code", &self.code).field("message", &message).finish()
    }
}

impl JobError {
    fn parse(field: Field<'_>) -> Option<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Fields<'a> {
            #[serde(borrow)]
            code: Field<'a>,
            message: Field<'a>,
        }

        // O3O does not document this field's shape, so plain text is taken as the message.
        match field.object::<Fields>() {
            Some(error) => Some(Self { code: error.code.text(), message: error.message.text() }),
            None => Some(Self { code: String::new(), message: field.get()? }),
        }
    }
}

impl Job {
    pub(super) fn parse(field: Field<'_>) -> Result<Self, Unreadable> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Fields<'a> {
            #[serde(borrow)]
            id: Field<'a>,
            kind: Field<'a>,
            status: Field<'a>,
            created_at: Field<'a>,
            started_at: Field<'a>,
            finished_at: Field<'a>,
            expires_at: Field<'a>,
            outputs: Field<'a>,
            error: Field<'a>,
        }

        let job: Fields = field.object().ok_or_else(|| missing("job", "an object"))?;
        Ok(Self {
            id: job.id.required_text("job.id")?.into(),
            kind: job.kind.text(),
            status: job.status.text(),
            created_at: job.created_at.time(),
            started_at: job.started_at.time(),
            finished_at: job.finished_at.time(),
            expires_at: job.expires_at.time(),
            outputs: job.outputs.items().map(Output::parse).collect(),
            error: JobError::parse(job.error),
        })
    }
}
