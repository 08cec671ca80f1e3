//! The gate's events.

use std::ops::Deref;

use jiff::Timestamp;
use serde::Deserialize;

use super::json::{self, Field, Unreadable, missing};
use super::user::{User, UserFields, Users};
use super::{Event, File, Unknown};

/// An embedded document, as a save or a close describes it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Document {
    /// The `document.key` of the editor config. It can hold any character: escape it in paths.
    pub key: String,
    /// Counts saves from 1. A close names the last one, or 0 if there was none.
    pub version: u64,
    /// The extension, such as `docx`.
    pub file_type: String,
    /// The display name.
    pub title: String,
    /// Who had the document open.
    pub users: Users,
    /// Whose session caused the save. A close and a recovered save name nobody.
    pub saved_by: Option<User>,
    /// Whether the server saved of its own accord.
    pub autosave: bool,
    /// O3O's `final`: this save was made as the last person left. It is true for a recovered save.
    pub is_final: bool,
    /// Whether somebody changed the content since the save before.
    ///
    /// Do not skip a save because this is `false`: the save before may have been late, and dropped.
    pub modified_by_user: bool,
    /// When O3O sent the event.
    pub timestamp: Timestamp,
    pub(crate) file: Option<File>,
}

impl Document {
    /// The content of [`version`](Self::version). There is none at version 0.
    pub fn file(&self) -> Option<&File> {
        self.file.as_ref()
    }
}

/// A [`Document`] that is certain to have a file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Saved(Document);

impl Saved {
    pub(crate) fn new(document: Document) -> Option<Self> {
        document.file.is_some().then_some(Self(document))
    }

    /// The content of this version.
    pub fn file(&self) -> &File {
        self.0.file().expect("`new` admits only a document with a file")
    }
}

impl Deref for Saved {
    type Target = Document;

    fn deref(&self) -> &Document {
        &self.0
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Body<'a> {
    #[serde(borrow)]
    status: Field<'a>,
    key: Field<'a>,
    version: Field<'a>,
    url: Field<'a>,
    file_type: Field<'a>,
    title: Field<'a>,
    size: Field<'a>,
    sha256: Field<'a>,
    users: Field<'a>,
    saved_by: Field<'a>,
    autosave: Field<'a>,
    r#final: Field<'a>,
    modified_by_user: Field<'a>,
    timestamp: Field<'a>,
}

pub(super) fn parse(text: &str) -> Result<Event, Unreadable> {
    let body: Body = json::object(text)?;
    Ok(match &*body.status.required_text("status")? {
        "saved" => Event::Saved(Saved::new(body.document()?).ok_or("`version` is 0, but saves count from 1")?),
        "closed" => Event::Closed(body.document()?),
        status => Event::Unknown(Unknown { name: format!("document.{status}"), subject: body.key.get() }),
    })
}

impl Body<'_> {
    fn document(&self) -> Result<Document, Unreadable> {
        let version = self.version.required_number("version")?;
        Ok(Document {
            key: self.key.required_text("key")?.into(),
            version,
            timestamp: self.timestamp.time().ok_or_else(|| missing("timestamp", "an ISO 8601 time"))?,
            file: (version > 0).then(|| File::parse(self.url, self.size, self.sha256)).transpose()?,
            file_type: self.file_type.text(),
            title: self.title.text(),
            users: Users::new(self.users),
            saved_by: self.saved_by.object().map(UserFields::user),
            autosave: self.autosave.is_true(),
            is_final: self.r#final.is_true(),
            modified_by_user: self.modified_by_user.is_true(),
        })
    }
}
