//! The same random operations on the memory store and on a database, with every result compared.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use o3o_webhook_core::Timestamp;
use o3o_webhook_core::store::*;

use crate::operations::{Operation, Output};
use crate::sql::Sql;

/// Three subjects with no tenant, and two for each of two tenants, in the namespace `n`.
const SUBJECTS: [&[u8]; 7] =
    [b"\x01nda", b"\x01ndb", b"\x01nja", b"\x01nt\x01xda", b"\x01nt\x01xdb", b"\x01nt\x01yda", b"\x01nt\x01yja"];

struct Generator {
    random: Rng,
    step: i64,
    /// The last token that each subject was granted.
    tokens: BTreeMap<Subject, i64>,
}

impl Generator {
    fn pick<T: Clone>(&mut self, values: &[T]) -> T {
        values[self.random.usize(..values.len())].clone()
    }

    /// No two are equal, because the order of subjects with one due time is not specified.
    fn create_time(&mut self) -> Timestamp {
        self.step += 1;
        Timestamp::from_millisecond(self.random.i64(1..10) * 1_000_000 + self.step).unwrap()
    }

    fn create_schedule(&mut self) -> Option<Schedule> {
        let schedule = Schedule { queue: self.pick(&[Queue::New, Queue::Retry]), scheduled_at: self.create_time() };
        (self.random.u8(..4) > 0).then_some(schedule)
    }

    /// A lease or waiter has either expired at once, or outlasts the test.
    fn create_ttl(&mut self) -> Duration {
        self.pick(&[Duration::ZERO, Duration::from_secs(100)])
    }

    fn create_lease(&mut self) -> Lease {
        Lease { token: self.random.i64(1..), ttl: self.create_ttl() }
    }

    fn create_sort_key(&mut self) -> SortKey {
        self.pick(&[SortKey::NEW, SortKey(1 << 47), SortKey(1 << 48), SortKey::DEAD])
    }

    fn create_fingerprint(&mut self) -> Fingerprint {
        [self.random.u8(..6); 16]
    }

    fn create_bytes(&mut self) -> Bytes {
        vec![self.random.u8(..); self.random.usize(..40)].into()
    }

    fn create_limit(&mut self) -> PageLimit {
        PageLimit { count: self.random.usize(1..8), bytes: self.pick(&[1, 20, 60, 1000]) }
    }

    fn create_insertion(&mut self, subject: Subject) -> Insertion {
        let (fingerprint, received_at, route) =
            (self.create_fingerprint(), self.create_time(), self.pick(&[None, Some(-1), Some(2)]));
        let sort_key = if self.random.u8(..5) == 0 { SortKey::DEAD } else { SortKey::NEW };
        let (payload, metadata) = (self.create_bytes(), self.create_bytes());
        Insertion {
            entry: Entry { subject, fingerprint, received_at, sort_key, route, payload, metadata },
            schedule: self.create_schedule(),
        }
    }

    fn create_commit(&mut self, subject: Subject, token: i64, entries: &[StoredEntry]) -> Commit {
        let (updated, removals) =
            (self.create_fingerprint(), Vec::from_iter((0..self.random.u8(..3)).map(|_| self.create_fingerprint())));
        let update =
            EntryUpdate { fingerprint: updated, sort_key: self.create_sort_key(), metadata: self.create_bytes() };
        let next_lease = self.random.bool().then(|| self.create_lease());
        let remaining =
            entries.iter().filter(|it| it.entry.subject == subject && !removals.contains(&it.entry.fingerprint));
        let start = next_lease.and(self.random.choice(remaining.collect::<Vec<_>>())).map(|it| it.entry.fingerprint);
        Commit {
            state: self.random.bool().then(|| self.create_bytes()),
            is_pinned: self.random.u8(..8) == 0,
            updates: Vec::from_iter(self.random.bool().then_some(update)),
            schedule: self.create_schedule().filter(|_| self.random.bool()),
            unless_completed: self.random.bool(),
            removals,
            next_lease,
            start,
            ..Commit::new(subject, token, self.create_time())
        }
    }

