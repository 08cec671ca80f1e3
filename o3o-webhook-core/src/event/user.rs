//! The people that an event names.

use std::fmt;
use std::ops::Deref;
use std::sync::OnceLock;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::json::Field;

/// A person in the editor.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct User {
    /// The id from the editor config.
    pub id: String,
    /// The display name.
    pub name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct UserFields<'a> {
    #[serde(borrow)]
    id: Field<'a>,
    name: Field<'a>,
}

impl UserFields<'_> {
    pub(super) fn user(self) -> User {
        User { id: self.id.id(), name: self.name.text() }
    }
}

/// A list of [`User`]s, which acts as a slice. It is parsed on first use, as it can be most of a body.
#[derive(Clone)]
pub struct Users {
    json: Option<Box<RawValue>>,
    parsed: OnceLock<Vec<User>>,
}

impl Users {
    pub(super) fn new(field: Field<'_>) -> Self {
        Self { json: field.0.map(ToOwned::to_owned), parsed: OnceLock::new() }
    }
}

impl Deref for Users {
    type Target = [User];

    fn deref(&self) -> &[User] {
        self.parsed.get_or_init(|| Field(self.json.as_deref()).objects().map(UserFields::user).collect())
    }
}

impl<'a> IntoIterator for &'a Users {
    type Item = &'a User;
    type IntoIter = std::slice::Iter<'a, User>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl PartialEq for Users {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Users {}

impl fmt::Debug for Users {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
