//! Mutual exclusion, expiry, waiters and commits.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::fixture::*;
use crate::store::{Commit, CommitResult, Lease, LeaseRequest, Queue, SortKey, StoreError, Waiter};

/// Runs `count` tasks, so that they really overlap on a threaded runtime.
async fn run_concurrently<T: Send + 'static, F>(
    fixture: &Fixture,
    count: usize,
    task: impl Fn(Fixture) -> F,
) -> Result<Vec<T>, StoreError>
where
    F: Future<Output = Result<T, StoreError>> + Send + 'static,
{
    let results = try_join_all((0..count).map(|_| tokio::spawn(task(fixture.clone())))).await;
    results.map_err(StoreError::backend)?.into_iter().collect()
}

pub(super) async fn grants_one_of_many_concurrent_requests(fixture: Fixture) -> CaseResult {
    for index in 0..10 {
        let request_lease = |fixture: Fixture| async move {
            let subject = fixture.namespace.job(&index.to_string());
            let insertion = fastrand::bool().then(|| create_insertion(&subject, fastrand::u8(..)));
            fixture.is_granted(LeaseRequest { insertion, ..create_request(&subject, create_lease(CASE_TIMEOUT)) }).await
        };
        let grants = run_concurrently(&fixture, 16, request_lease).await?;
        expect!(grants.iter().filter(|&&is_granted| is_granted).count(), 1, "leases granted at once");
    }
    Ok(())
}

pub(super) async fn loses_no_update_among_concurrent_commits(fixture: Fixture) -> CaseResult {
    let append_byte = async |fixture: Fixture| {
        let (subject, lease) = (fixture.namespace.document("counter"), create_lease(CASE_TIMEOUT));
        loop {
            let grant = fixture.get_store().acquire_lease(create_request(&subject, lease)).await?;
            sleep(Duration::from_millis(1)).await;
            if let Some(grant) = grant {
                let state = Some([&grant.state.unwrap_or_default()[..], b"+"].concat().into());
                return fixture.get_store().commit(Commit { state, ..create_release(&subject, lease) }).await;
            }
        }
    };
    run_concurrently(&fixture, 20, append_byte).await?;
    expect!(
        fixture.get_store().get_state(fixture.namespace.document("counter")).await?,
        Some("+".repeat(20).into()),
        "the state"
    );
    Ok(())
}

pub(super) async fn expires_lease_unless_renewed(fixture: Fixture) -> CaseResult {
    let [expired, renewed, late] = ["e", "r", "l"].map(|key| fixture.namespace.document(key));
    try_join_all([&expired, &renewed].map(|subject| fixture.insert_entries(subject, [1]))).await?;
    let lease = create_lease(SHORT_TTL);
    try_join_all([&expired, &renewed, &late].map(|subject| fixture.require_grant(create_request(subject, lease))))
        .await?;
    expect!(
        fixture.get_store().renew_lease(renewed.clone(), Lease { ttl: CASE_TIMEOUT, ..lease }).await?,
        true,
        "a renewal"
    );
    sleep(SHORT_TTL * 2).await;
    expect!(fixture.list_due(fixture.create_due_query(Queue::New, 0)).await?, "e", "the due subjects");
    expect!(
        fixture.is_granted(create_request(&expired, create_lease(CASE_TIMEOUT))).await?,
        true,
        "a takeover after expiry"
    );
    expect!(
        fixture.is_granted(create_request(&renewed, create_lease(CASE_TIMEOUT))).await?,
        false,
        "a takeover after renewal"
    );
    expect!(
        fixture.get_store().commit(create_release(&late, lease)).await?,
        APPLIED,
        "a late commit with no successor"
    );
    Ok(())
}

