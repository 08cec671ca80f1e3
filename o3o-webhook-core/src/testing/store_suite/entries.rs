//! Inserting, reading, counting and pruning.

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::fixture::*;
use crate::order::sort_key::{ALL, DEAD, LIVE};
use crate::store::{
    Counts, Direction, Entry, EntryRange, Insertion, LeaseRequest, PageLimit, Queue, ScanQuery, SortKey,
};

pub(super) async fn separates_unusual_and_long_keys(fixture: Fixture) -> CaseResult {
    let unusual =
        ["", " ", "a", "A", "a ", "a\0", "a\0b", "a\0c", "';--", "%_\\", "合同", "Hợp đồng", "é", "e\u{301}", "🖊"];
    let long =
        [99, 100, 100_000].into_iter().flat_map(|length| [1, 2].map(|end| format!("{}{end}", "k".repeat(length))));
    let keys = unusual.map(String::from).into_iter().chain(long);
    let mut subjects: Vec<_> =
        keys.flat_map(|key| [fixture.namespace.document(&key), fixture.namespace.job(&key)]).collect();
    for (tag, subject) in (0..).zip(&subjects) {
        fixture.commit_change(subject, |commit| commit.state = Some(vec![tag, 0, 0xFF].into())).await?;
        fixture.insert_entries(subject, [tag]).await?;
    }
    for (tag, subject) in (0..).zip(&subjects) {
        expect!(
            fixture.get_store().get_state(subject.clone()).await?,
            Some(vec![tag, 0, 0xFF].into()),
            "a subject's state"
        );
    }
    let scanned = fixture.scan_entries().await?.into_iter().map(|stored| stored.entry.subject);
    expect!(scanned.eq(subjects.clone()), true, "the entries' subjects are unchanged");
    subjects.sort();
    expect!(
        fixture.get_store().list_subjects(subjects[1].clone(), 30).await? == subjects[1..31],
        true,
        "subjects sort as bytes"
    );
    Ok(())
}

pub(super) async fn separates_namespaces(fixture: Fixture) -> CaseResult {
    let suffixes = [String::new(), "d".to_owned(), "\0".to_owned(), "x".repeat(5000), "x".repeat(5001)];
    let fixtures = suffixes.map(|suffix| fixture.with_name(format!("{}{suffix}", fixture.name)));
    for (tag, fixture) in (0..).zip(&fixtures) {
        fixture.insert_entries(&fixture.namespace.document("k"), [tag]).await?;
        fixture
            .commit_change(&fixture.namespace.document("idle"), |commit| commit.state = Some(vec![tag].into()))
            .await?;
    }
    for (tag, fixture) in (0..).zip(&fixtures) {
        let state = fixture.get_store().get_state(fixture.namespace.document("idle")).await?;
        expect!(state, Some(vec![tag].into()), "the state after another namespace was pruned");
        expect!(list_tags(&fixture.scan_entries().await?), [tag], "the scanned entries");
        expect!(fixture.get_store().count_entries(fixture.namespace.clone(), to_time(0)).await?.ready, 1, "the count");
        expect!(fixture.list_due(fixture.create_due_query(Queue::New, 0)).await?, "k", "the due subjects");
        fixture.get_store().prune(fixture.namespace.clone(), to_time(1)).await?;
    }
    Ok(())
}

pub(super) async fn inserts_duplicate_once(fixture: Fixture) -> CaseResult {
    let [subject, other] = ["k", "l"].map(|key| fixture.namespace.document(key));
    let entry = Entry { route: Some(-7), metadata: "first".into(), ..create_insertion(&subject, 1).entry };
    let first = Insertion { entry, schedule: to_schedule(Queue::New, 5) };
    try_join_all((0..8).map(|_| fixture.get_store().insert_entry(first.clone()))).await?;
    fixture.insert_entries(&subject, [1]).await?;
    fixture.insert_entries(&other, [1]).await?;
    expect!(list_tags(&fixture.scan_entries().await?), [1, 1], "the entries of two subjects");
    let stored = fixture.get_store().get_entry(subject.clone(), [1; 16]).await?;
    expect!(stored.map(|it| (it.entry, it.schedule)), Some((first.entry, first.schedule)), "the first copy");
    expect!(fixture.get_store().get_entry(subject, [2; 16]).await?, None, "an unknown fingerprint");
    Ok(())
}