    fn create_operation(&mut self, entries: &[StoredEntry]) -> Operation {
        let subject = Subject::from_bytes(self.pick(&SUBJECTS));
        let token = self.tokens.get(&subject).copied().filter(|_| self.random.u8(..10) > 0).unwrap_or(1);
        let scope = if self.random.bool() { subject.scope() } else { subject.namespace() };
        match self.random.u8(..24) {
            0..3 => Operation::InsertEntry(self.create_insertion(subject)),
            3..9 => {
                let insertion = self.random.bool().then(|| self.create_insertion(subject.clone()));
                let due_by = (insertion.is_none() && self.random.bool()).then(|| self.create_time());
                let waiter = (self.random.u8(..3) == 0)
                    .then(|| Waiter { priority: self.random.i64(..).signum(), ttl: self.create_ttl() });
                let request = LeaseRequest::new(subject, self.create_lease(), self.create_limit());
                Operation::AcquireLease(LeaseRequest {
                    insertion,
                    due_by,
                    waiter,
                    must_sync: self.random.bool(),
                    ..request
                })
            }
            9 => Operation::RenewLease(subject, Lease { token, ttl: self.create_ttl() }),
            10..16 => Operation::Commit(self.create_commit(subject, token, entries)),
            16 => Operation::GetState(subject),
            17 => Operation::GetEntry(subject, self.create_fingerprint()),
            18 => {
                let cursors =
                    [(); 2].map(|()| Cursor { sort_key: self.create_sort_key(), id: self.pick(&[0, i64::MAX as u64]) });
                let cursors = cursors[0].min(cursors[1])..cursors[0].max(cursors[1]);
                let direction = self.pick(&[Direction::Ascending, Direction::Descending]);
                Operation::ListEntries(subject, EntryRange { cursors, direction }, self.create_limit())
            }
            19 => Operation::ScanEntries(
                ScanQuery { namespace: scope, after_id: 0, min_sort_key: self.create_sort_key() },
                self.create_limit(),
            ),
            20 | 21 => Operation::ListDue(DueQuery {
                namespace: subject.namespace(),
                after_scope: (self.random.u8(..4) == 0).then_some(scope),
                queue: self.pick(&[Queue::New, Queue::Retry]),
                scheduled: self.create_time().min(self.pick(&[Timestamp::MIN, Timestamp::MAX]))..=self.create_time(),
                routes: self.pick(&[None, None, Some(vec![2]), Some(vec![-1, 2])]),
                limit: self.random.usize(1..6),
                limit_per_scope: self.random.usize(1..4),
            }),
            22 if self.random.bool() => Operation::ListSubjects(subject, self.random.usize(1..6)),
            22 => Operation::CountEntries(scope, self.create_time()),
            _ => Operation::Prune(subject.namespace(), self.create_time()),
        }
    }
}

/// Ids may have gaps in one store and not in another. Their order shows in the order of each page.
fn erase_ids(mut output: Output) -> Output {
    let entries = match &mut output {
        Output::AcquireLease(Some(LeaseGrant { entries, .. }))
        | Output::ListEntries(entries)
        | Output::ScanEntries(entries) => entries,
        Output::GetEntry(entry) => entry.as_mut_slice(),
        _ => &mut [],
    };
    entries.iter_mut().for_each(|stored| stored.id = 0);
    output
}

async fn list_all_entries(store: &dyn Store) -> Vec<StoredEntry> {
    let query = ScanQuery { namespace: Namespace::new("n"), after_id: 0, min_sort_key: SortKey::NEW };
    store.scan_entries(query, PageLimit { count: 1000, bytes: 1 << 20 }).await.unwrap()
}

async fn compare_with_memory_store(location: &str, seed: u64) {
    let (memory, database) = (MemoryStore::new(), open(location).await.unwrap());
    let (application, mut completion_count) = (Sql::connect(location).await.unwrap(), 0);
    let mut generator = Generator { random: Rng::with_seed(seed), step: 0, tokens: BTreeMap::new() };
    for step in 0..1500 {
        let entries = list_all_entries(&memory).await;
        let operation = generator.create_operation(&entries);
        let expected = erase_ids(operation.clone().apply_to(&memory).await.unwrap());
        let found = erase_ids(operation.clone().apply_to(&database).await.unwrap());
        assert_eq!(found, expected, "seed {seed}, step {step}: {operation:?}");
        let (subject, lease, started) = match (operation, expected) {
            (Operation::AcquireLease(request), Output::AcquireLease(Some(grant))) => {
                (request.subject, request.lease, grant.started)
            }
            (
                Operation::Commit(Commit { subject, next_lease: Some(lease), start, .. }),
                Output::Commit(CommitResult::Applied { .. }),
            ) => (subject, lease, start),
            _ => continue,
        };
        generator.tokens.insert(subject.clone(), lease.token);
        if generator.random.bool() {
            let fingerprint = started.unwrap_or_else(|| generator.create_fingerprint());
            let get_token = async |store: &dyn Store| {
                format!(
                    "{}_{}",
                    store.get_entry(subject.clone(), fingerprint).await.unwrap().map_or(0, |it| it.id),
                    lease.token
                )
            };
            let is_accepted = application.complete(&*get_token(&database).await).await.is_ok();
            assert_eq!(
                is_accepted,
                memory.complete(&get_token(&memory).await),
                "seed {seed}, step {step}: a completion"
            );
            completion_count += usize::from(is_accepted);
        }
    }
    assert!(completion_count > 10, "seed {seed} had {completion_count} completions");
}

#[tokio::test]
async fn sqlite_matches_memory_store() {
    for seed in 0..6 {
        let directory = tempfile::tempdir().unwrap();
        compare_with_memory_store(&format!("sqlite:{}/o3o.db", directory.path().display()), seed).await;
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn postgres_matches_memory_store() {
    for seed in 0..6 {
        compare_with_memory_store(&crate::postgres::database("O3O_TEST_POSTGRES").await, seed).await;
    }
}
