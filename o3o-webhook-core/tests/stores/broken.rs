//! Stores with one deliberate fault each, which the suite must catch.

use std::sync::Arc;
use std::time::Duration;

use o3o_webhook_core::store::*;
use o3o_webhook_core::{Timestamp, testing};

use crate::operations::{Intercepted, Middleware, Operation, Output};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    GrantsHeldLeases,
    LeasesNeverExpire,
    IgnoresToken,
    IgnoresWaiters,
    TruncatesKeysAtNul,
    InsertsDuplicates,
    CountsWrongNamespace,
    PagesOverlap,
    IgnoresByteLimit,
    PrunesRecentState,
    IgnoresDueTimes,
    IgnoresTenants,
    IgnoresRoutes,
    ForgetsMark,
    SharesNoData,
    IgnoresCompletion,
    ForgetsCompletion,
}

#[derive(Debug)]
struct FaultyStore(Arc<MemoryStore>, Option<Fault>);

#[async_trait]
impl Middleware for FaultyStore {
    async fn handle_operation(self: Arc<Self>, mut operation: Operation) -> Result<Output, StoreError> {
        use Operation::*;
        let Some(fault) = self.1 else { return operation.apply_to(&self.0).await };
        match (fault, &mut operation) {
            (Fault::GrantsHeldLeases, AcquireLease(request)) => request.lease.ttl = Duration::ZERO,
            (Fault::LeasesNeverExpire, AcquireLease(request)) => request.lease.ttl = Duration::from_hours(1),
            (Fault::IgnoresToken, AcquireLease(request)) => request.lease.token = 0,
            (Fault::IgnoresToken, Commit(commit)) => commit.token = 0,
            (Fault::IgnoresWaiters, AcquireLease(request)) => request.waiter = None,
            (Fault::TruncatesKeysAtNul, GetState(subject)) => {
                *subject = Subject::from_bytes(subject.as_bytes().split(|&byte| byte == 0).next().unwrap().to_vec());
            }
            (Fault::InsertsDuplicates, InsertEntry(insertion)) => insertion.entry.fingerprint[15] = fastrand::u8(..),
            (Fault::CountsWrongNamespace, CountEntries(namespace, _)) => *namespace = Namespace::default(),
            (Fault::PagesOverlap, ScanEntries(query, _)) => query.after_id = query.after_id.saturating_sub(1),
            (Fault::IgnoresByteLimit, ListEntries(_, _, limit)) => limit.bytes = usize::MAX,
            (Fault::PrunesRecentState, Prune(_, before)) => *before = Timestamp::MAX,
            (Fault::IgnoresDueTimes, ListDue(query)) => query.scheduled = Timestamp::MIN..=Timestamp::MAX,
            (Fault::IgnoresTenants, ListDue(query)) => query.limit_per_scope = query.limit,
            (Fault::IgnoresRoutes, ListDue(query)) => query.routes = None,
            (Fault::IgnoresCompletion, Commit(commit)) => commit.unless_completed = false,
            _ => {}
        }
        let mut output = operation.apply_to(&self.0).await?;
        if let Output::AcquireLease(Some(grant)) = &mut output {
            grant.interrupted.take_if(|_| fault == Fault::ForgetsMark);
            grant.interrupted.iter_mut().for_each(|it| it.is_completed &= fault != Fault::ForgetsCompletion);
        }
        Ok(output)
    }
}

async fn check_faulty_store(fault: Option<Fault>) -> Result<(), testing::StoreFaults> {
    let shared = Arc::new(MemoryStore::new());
    let get_data = || if fault == Some(Fault::SharesNoData) { Arc::default() } else { shared.clone() };
    let completer = shared.clone();
    let open = async || Intercepted(Arc::new(FaultyStore(get_data(), fault)));
    testing::check_store(open, async move |token| completer.complete(&token)).await
}

#[tokio::test(start_paused = true)]
async fn each_fault_fails_its_case() {
    check_faulty_store(None).await.unwrap();
    let faults = [
        (Fault::GrantsHeldLeases, "grants_one_of_many_concurrent_requests"),
        (Fault::GrantsHeldLeases, "loses_no_update_among_concurrent_commits"),
        (Fault::LeasesNeverExpire, "expires_lease_unless_renewed"),
        (Fault::IgnoresToken, "rejects_commit_after_takeover"),
        (Fault::IgnoresWaiters, "grants_released_subject_to_its_waiter"),
        (Fault::TruncatesKeysAtNul, "separates_unusual_and_long_keys"),
        (Fault::InsertsDuplicates, "inserts_duplicate_once"),
        (Fault::CountsWrongNamespace, "separates_namespaces"),
        (Fault::PagesOverlap, "scans_every_entry_once"),
        (Fault::IgnoresByteLimit, "bounds_pages_by_count_and_bytes"),
        (Fault::PrunesRecentState, "prunes_only_idle_subjects"),
        (Fault::IgnoresDueTimes, "lists_due_subjects_by_queue_and_time"),
        (Fault::IgnoresTenants, "limits_due_subjects_for_each_tenant"),
        (Fault::IgnoresRoutes, "filters_due_subjects_by_route"),
        (Fault::ForgetsMark, "reports_mark_to_successors_until_commit"),
        (Fault::SharesNoData, "grants_one_of_many_concurrent_requests"),
        (Fault::IgnoresCompletion, "accepts_completion_token_once"),
        (Fault::ForgetsCompletion, "reports_completion_to_successor"),
    ];
    for (fault, case) in faults {
        let found = check_faulty_store(Some(fault)).await.unwrap_err();
        assert!(found.0.iter().any(|(failed, _)| *failed == case), "{fault:?}: {found}");
    }
}
