//! The keys of a managed document: which one is given out, when it is retired, and whose saves are content.

use std::fmt;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::base::clock;
use crate::event::Checksum;
use crate::event::delivery::Delivery;
use crate::verify::secrets::Sender;

const PREFIX: &str = "o3o-";
/// O3O sends `closed` when nobody has had the document open for this long.
const QUIET: Duration = Duration::from_secs(30);
/// A retry that O3O dates anew looks up to this much later than it is.
const RESTAMP: Duration = Duration::from_secs(90);
/// Dates and signatures are in whole seconds. In doubt a key stays, which never costs an edit.
const ROUNDING: Duration = Duration::from_secs(2);

/// The part of a key that tells it from the document's others.
pub(crate) type Session = [u8; 8];

/// A key that the library has issued. It names its document, so an event finds its subject with no look-up.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Key {
    pub(crate) document: [u8; 12],
    pub(crate) session: Session,
}

impl Key {
    pub(crate) fn of(delivery: &Delivery) -> Option<Self> {
        Self::parse(delivery.event().subject().filter(|_| delivery.sender() == Sender::Gate)?)
    }

    /// The check digits keep a key that an application chose from passing for one of ours.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (document, rest) = text.strip_prefix(PREFIX)?.split_once('-')?;
        let document = const_hex::decode_to_array(document).ok()?;
        let key = Self { document, session: const_hex::decode_to_array(rest.get(..16)?).ok()? };
        (key.to_string() == text).then_some(key)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let check: [u8; 2] = Checksum::of_parts(&[&self.document, &self.session]).short();
        let [document, session, check] = [&self.document[..], &self.session, &check].map(const_hex::encode);
        write!(f, "{PREFIX}{document}-{session}{check}")
    }
}

/// What is known of one document's keys. The field order is part of the stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Keys {
    /// The application's name for the document.
    pub(crate) id: String,
    latest: Latest,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Latest {
    /// No key was issued, or the content has been replaced since.
    None,
    /// The application is replacing the content, or died while it did.
    Replacing,
    /// With the Unix millisecond at which it was last given out.
    Open(Session, i64),
    /// Retired by the `closed` of this version.
    Closed(Session, u64),
}

/// What an event of a session means for its document's keys.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum KeysUpdate {
    /// A save under the retired latest key shows that it is in use again.
    Revive(Session),
    /// A handled `closed` retires the key, unless that was issued again after the session `ended`.
    Close { session: Session, version: u64, ended: Timestamp },
    /// A forced save of an older session has replaced the content, which the latest session would overwrite.
    Force(Session),
}

/// What `open` is to do.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Opening {
    Use(Session),
    WaitForClose,
    WaitForReplacement,
}

/// A save or `closed` that is in the inbox.
pub(crate) struct Pending {
    pub(crate) session: Session,
    pub(crate) version: u64,
    pub(crate) is_closed: bool,
}

impl Keys {
    pub(crate) fn new(id: &str) -> Self {
        Self { id: id.to_owned(), latest: Latest::None }
    }

    /// Whether a session may be running, so that this must outlive any time without events.
    pub(crate) fn is_open(&self) -> bool {
        matches!(self.latest, Latest::Open(..))
    }

    /// `can_wait` is whether the caller would still wait for a `closed`.
    pub(crate) fn open(&mut self, pending: &[Pending], can_wait: bool, fresh: Session, now: Timestamp) -> Opening {
        let (session, given) = match self.latest {
            Latest::Replacing => return Opening::WaitForReplacement,
            Latest::Open(session, _) if can_wait && pending.iter().any(|it| it.session == session && it.is_closed) => {
                return Opening::WaitForClose;
            }
            Latest::Open(session, given) => (session, given),
            // An old tab has gone on, and a new key would open content without its work.
            Latest::Closed(session, version)
                if pending.iter().any(|it| it.session == session && it.version > version) =>
            {
                (session, i64::MIN)
            }
            Latest::Closed(..) | Latest::None => (fresh, i64::MIN),
        };
        self.latest = Latest::Open(session, given.max(now.as_millisecond()));
        Opening::Use(session)
    }

    /// Whether no newer key was issued and the content was not replaced.
    pub(crate) fn is_latest(&self, session: Session) -> bool {
        matches!(self.latest, Latest::Open(latest, _) | Latest::Closed(latest, _) if latest == session)
    }

    pub(crate) fn is_retired(&self, session: Session) -> bool {
        matches!(self.latest, Latest::Closed(latest, _) if latest == session)
    }

    pub(crate) fn apply_update(&mut self, update: KeysUpdate) {
        let is_over = |given, ended| given < clock::before(ended, ROUNDING).as_millisecond();
        self.latest = match (update, self.latest) {
            (KeysUpdate::Revive(session), _) if self.is_retired(session) => Latest::Open(session, i64::MIN),
            (KeysUpdate::Close { session, version, ended }, Latest::Open(latest, given))
                if latest == session && is_over(given, ended) =>
            {
                Latest::Closed(session, version)
            }
            (KeysUpdate::Force(session), _) if !self.is_latest(session) => Latest::None,
            (_, latest) => latest,
        };
    }

    pub(crate) fn begin_replacing(&mut self) {
        self.latest = Latest::Replacing;
    }

    pub(crate) fn end_replacing(&mut self) {
        if self.latest == Latest::Replacing {
            self.latest = Latest::None;
        }
    }
}

/// When the last person left, by our clock. The dates are O3O's, and so is `signed_at`, which is when it
/// sent the `closed` that we `received_at`.
pub(crate) fn session_end(
    closed: Timestamp,
    final_save: Option<Timestamp>,
    signed_at: Option<Timestamp>,
    received_at: Timestamp,
) -> Timestamp {
    let signed_at = signed_at.unwrap_or(received_at);
    let by_close = clock::before(closed.min(signed_at), QUIET);
    // A final save from long before belongs to an earlier session, which was reopened and left unchanged.
    let end = final_save.map_or(by_close, |save| save.clamp(clock::before(by_close, RESTAMP), by_close));
    let offset: SignedDuration = received_at.duration_since(signed_at);
    end.checked_add(offset).unwrap_or(end)
}