pub(super) async fn lists_ranges_in_both_directions(fixture: Fixture) -> CaseResult {
    let subject = fixture.namespace.document("k");
    fixture.insert_entries(&subject, 1..=6).await?;
    let updates = [(1, SortKey::DEAD), (2, SortKey(9)), (3, SortKey(7)), (4, SortKey(9)), (77, SortKey(8))];
    fixture
        .commit_change(&subject, |commit| commit.updates = updates.map(|(tag, key)| create_update(tag, key)).into())
        .await?;
    let list = |cursors, direction| {
        fixture.get_store().list_entries(subject.clone(), EntryRange { cursors, direction }, NO_LIMIT)
    };
    let all = list(ALL, Direction::Ascending).await?;
    expect!(list_tags(&all), [5, 6, 3, 2, 4, 1], "all entries");
    expect!(
        (&all[2].entry.metadata[..], &all[2].entry.payload[..]),
        (&[3, 1][..], &[3, 0, 0xFF][..]),
        "an updated entry"
    );
    expect!(list_tags(&list(LIVE, Direction::Descending).await?), [4, 2, 3, 6, 5], "live entries, descending");
    expect!(list_tags(&list(DEAD, Direction::Ascending).await?), [1], "dead letters");
    expect!(
        list_tags(&list(all[1].cursor()..all[4].cursor(), Direction::Ascending).await?),
        [6, 3, 2],
        "a range between ids"
    );
    expect!(
        list_tags(&list(all[3].cursor()..all[4].cursor(), Direction::Descending).await?),
        [2],
        "a range in one sort key"
    );
    Ok(())
}

pub(super) async fn bounds_pages_by_count_and_bytes(fixture: Fixture) -> CaseResult {
    let subject = fixture.namespace.document("k");
    for (tag, length) in [(1, 10), (2, 100), (3, 10)] {
        let mut insertion = create_insertion(&subject, tag);
        insertion.entry.payload = vec![tag; length].into();
        fixture.get_store().insert_entry(insertion).await?;
    }
    // The limits, the length of a listed page, that of a granted page, and whether the latter has all entries.
    let table = [
        (2, 999, 2, 2, false),
        (3, 999, 3, 3, false),
        (4, 121, 3, 3, true),
        (4, 110, 2, 2, false),
        (4, 50, 2, 1, false),
        (4, 5, 1, 0, false),
    ];
    for (count, bytes, listed_count, granted_count, has_all_entries) in table {
        let (page_limit, lease) = (PageLimit { count, bytes }, create_lease(CASE_TIMEOUT));
        let range = EntryRange { cursors: ALL, direction: Direction::Ascending };
        let listed = fixture.get_store().list_entries(subject.clone(), range, page_limit).await?;
        let query = ScanQuery { namespace: fixture.namespace.clone(), after_id: 0, min_sort_key: SortKey::NEW };
        let scanned = fixture.get_store().scan_entries(query, page_limit).await?;
        expect!((count, bytes, listed.len(), scanned.len()), (count, bytes, listed_count, listed_count), "a page");
        let grant = fixture.require_grant(LeaseRequest { page_limit, ..create_request(&subject, lease) }).await?;
        let expected = (&listed[..granted_count], has_all_entries, Some([1; 16]));
        expect!((&grant.entries[..], grant.has_all_entries, grant.started), expected, "a grant's page");
        fixture.get_store().commit(create_release(&subject, lease)).await?;
    }
    Ok(())
}