pub(super) async fn rejects_commit_after_takeover(fixture: Fixture) -> CaseResult {
    let (subject, old, new) = (fixture.namespace.document("k"), create_lease(SHORT_TTL), create_lease(CASE_TIMEOUT));
    fixture.insert_entries(&subject, [1]).await?;
    fixture.require_grant(create_request(&subject, old)).await?;
    sleep(SHORT_TTL * 2).await;
    fixture.require_grant(create_request(&subject, new)).await?;
    expect!(fixture.get_store().renew_lease(subject.clone(), old).await?, false, "a renewal after the takeover");
    let (state, updates) = (Some("old".into()), vec![create_update(1, SortKey::DEAD)]);
    let late = Commit { state, updates, removals: vec![[1; 16]], ..create_release(&subject, old) };
    expect!(fixture.get_store().commit(late.clone()).await?, CommitResult::LeaseLost, "a commit after the takeover");
    expect!(fixture.is_granted(create_request(&subject, old)).await?, false, "it released the successor's lease");
    let successor = Commit { state: Some("new".into()), ..create_release(&subject, new) };
    expect!(fixture.get_store().commit(successor.clone()).await?, APPLIED, "the successor's commit");
    expect!(fixture.get_store().commit(late).await?, CommitResult::LeaseLost, "a commit after the successor's release");
    expect!(fixture.get_store().commit(successor).await?, CommitResult::LeaseLost, "a commit after one's own release");
    expect!(fixture.get_store().get_state(subject).await?, Some(Bytes::from("new")), "the state");
    expect!(list_tags(&fixture.scan_entries().await?), [1], "the entries");
    Ok(())
}

pub(super) async fn grants_released_subject_to_its_waiter(fixture: Fixture) -> CaseResult {
    let (subject, holder, waiter) =
        (fixture.namespace.document("k"), create_lease(CASE_TIMEOUT), create_lease(CASE_TIMEOUT));
    let wait =
        |priority, ttl| LeaseRequest { waiter: Some(Waiter { priority, ttl }), ..create_request(&subject, waiter) };
    fixture.insert_entries(&subject, [1]).await?;
    fixture.require_grant(create_request(&subject, holder)).await?;
    for priority in [5, 3, 4] {
        expect!(fixture.is_granted(wait(priority, CASE_TIMEOUT)).await?, false, "a waiter's request while leased");
    }
    let released = fixture.get_store().commit(create_release(&subject, holder)).await?;
    expect!(released, CommitResult::Applied { has_waiter: true }, "the holder's commit");
    expect!(fixture.list_due(fixture.create_due_query(Queue::New, 0)).await?, "", "the due subjects");
    expect!(fixture.is_granted(create_request(&subject, holder)).await?, false, "a request that does not wait");
    expect!(fixture.is_granted(wait(4, CASE_TIMEOUT)).await?, false, "a later waiter's request");
    fixture.require_grant(wait(3, CASE_TIMEOUT)).await?;
    expect!(fixture.get_store().commit(create_release(&subject, waiter)).await?, APPLIED, "the waiter's commit");

    fixture.require_grant(create_request(&subject, holder)).await?;
    fixture.is_granted(wait(3, SHORT_TTL)).await?;
    sleep(SHORT_TTL * 2).await;
    expect!(
        fixture.get_store().commit(create_release(&subject, holder)).await?,
        APPLIED,
        "a commit after the waiter expired"
    );
    expect!(fixture.is_granted(create_request(&subject, holder)).await?, true, "a request after the waiter expired");
    Ok(())
}

pub(super) async fn applies_repeated_commit_once(fixture: Fixture) -> CaseResult {
    let (subject, [first, second, third]) = (fixture.namespace.document("k"), [CASE_TIMEOUT; 3].map(create_lease));
    fixture.require_grant(create_request(&subject, first)).await?;
    let commit = Commit {
        state: Some("1".into()),
        removals: vec![[1; 16]],
        next_lease: Some(second),
        ..create_release(&subject, first)
    };
    expect!(fixture.get_store().commit(commit.clone()).await?, APPLIED, "a commit");
    fixture.insert_entries(&subject, [1]).await?;
    expect!(fixture.get_store().commit(commit.clone()).await?, APPLIED, "its repetition");
    let next = Commit { state: Some("2".into()), next_lease: Some(third), ..create_release(&subject, second) };
    expect!(fixture.get_store().commit(next).await?, APPLIED, "the next commit");
    expect!(fixture.get_store().commit(commit).await?, CommitResult::LeaseLost, "a late copy of the first");
    expect!(fixture.get_store().get_state(subject).await?, Some(Bytes::from("2")), "the state");
    expect!(list_tags(&fixture.scan_entries().await?), [1], "the entries");
    Ok(())
}
