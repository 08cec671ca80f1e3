//! Queues and due times.

use super::fixture::*;
use crate::store::{Commit, DueQuery, Entry, Insertion, LeaseRequest, Queue, SortKey};

pub(super) async fn lists_due_subjects_by_queue_and_time(fixture: Fixture) -> CaseResult {
    let insertions = [
        ("a", Queue::New, 30),
        ("b", Queue::New, 10),
        ("c", Queue::New, 5),
        ("c", Queue::Retry, 40),
        ("d", Queue::New, 50),
        ("d", Queue::New, 20),
    ];
    for (tag, (key, queue, second)) in (0..).zip(insertions) {
        let insertion = create_insertion(&fixture.namespace.document(key), tag);
        fixture.get_store().insert_entry(Insertion { schedule: to_schedule(queue, second), ..insertion }).await?;
    }
    let query = fixture.create_due_query(Queue::New, 30);
    expect!(fixture.list_due(query.clone()).await?, "bda", "the queue of new events");
    expect!(fixture.list_due(DueQuery { limit: 2, ..query.clone() }).await?, "bd", "with a limit");
    expect!(
        fixture.list_due(DueQuery { scheduled: to_time(11)..=to_time(29), ..query }).await?,
        "d",
        "in a time range"
    );
    expect!(fixture.list_due(fixture.create_due_query(Queue::Retry, 5)).await?, "c", "a merged schedule");

    let (subject, lease) = (fixture.namespace.document("b"), create_lease(CASE_TIMEOUT));
    let retry = |commit: &mut Commit| {
        (commit.updates, commit.schedule) = (vec![create_update(1, SortKey(1))], to_schedule(Queue::Retry, 60))
    };
    fixture.commit_change(&subject, retry).await?;
    expect!(fixture.list_due(fixture.create_due_query(Queue::Retry, 59)).await?, "c", "before a retry is due");
    expect!(fixture.list_due(fixture.create_due_query(Queue::Retry, 60)).await?, "cb", "once it is due");
    let unscheduled = fixture.namespace.job("j");
    let request_if_due =
        |subject, second| LeaseRequest { due_by: Some(to_time(second)), ..create_request(subject, lease) };
    expect!(fixture.is_granted(request_if_due(&subject, 59)).await?, false, "a lease before it is due");
    expect!(fixture.is_granted(request_if_due(&unscheduled, 99)).await?, false, "a lease with no schedule");
    expect!(fixture.is_granted(request_if_due(&subject, 60)).await?, true, "a lease once it is due");
    fixture.get_store().commit(Commit { removals: vec![[1; 16]], ..create_release(&subject, lease) }).await?;
    expect!(
        fixture.list_due(fixture.create_due_query(Queue::Retry, 99)).await?,
        "c",
        "after a commit with no schedule"
    );
    Ok(())
}

pub(super) async fn keeps_subject_due_for_entry_inserted_during_lease(fixture: Fixture) -> CaseResult {
    let table = [("a", None, Queue::New), ("b", to_schedule(Queue::Retry, 600), Queue::New), ("c", None, Queue::Retry)];
    for (key, schedule, queue) in table {
        let (subject, lease) = (fixture.namespace.document(key), create_lease(CASE_TIMEOUT));
        fixture.insert_entries(&subject, [1]).await?;
        fixture.require_grant(create_request(&subject, lease)).await?;
        fixture
            .get_store()
            .insert_entry(Insertion { schedule: to_schedule(queue, 1), ..create_insertion(&subject, 2) })
            .await?;
        let commit = Commit { removals: vec![[1; 16]], schedule, now: to_time(7), ..create_release(&subject, lease) };
        fixture.get_store().commit(commit).await?;
        let found = fixture.get_store().get_entry(subject, [2; 16]).await?.and_then(|stored| stored.schedule);
        expect!((key, found), (key, to_schedule(schedule.map_or(queue, |it| it.queue), 7)), "the schedule");
    }
    Ok(())
}

pub(super) async fn limits_due_subjects_for_each_tenant(fixture: Fixture) -> CaseResult {
    let [first, second, hashed] = ["t1", "t2", &"t".repeat(200)].map(|name| fixture.namespace.tenant(name));
    let subjects = [
        (&second, "d"),
        (&second, "e"),
        (&second, "f"),
        (&hashed, "g"),
        (&first, "b"),
        (&first, "c"),
        (&fixture.namespace, "a"),
    ];
    for (time, (scope, key)) in (0..).zip(subjects) {
        let insertion =
            Insertion { schedule: to_schedule(Queue::New, time), ..create_insertion(&scope.document(key), 1) };
        fixture.get_store().insert_entry(insertion).await?;
    }
    let query = DueQuery { limit_per_scope: 2, ..fixture.create_due_query(Queue::New, 9) };
    expect!(fixture.list_due(query.clone()).await?, "abcdeg", "two of each tenant");
    expect!(fixture.list_due(DueQuery { limit: 4, ..query.clone() }).await?, "abcd", "four in all");
    expect!(fixture.list_due(DueQuery { after_scope: Some(first), ..query.clone() }).await?, "deg", "after a tenant");
    let after_scope = Some(fixture.namespace.clone());
    expect!(fixture.list_due(DueQuery { after_scope, ..query }).await?, "bcdeg", "after the subjects with no tenant");
    Ok(())
}

pub(super) async fn filters_due_subjects_by_route(fixture: Fixture) -> CaseResult {
    let entries = [
        ("a", None, SortKey::NEW),
        ("a", Some(2), SortKey::DEAD),
        ("b", Some(1), SortKey::NEW),
        ("b", Some(2), SortKey(5)),
        ("c", Some(-3), SortKey::NEW),
    ];
    for (tag, (key, route, sort_key)) in (0..).zip(entries) {
        let entry = Entry { route, sort_key, ..create_insertion(&fixture.namespace.document(key), tag).entry };
        fixture.get_store().insert_entry(Insertion { entry, schedule: to_schedule(Queue::Retry, tag.into()) }).await?;
    }
    for (routes, limit, expected) in [(vec![2], 1, "b"), (vec![-3, 1, 2], 9, "bc"), (vec![], 9, "")] {
        let query = DueQuery { routes: Some(routes.clone()), limit, ..fixture.create_due_query(Queue::Retry, 9) };
        expect!((&routes, &*fixture.list_due(query).await?), (&routes, expected), "the subjects of these routes");
    }
    Ok(())
}
