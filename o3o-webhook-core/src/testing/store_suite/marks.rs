//! The mark on a started entry, and its completion.

use tokio::time::sleep;

use super::fixture::*;
use crate::store::{Commit, CommitResult, InterruptedInvocation, Lease, LeaseRequest, SortKey, StoreError, Subject};

/// Leases the subject with an entry of `tag`, and returns that entry's completion token.
async fn start_invocation(fixture: &Fixture, subject: &Subject, tag: u8, lease: Lease) -> Result<String, StoreError> {
    let request = LeaseRequest { insertion: Some(create_insertion(subject, tag)), ..create_request(subject, lease) };
    let id = fixture.require_grant(request).await?.entries.last().map_or(0, |stored| stored.id);
    Ok(format!("{id}_{}", lease.token))
}

pub(super) async fn marks_first_new_entry_with_lease(fixture: Fixture) -> CaseResult {
    let (subject, lease) = (fixture.namespace.document("k"), create_lease(CASE_TIMEOUT));
    fixture.commit_change(&subject, |commit| commit.state = Some("state".into())).await?;
    let request = LeaseRequest { insertion: Some(create_insertion(&subject, 1)), ..create_request(&subject, lease) };
    let grant = fixture.require_grant(request.clone()).await?;
    expect!((grant.started, grant.interrupted, grant.state), (Some([1; 16]), None, Some("state".into())), "the grant");
    expect!((grant.entries, grant.has_all_entries), (fixture.scan_entries().await?, true), "its page");
    let updates = vec![create_update(1, SortKey::DEAD)];
    fixture.get_store().commit(Commit { updates, ..create_release(&subject, lease) }).await?;

    let grant = fixture.require_grant(request).await?;
    let page: Vec<_> = grant.entries.iter().map(|stored| (stored.entry.sort_key, stored.schedule)).collect();
    expect!((grant.started, page), (None, vec![(SortKey::DEAD, None)]), "the grant for a dead letter's duplicate");
    fixture
        .get_store()
        .commit(Commit { updates: vec![create_update(1, SortKey(5))], ..create_release(&subject, lease) })
        .await?;
    expect!(fixture.commit_change(&subject, |_| ()).await?.started, None, "the mark with only a sorted entry");
    fixture.insert_entries(&subject, [2, 3]).await?;
    expect!(fixture.commit_change(&subject, |_| ()).await?.started, Some([2; 16]), "the mark with two new entries");
    Ok(())
}

pub(super) async fn inserts_entry_even_if_lease_is_rejected(fixture: Fixture) -> CaseResult {
    let subject = fixture.namespace.document("k");
    start_invocation(&fixture, &subject, 1, create_lease(CASE_TIMEOUT)).await?;
    for (tag, must_sync) in [(2, true), (3, false)] {
        let (insertion, request) =
            (Some(create_insertion(&subject, tag)), create_request(&subject, create_lease(CASE_TIMEOUT)));
        expect!(fixture.is_granted(LeaseRequest { insertion, must_sync, ..request }).await?, false, "a second lease");
    }
    expect!(list_tags(&fixture.scan_entries().await?), [1, 2, 3], "the entries");
    Ok(())
}

pub(super) async fn reports_mark_to_successors_until_commit(fixture: Fixture) -> CaseResult {
    let (subject, first, mut previous) =
        (fixture.namespace.document("k"), create_lease(CASE_TIMEOUT), create_lease(SHORT_TTL));
    fixture.insert_entries(&subject, [1, 2, 3]).await?;
    fixture.require_grant(create_request(&subject, first)).await?;
    let (removals, start) = (vec![[1; 16]], Some([3; 16]));
    fixture
        .get_store()
        .commit(Commit { removals, start, next_lease: Some(previous), ..create_release(&subject, first) })
        .await?;
    for _ in 0..2 {
        sleep(SHORT_TTL * 2).await;
        let token = std::mem::replace(&mut previous, create_lease(SHORT_TTL)).token;
        let grant = fixture.require_grant(create_request(&subject, previous)).await?;
        let interrupted = Some(InterruptedInvocation { fingerprint: [3; 16], token, is_completed: false });
        expect!((grant.interrupted, grant.started), (interrupted, None), "a successor's grant");
    }
    fixture.get_store().commit(create_release(&subject, previous)).await?;
    expect!(fixture.commit_change(&subject, |_| ()).await?.interrupted, None, "the mark after a commit");
    Ok(())
}

pub(super) async fn accepts_completion_token_once(fixture: Fixture) -> CaseResult {
    let (subject, lease, next) =
        (fixture.namespace.document("k"), create_lease(CASE_TIMEOUT), create_lease(CASE_TIMEOUT));
    let token = start_invocation(&fixture, &subject, 1, lease).await?;
    fixture.insert_entries(&subject, [2]).await?;
    let unstarted = format!("{}_{}", fixture.scan_entries().await?.last().map_or(0, |stored| stored.id), lease.token);
    for invalid in [unstarted, format!("{token}0"), String::new()] {
        expect!((&invalid, (fixture.complete)(invalid.clone()).await), (&invalid, false), "an invalid token");
    }
    expect!(
        [(fixture.complete)(token.clone()).await, (fixture.complete)(token.clone()).await],
        [true, false],
        "a token, twice"
    );
    let failure = Commit { state: Some("failed".into()), unless_completed: true, ..create_release(&subject, lease) };
    expect!(fixture.get_store().commit(failure.clone()).await?, CommitResult::Completed, "a failure's commit");
    expect!(fixture.get_store().get_state(subject.clone()).await?, None, "the state after it");

    let restart = Commit { start: Some([1; 16]), next_lease: Some(next), ..create_release(&subject, lease) };
    expect!(fixture.get_store().commit(restart).await?, APPLIED, "a commit that starts the entry again");
    expect!(
        fixture.get_store().commit(Commit { token: next.token, ..failure }).await?,
        APPLIED,
        "that invocation's failure"
    );
    Ok(())
}

pub(super) async fn reports_completion_to_successor(fixture: Fixture) -> CaseResult {
    let (subject, lease) = (fixture.namespace.document("k"), create_lease(SHORT_TTL));
    let token = start_invocation(&fixture, &subject, 1, lease).await?;
    sleep(SHORT_TTL * 2).await;
    expect!((fixture.complete)(token).await, true, "the token of an expired lease with no successor");
    let interrupted = Some(InterruptedInvocation { fingerprint: [1; 16], token: lease.token, is_completed: true });
    expect!(fixture.commit_change(&subject, |_| ()).await?.interrupted, interrupted, "the successor's grant");
    Ok(())
}

pub(super) async fn rejects_completion_after_commit_or_takeover(fixture: Fixture) -> CaseResult {
    let ([committed, taken], lease) = (["k", "l"].map(|key| fixture.namespace.document(key)), create_lease(SHORT_TTL));
    let tokens =
        [start_invocation(&fixture, &committed, 1, lease).await?, start_invocation(&fixture, &taken, 1, lease).await?];
    fixture.get_store().commit(create_release(&committed, lease)).await?;
    sleep(SHORT_TTL * 2).await;
    fixture.require_grant(create_request(&taken, create_lease(CASE_TIMEOUT))).await?;
    for (event, token) in ["commit", "takeover"].into_iter().zip(tokens) {
        expect!((event, (fixture.complete)(token).await), (event, false), "a token after a");
    }
    Ok(())
}
