//! The contract of [`Store`], as cases that any implementation can be put through.

/// Fails the case unless the two values are equal.
macro_rules! expect {
    ($found:expr, $expected:expr, $what:literal) => {{
        let (found, expected) = ($found, $expected);
        if found != expected {
            return Err(format!("{}: found {found:?}, expected {expected:?}", $what).into());
        }
    }};
}

mod entries;
mod fixture;
mod leases;
mod marks;
mod schedules;

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::store::Store;
use fixture::{CASE_TIMEOUT, CaseResult, Complete, Fixture};

type Case = (&'static str, fn(Fixture) -> BoxFuture<'static, CaseResult>);

macro_rules! cases {
    ($($module:ident::$case:ident,)*) => { &[$((stringify!($case), |fixture| Box::pin($module::$case(fixture))),)*] };
}

const CASES: &[Case] = cases![
    leases::grants_one_of_many_concurrent_requests,
    leases::loses_no_update_among_concurrent_commits,
    leases::expires_lease_unless_renewed,
    leases::rejects_commit_after_takeover,
    leases::grants_released_subject_to_its_waiter,
    leases::applies_repeated_commit_once,
    entries::separates_unusual_and_long_keys,
    entries::separates_namespaces,
    entries::inserts_duplicate_once,
    entries::lists_ranges_in_both_directions,
    entries::bounds_pages_by_count_and_bytes,
    entries::scans_every_entry_once,
    entries::counts_entries_by_state,
    entries::prunes_only_idle_subjects,
    schedules::lists_due_subjects_by_queue_and_time,
    schedules::keeps_subject_due_for_entry_inserted_during_lease,
    schedules::limits_due_subjects_for_each_tenant,
    schedules::filters_due_subjects_by_route,
    marks::marks_first_new_entry_with_lease,
    marks::inserts_entry_even_if_lease_is_rejected,
    marks::reports_mark_to_successors_until_commit,
];

const COMPLETION_CASES: &[Case] = cases![
    marks::accepts_completion_token_once,
    marks::reports_completion_to_successor,
    marks::rejects_completion_after_commit_or_takeover,
];

/// The cases that a store failed, each with what went wrong.
#[derive(Clone, PartialEq, Eq)]
pub struct StoreFaults(pub Vec<(&'static str, String)>);

/// Checks a [`Store`] against its contract. It takes a few seconds, as leases have to run out.
///
/// `open` must give a new handle to the same data each time, as another process would have: the cases race
/// through several, each case in a random namespace. Durability is beyond it: test that by killing a process.
///
/// If the store [supports completions](Store::supports_completions), `complete` must commit a completion token as an
/// application would, and return whether it was accepted. Otherwise it is not called.
///
/// ```no_run
/// # async fn example() {
/// use o3o_webhook_core::{MemoryStore, testing::check_store};
///
/// let store = std::sync::Arc::new(MemoryStore::new());
/// check_store(async || store.clone(), async |_token| false).await.unwrap();
/// # }
/// ```
pub async fn check_store<S: Store, F: Future<Output = S>, C: Future<Output = bool> + Send + 'static>(
    mut open: impl FnMut() -> F,
    complete: impl FnOnce(String) -> C + Clone + Send + Sync + 'static,
) -> Result<(), StoreFaults> {
    let complete: Complete = Arc::new(move |token| complete.clone()(token).boxed());
    let (mut faults, mut handles) = (Vec::new(), Vec::<Arc<dyn Store>>::new());
    for _ in 0..3 {
        handles.push(Arc::new(open().await));
    }
    for &(name, case) in CASES.iter().chain(COMPLETION_CASES.iter().filter(|_| handles[0].supports_completions())) {
        let task =
            tokio::spawn(tokio::time::timeout(CASE_TIMEOUT, case(Fixture::new(handles.clone(), complete.clone()))));
        if let Err(fault) = async { task.await?? }.await {
            faults.push((name, crate::base::error_text::describe(&*fault)));
        }
    }
    if faults.is_empty() { Ok(()) } else { Err(StoreFaults(faults)) }
}

impl fmt::Display for StoreFaults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(case, fault)| write!(f, "\n{case}: {fault}"))
    }
}

/// As `Display`, since this is what `unwrap` prints.
impl fmt::Debug for StoreFaults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for StoreFaults {}
