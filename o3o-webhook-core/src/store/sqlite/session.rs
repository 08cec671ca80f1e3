//! The thread that writes. Whatever queued up during one sync shares the next.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rusqlite::Connection;

use super::error::{is_corruption, to_store_error};
use super::files::Files;
use super::job::{Job, JobKind};
use super::watch::Watch;
use super::writes::Writes;
use crate::base::clock::Clock;
use crate::store::error::StoreError;
use crate::store::lease::Lease;
use crate::store::subject::Subject;

/// A checkpoint every 16 MiB, not SQLite's 4, writes a page that changed several times only once. The log's
/// file is cut back to this size when it restarts, so a larger one means that a checkpoint is due.
pub(super) const LOG_LIMIT: u64 = 16 << 20;
/// Keeps one transaction, and so the wait of a second process, short.
const MAX_GROUP: usize = 512;
/// An application that shares the file may leave its checkpoints to us.
const IDLE_CHECK: Duration = Duration::from_secs(5);
/// A server records callbacks until it has stopped, which is within 9 s of a flush by default.
const FLUSH_FOR: Duration = Duration::from_secs(30);
/// Long enough for the next callback of a busy sender.
const LINGER: Duration = Duration::from_millis(1);

type Group = Vec<Box<dyn Job>>;

pub(super) struct Session<'c> {
    connection: &'c Connection,
    /// Works while `connection` holds the write lock for it.
    helper: &'c Connection,
    writes: Writes<'c>,
    files: Files,
    /// `None` until the first group, and after the files were found to be the wrong ones.
    log_size: Option<u64>,
    is_syncing: bool,
    /// Renewals that met a busy file. Their holders carry on, so these are the first to be written.
    overdue: HashMap<(Subject, i64), Lease>,
    flushed_at: Option<Instant>,
}

impl<'c> Session<'c> {
    pub(super) fn new(
        connection: &'c Connection,
        helper: &'c Connection,
        files: Files,
        clock: Arc<dyn Clock>,
    ) -> Result<Self, StoreError> {
        Ok(Self {
            connection,
            helper,
            writes: Writes::prepare(connection, clock).map_err(to_store_error)?,
            files,
            log_size: None,
            is_syncing: true,
            overdue: HashMap::new(),
            flushed_at: None,
        })
    }

    pub(super) fn serve(mut self, queue: &Receiver<Box<dyn Job>>, mut watch: Watch) {
        let (mut group, mut checked_at) = (Group::new(), Instant::now());
        loop {
            let is_idle = group.is_empty() && self.overdue.is_empty();
            let has_room = group.len() < MAX_GROUP;
            let pause = watch.look(&mut self.writes).min(IDLE_CHECK);
            match has_room.then(|| queue.recv_timeout(if is_idle { pause } else { Duration::ZERO })) {
                Some(Ok(first)) => group.push(first),
                Some(Err(RecvTimeoutError::Disconnected)) if group.is_empty() => break,
                Some(Err(RecvTimeoutError::Timeout)) if is_idle && checked_at.elapsed() >= IDLE_CHECK => {
                    checked_at = Instant::now();
                    self.log_size = self.log_size.and(self.files.check().ok());
                }
                _ => {}
            }
            linger(&mut group, queue);
            group.extend(queue.try_iter().take(MAX_GROUP - group.len()));
            if !group.is_empty() || !self.overdue.is_empty() {
                self.run(&mut group);
            }
            if self.log_size.is_some_and(|size| size > LOG_LIMIT) {
                // If it fails, the next group tries again.
                let _ = self.checkpoint(1);
            }
        }
        // SQLite does this only for the file's last connection.
        let _ = self.files.check().and_then(|_| self.flush());
    }

    /// Answers the jobs, except those that go on waiting for the lock.
    fn run(&mut self, group: &mut Group) {
        match self.write(group) {
            Err(StoreError::Busy) => {
                for job in group.extract_if(.., |job| job.has_timed_out()) {
                    if let JobKind::Renewal(subject, lease) = job.kind() {
                        self.overdue.insert((subject.clone(), lease.token), *lease);
                    }
                    job.respond(Err(StoreError::Busy));
                }
            }
            written => {
                self.overdue.clear();
                if group.len() > 1 && written.as_ref().is_err_and(is_corruption) {
                    // A corrupt page fails only the jobs that use it.
                    for mut alone in std::mem::take(group).into_iter().map(|job| vec![job]) {
                        self.run(&mut alone);
                        group.append(&mut alone);
                    }
                } else {
                    self.answer(group, &written);
                }
            }
        }
    }

