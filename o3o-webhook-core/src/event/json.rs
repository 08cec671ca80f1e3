//! Reads a body field by field, so that one odd optional field cannot cost a save.

use std::borrow::Cow;

use jiff::{Timestamp, civil, tz};
use serde::Deserialize;
use serde_json::value::RawValue;

/// Why a body is not an event. It never quotes a value, which might be a signed link.
pub(crate) type Unreadable = Cow<'static, str>;

pub(super) fn object<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, Unreadable> {
    // serde would also fill a struct from an array.
    if !text.trim_start().starts_with('{') {
        return Err("the body is not a JSON object".into());
    }
    serde_json::from_str(text).map_err(|error| format!("the body is not valid JSON: {error}").into())
}

/// A field that is not yet read. `null` and absence are the same.
#[derive(Default, Clone, Copy, Deserialize)]
#[serde(transparent)]
pub(super) struct Field<'a>(#[serde(borrow)] pub(super) Option<&'a RawValue>);

impl<'a> Field<'a> {
    pub(super) fn get<T: Deserialize<'a>>(self) -> Option<T> {
        serde_json::from_str(self.0?.get()).ok()
    }

    /// Most strings have no escape, and are then already what they look like.
    pub(super) fn string(self) -> Option<Cow<'a, str>> {
        let quoted = self.0?.get().strip_prefix('"')?.strip_suffix('"')?;
        if quoted.as_bytes().contains(&b'\\') { self.get().map(Cow::Owned) } else { Some(quoted.into()) }
    }

    pub(super) fn text(self) -> String {
        self.string().unwrap_or_default().into()
    }

    pub(super) fn is_true(self) -> bool {
        self.0.is_some_and(|raw| raw.get() == "true")
    }

    pub(super) fn required_text(self, name: &str) -> Result<Cow<'a, str>, Unreadable> {
        self.string().ok_or_else(|| missing(name, "a string"))
    }

    pub(super) fn required_number(self, name: &str) -> Result<u64, Unreadable> {
        self.get().ok_or_else(|| missing(name, "a whole number"))
    }

    pub(super) fn object<T: Deserialize<'a>>(self) -> Option<T> {
        object(self.0?.get()).ok()
    }

    pub(super) fn items(self) -> impl Iterator<Item = Self> {
        self.get::<Vec<Self>>().into_iter().flatten()
    }

    /// The items that are objects: in one pass, unless some are not.
    pub(super) fn objects<T: Deserialize<'a>>(self) -> impl Iterator<Item = T> {
        self.get().unwrap_or_else(|| self.items().filter_map(Self::object).collect::<Vec<T>>()).into_iter()
    }

    /// O3O's times are UTC, so one without an offset is not ambiguous.
    pub(super) fn time(self) -> Option<Timestamp> {
        let text = self.string()?;
        text.parse().ok().or_else(|| tz::Offset::UTC.to_timestamp(text.parse::<civil::DateTime>().ok()?).ok())
    }

    /// An id that the host application chose, and may have given as a number.
    pub(super) fn id(self) -> String {
        self.string().or_else(|| Some(self.get::<serde_json::Number>()?.to_string().into())).unwrap_or_default().into()
    }
}

pub(super) fn missing(name: &str, kind: &str) -> Unreadable {
    format!("`{name}` is missing or is not {kind}").into()
}