pub(super) async fn scans_every_entry_once(fixture: Fixture) -> CaseResult {
    for tag in 0..25 {
        let subject = fixture.namespace.document(&(tag % 4).to_string());
        fixture
            .get_store()
            .insert_entry(if tag % 5 == 0 { create_dead_letter } else { create_insertion }(&subject, tag))
            .await?;
    }
    for (min_sort_key, step) in [(SortKey::NEW, 1), (SortKey::DEAD, 5)] {
        let (mut tags, mut after_id) = (Vec::new(), 0);
        for _ in 0..10 {
            let query = ScanQuery { namespace: fixture.namespace.clone(), after_id, min_sort_key };
            let page = fixture.get_store().scan_entries(query, PageLimit { count: 3, ..NO_LIMIT }).await?;
            after_id = page.last().map_or(after_id, |last| last.id);
            tags.extend(list_tags(&page));
        }
        expect!(tags, Vec::from_iter((0..25).step_by(step)), "the pages");
    }
    let last = fixture.scan_entries().await?.pop().ok_or("the scan is empty")?;
    fixture.commit_change(&last.entry.subject, |commit| commit.removals = vec![last.entry.fingerprint]).await?;
    fixture.insert_entries(&last.entry.subject, [99]).await?;
    expect!(
        fixture.scan_entries().await?.pop().map(|it| it.id) > Some(last.id),
        true,
        "a removed entry's id is not reused"
    );
    Ok(())
}

pub(super) async fn counts_entries_by_state(fixture: Fixture) -> CaseResult {
    let (tenant, count) = (fixture.namespace.tenant("t"), |namespace, second| {
        fixture.get_store().count_entries(namespace, to_time(second))
    });
    expect!(count(fixture.namespace.clone(), 0).await?, Counts::default(), "an empty inbox");
    fixture.get_store().insert_entry(create_dead_letter(&tenant.document("k"), 1)).await?;
    for (subject, tag, second) in
        [(tenant.document("k"), 2, 9), (tenant.document("k"), 3, 10), (fixture.namespace.job("j"), 4, 3)]
    {
        let entry = Entry { received_at: to_time(second), ..create_insertion(&subject, tag).entry };
        fixture.get_store().insert_entry(Insertion { entry, schedule: to_schedule(Queue::Retry, second) }).await?;
    }
    let oldest = Some(to_time(9));
    expect!(
        count(fixture.namespace.clone(), 8).await?,
        Counts { ready: 1, retrying: 2, dead: 1, oldest },
        "the namespace"
    );
    expect!(count(tenant, 9).await?, Counts { ready: 2, retrying: 0, dead: 1, oldest }, "one tenant");
    Ok(())
}

pub(super) async fn prunes_only_idle_subjects(fixture: Fixture) -> CaseResult {
    let subjects =
        ["idle", "recent", "pinned", "live", "dead", "scheduled", "leased"].map(|key| fixture.namespace.document(key));
    let ([idle, recent, pinned, live, dead, scheduled, leased], state) = (&subjects, Some(Bytes::from("state")));
    try_join_all(subjects.iter().map(|subject| fixture.commit_change(subject, |commit| commit.state = state.clone())))
        .await?;
    fixture.commit_change(recent, |commit| (commit.state, commit.now) = (state.clone(), to_time(100))).await?;
    fixture.commit_change(pinned, |commit| (commit.state, commit.is_pinned) = (state.clone(), true)).await?;
    fixture.commit_change(scheduled, |commit| commit.schedule = to_schedule(Queue::Retry, 5)).await?;
    fixture.insert_entries(live, [1]).await?;
    fixture.get_store().insert_entry(create_dead_letter(dead, 2)).await?;
    let lease = create_lease(CASE_TIMEOUT);
    fixture.require_grant(create_request(leased, lease)).await?;

    fixture.get_store().prune(fixture.namespace.clone(), to_time(100)).await?;
    expect!(fixture.get_store().commit(create_release(leased, lease)).await?, APPLIED, "a commit after pruning");
    for subject in &subjects {
        let expected = state.clone().filter(|_| subject != idle);
        expect!((subject, fixture.get_store().get_state(subject.clone()).await?), (subject, expected), "the state");
    }
    expect!(list_tags(&fixture.scan_entries().await?), [1, 2], "the entries");
    Ok(())
}