    fn answer(&mut self, group: &mut Group, written: &Result<(), StoreError>) {
        let is_flush = |job: &dyn Job| matches!(job.kind(), JobKind::Flush);
        if group.iter().any(|job| is_flush(&**job)) {
            self.flushed_at = Some(Instant::now());
        }
        let is_ending = self.flushed_at.is_some_and(|time| time.elapsed() < FLUSH_FOR);
        let flushed = written.clone().and_then(|()| if is_ending { self.flush() } else { Ok(()) });
        for job in group.drain(..) {
            let answer = if is_flush(&*job) { &flushed } else { written };
            job.respond(answer.clone());
        }
    }

    fn write(&mut self, group: &mut Group) -> Result<(), StoreError> {
        if self.log_size.is_none() {
            self.files.check()?;
            // A killed process can leave a commit that is written but not synced. A checkpoint syncs it
            // before we answer its retry as a duplicate.
            self.checkpoint(1)?;
        }
        let written = self.transact(group);
        self.roll_back();
        written.map_err(to_store_error)?;
        // After the commit, so that what is acknowledged is in the files that a restart opens.
        let size = self.files.check();
        self.log_size = size.as_ref().ok().copied();
        size.map(drop)
    }

    fn transact(&mut self, group: &mut Group) -> rusqlite::Result<()> {
        // A group of nothing but leases skips the sync: a power cut ends every holder anyway.
        let must_sync = group.iter().any(|job| job.kind().must_sync());
        if must_sync != self.is_syncing {
            let pragma = if must_sync { "PRAGMA synchronous = FULL" } else { "PRAGMA synchronous = NORMAL" };
            self.connection.execute_batch(pragma)?;
            self.is_syncing = must_sync;
        }
        self.writes.begin(self.overdue.is_empty())?;
        for ((subject, _), lease) in &self.overdue {
            self.writes.renew_lease(subject, *lease)?;
        }
        group.iter_mut().try_for_each(|job| job.apply(&mut self.writes))?;
        self.writes.end()
    }

    /// Makes the database file whole by itself, unless a reader with an older view stays for too long.
    fn flush(&mut self) -> Result<(), StoreError> {
        if self.checkpoint(50)? { Ok(()) } else { Err(StoreError::Busy) }
    }

    /// Copies the log into the database, and returns whether that was all of it.
    ///
    /// Before 3.51.3, SQLite can lose commits if one restarts the log while a checkpoint begins, so this
    /// holds the write lock throughout. `FULL` would not do: it goes on without a lock that it cannot get.
    fn checkpoint(&mut self, tries: u32) -> Result<bool, StoreError> {
        self.writes.begin(self.overdue.is_empty()).map_err(to_store_error)?;
        let copy = || {
            let (busy, frames, copied): (bool, i64, i64) =
                self.helper.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |row| row.try_into())?;
            Ok(!busy && frames == copied)
        };
        let mut is_whole = copy();
        for _ in 1..tries {
            if is_whole != Ok(false) {
                break;
            }
            sleep(Duration::from_millis(2));
            is_whole = copy();
        }
        self.roll_back();
        is_whole.map_err(to_store_error)
    }

    fn roll_back(&self) {
        if !self.connection.is_autocommit() {
            // If this fails too, the next BEGIN reports it and we come back here.
            let _ = self.connection.execute_batch("ROLLBACK");
        }
    }
}

/// A sync that nobody waits for would only hold up the next callback, so it waits for one to come.
fn linger(group: &mut Group, queue: &Receiver<Box<dyn Job>>) {
    let start = Instant::now();
    while group.len() < MAX_GROUP
        && group.last().is_some_and(|job| matches!(job.kind(), JobKind::Write { may_linger: true, .. }))
        && let Ok(job) = queue.recv_timeout(LINGER.saturating_sub(start.elapsed()))
    {
        group.push(job);
    }
}
