//! A subject's state as format 1 stored it.

use serde::Deserialize;

use super::epoch::Epoch;
use super::fingerprint::HandledEvents;
use super::key_state::{KeyState, LastHandled};
use super::state::State;
use super::version::ContentVersion;

#[derive(Deserialize)]
pub(crate) struct Format1State {
    version: u64,
    sha256: Option<[u8; 32]>,
    is_closed: bool,
    timestamp: Option<i128>,
    handled_events: HandledEvents,
}

/// Its epoch is 0, so revisions continue from the versions that applications have stored.
impl From<Format1State> for State {
    fn from(Format1State { version, sha256, is_closed, timestamp, handled_events }: Format1State) -> Self {
        let file = sha256.unwrap_or_default().as_chunks().0[0];
        let epoch = timestamp.map(|timestamp| Epoch::from_format_1(version, file, timestamp));
        let (version, timestamp) = (ContentVersion { epoch: 0, version }, timestamp.unwrap_or_default());
        let last_handled = LastHandled { version, timestamp, is_closed, final_save_at: None };
        Self {
            keys: vec![(None, KeyState { last_handled, epoch, handled_events, ..KeyState::default() })],
            ..Self::default()
        }
    }
}
