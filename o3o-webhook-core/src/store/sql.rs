//! Conversions between the contract's types and SQL's signed integers.

use jiff::Timestamp;

use crate::order::schedule::{Queue, Schedule};
use crate::order::sort_key::SortKey;

/// [`SortKey::DEAD`], for interpolation into SQL.
pub(super) const DEAD: i64 = SortKey::DEAD.0;

pub(super) fn to_integer(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

pub(super) fn to_timestamp(milliseconds: i64) -> Timestamp {
    Timestamp::from_millisecond(milliseconds).unwrap_or_default()
}

/// Reads the columns `queue` and `scheduled_at`.
pub(super) fn to_schedule(queue: i16, scheduled_at: Option<i64>) -> Option<Schedule> {
    let queue = if queue == Queue::Retry as i16 { Queue::Retry } else { Queue::New };
    Some(Schedule { queue, scheduled_at: to_timestamp(scheduled_at?) })
}

/// Returns the values of the columns `queue` and `scheduled_at`.
pub(super) fn to_columns(schedule: Option<Schedule>) -> (i16, Option<i64>) {
    schedule.map_or((0, None), |schedule| (schedule.queue as i16, Some(schedule.scheduled_at.as_millisecond())))
}
