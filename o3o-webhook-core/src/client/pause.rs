//! Keeps the whole process quiet for as long as a 429 asks, since O3O's rate limit is for the whole instance.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use http::{HeaderMap, Uri, header};
use jiff::Timestamp;
use parking_lot::Mutex;

/// A wait of zero must not become a busy loop.
const SHORTEST: Duration = Duration::from_secs(1);
/// One wrong header must not outlast a job's result, which can be gone in 15 minutes.
const LONGEST: Duration = Duration::from_secs(300);

static PAUSED_UNTIL: Mutex<BTreeMap<Service, Instant>> = Mutex::new(BTreeMap::new());

/// The gate and DocBuilder may share an address, and a limit on jobs must not hold up saves.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Service {
    address: String,
    is_docbuilder: bool,
}

impl Service {
    pub(super) fn new(uri: &Uri, is_docbuilder: bool) -> Self {
        Self { address: uri.authority().map(ToString::to_string).unwrap_or_default(), is_docbuilder }
    }

    pub(super) fn pause(&self, wait: Duration) {
        let (now, mut paused) = (Instant::now(), PAUSED_UNTIL.lock());
        paused.retain(|_, until| *until > now);
        let until = paused.entry(self.clone()).or_insert(now);
        *until = (now + wait).max(*until);
    }

    pub(super) fn pause_left(&self) -> Option<Duration> {
        PAUSED_UNTIL.lock().get(self)?.checked_duration_since(Instant::now())
    }
}

/// Reads `Retry-After`, as seconds or as a date.
pub(super) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text(name)?).ok();
    let wait = match text(header::RETRY_AFTER)?.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => {
            // By the server's own clock, which may differ from ours.
            let now = date(header::DATE).unwrap_or_else(Timestamp::now);
            date(header::RETRY_AFTER)?.duration_since(now).try_into().unwrap_or_default()
        }
    };
    Some(wait.clamp(SHORTEST, LONGEST))
}
