//! Whether the requests for one key could have come from another history. It knows only O3O's behaviour.
//!
//! A history assigns each event to an epoch. It sends the same requests as the true one if:
//!
//! - the epochs follow each other in time, as a restart of O3O ends all retries, and any request may be lost;
//! - within an epoch, a version has one file, and events are made in the order of their versions, a `closed` last;
//! - an event was made at most [`MAX_RETRY_AGE`] before each of its timestamps, and not after any.
//!
//! One more restart explains any requests, so a history with one does not count. A key is *ambiguous* if an event, when
//! it arrives, also fits another of the epochs that have arrived.

use std::cmp::Ordering::{Equal, Greater, Less};
use std::collections::BTreeMap;

/// The most that a busy gate delays a retry beyond its schedule, in seconds.
pub const MAX_RETRY_LAG: u64 = 15;
/// Two timeouts of 10 s, the delays of 10 s and 60 s, and two lags.
const MAX_RETRY_AGE: i64 = 2 * 10 + 10 + 60 + 2 * MAX_RETRY_LAG as i64;

/// A save or a `closed`, as its requests show it.
#[derive(Debug, Clone, Copy)]
struct Event {
    /// The version, and whether it is a `closed`.
    order: (u64, bool),
    /// The true epoch. With the version, it identifies the file.
    epoch: u8,
    first_timestamp: i64,
    last_timestamp: i64,
}

#[derive(Default)]
pub struct Requests {
    /// By the number that stands for the delivery id.
    events: BTreeMap<usize, Event>,
    /// The arguments of each `add_request`.
    log: Vec<(usize, u8, (u64, bool), i64)>,
    pub is_ambiguous: bool,
}

impl Requests {
    pub fn add_request(&mut self, number: usize, epoch: u8, order: (u64, bool), timestamp: i64) {
        self.log.push((number, epoch, order, timestamp));
        let new = Event { order, epoch, first_timestamp: timestamp, last_timestamp: timestamp };
        if !self.events.contains_key(&number) {
            assert!(
                self.fits_epoch(new, epoch),
                "the true history contradicts the model: {new:?} in {:?}",
                self.events
            );
            self.is_ambiguous |=
                self.events.values().any(|other| other.epoch != epoch && self.fits_epoch(new, other.epoch));
        }
        let event = self.events.entry(number).or_insert(new);
        event.first_timestamp = event.first_timestamp.min(timestamp);
        event.last_timestamp = event.last_timestamp.max(timestamp);
    }

    /// Whether the key would be ambiguous if the events that `is_ignored` matches had been lost.
    pub fn is_ambiguous_without(&self, is_ignored: impl Fn(usize) -> bool) -> bool {
        let mut requests = Self::default();
        for &(number, epoch, order, timestamp) in self.log.iter().filter(|request| !is_ignored(request.0)) {
            requests.add_request(number, epoch, order, timestamp);
        }
        requests.is_ambiguous
    }

    fn fits_epoch(&self, event: Event, epoch: u8) -> bool {
        let can_precede =
            |lower: &Event, higher: &Event| lower.last_timestamp - MAX_RETRY_AGE <= higher.first_timestamp;
        self.events.values().all(|other| match (other.epoch.cmp(&epoch), other.order.cmp(&event.order)) {
            (Less, _) => other.last_timestamp < event.first_timestamp,
            (Greater, _) => event.last_timestamp < other.first_timestamp,
            _ if other.order.0 == event.order.0 && event.order.0 > 0 && other.epoch != event.epoch => false,
            (_, Less) => can_precede(other, &event),
            (_, Greater) => can_precede(&event, other),
            (_, Equal) => true,
        })
    }
}

#[test]
fn is_ambiguous_only_if_event_fits_another_epoch() {
    // The epoch, version and timestamp of each save, in order of arrival.
    let table: [(&[_], bool); 7] = [
        (&[(0, 3, 10), (0, 2, 80)], false),
        (&[(0, 1, 0), (0, 2, 10), (1, 1, 20)], false),
        (&[(0, 3, 10), (1, 2, 130)], true),
        (&[(0, 3, 10), (1, 2, 131)], false),
        (&[(0, 1, 0), (1, 2, 900)], true),
        (&[(0, 1, 0), (1, 1, 30), (0, 2, 10)], true),
        (&[(0, 1, 0), (0, 3, 12), (1, 1, 30), (0, 2, 10)], false),
    ];
    for (saves, expected) in table {
        let mut requests = Requests::default();
        for (number, &(epoch, version, timestamp)) in saves.iter().enumerate() {
            requests.add_request(number, epoch, (version, false), timestamp);
        }
        assert_eq!(requests.is_ambiguous, expected, "{saves:?}");
    }
}
