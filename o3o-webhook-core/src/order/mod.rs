//! Every decision about a subject, as a plan. Pure, with the time and the jitter as parameters.
//!
//! [`plan::plan_next_action`] turns a [`snapshot::Snapshot`] into the next action, and [`outcome::apply_outcome`]
//! accounts for an invocation. Operator commands have plans of their own, in [`commands`].

mod cache;
pub(crate) mod commands;
pub(crate) mod entry;
mod epoch;
pub(crate) mod fingerprint;
pub(crate) mod format_1;
mod key_state;
pub(crate) mod keys;
pub(crate) mod outcome;
pub(crate) mod plan;
mod retry;
mod revisions;
pub(crate) mod rules;
pub(crate) mod schedule;
pub(crate) mod snapshot;
pub(crate) mod sort_key;
mod sorting;
pub(crate) mod state;
pub(crate) mod summary;
#[cfg(all(test, feature = "testing"))]
mod tests;
pub(crate) mod version;
