//! Hands work to the thread that writes, and waits for that thread at the end.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::Connection;

use super::files::Files;
use super::job::{self, Job, JobKind};
use super::session::Session;
use super::watch::{Changes, Watch};
use super::writes::Writes;
use crate::base::clock::Clock;
use crate::store::error::StoreError;

/// Bounds what piles up, from callers that have long given up, while the disk stalls.
const MAX_QUEUE: usize = 32_768;
/// A stalled disk must not keep the process from ending.
const CLOSE_LIMIT: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(super) struct Writer {
    // Dropped first, which ends the thread.
    jobs: mpsc::SyncSender<Box<dyn Job>>,
    pub(super) changes: Arc<Changes>,
    _closed: Closed,
}

/// Waits, when dropped, until the thread has closed the file. The end of `main` would kill it halfway.
#[derive(Debug)]
struct Closed(Mutex<mpsc::Receiver<Result<(), StoreError>>>);

impl Drop for Closed {
    fn drop(&mut self) {
        let _ = self.0.get_mut().recv_timeout(CLOSE_LIMIT);
    }
}

impl Writer {
    pub(super) fn start(
        connection: Connection,
        helper: Connection,
        files: Files,
        clock: Arc<dyn Clock>,
    ) -> Result<Self, StoreError> {
        let (jobs, queue) = mpsc::sync_channel(MAX_QUEUE);
        let (report, reports) = mpsc::channel();
        let changes = Arc::<Changes>::default();
        let watch = Watch::new(changes.clone());
        let body = move || {
            match Session::new(&connection, &helper, files, clock) {
                Ok(session) => {
                    let _ = report.send(Ok(()));
                    session.serve(&queue, watch);
                }
                Err(error) => drop(report.send(Err(error))),
            }
            // In this order, as the last tells `Closed` that the file is closed.
            drop((helper, connection, report));
        };
        thread::Builder::new().name("o3o-sqlite".to_owned()).spawn(body).map_err(StoreError::backend)?;
        reports.recv().map_err(StoreError::backend)?.map(|()| Self {
            jobs,
            changes,
            _closed: Closed(Mutex::new(reports)),
        })
    }

    pub(super) async fn run<T: Send + 'static>(
        &self,
        kind: JobKind,
        work: impl Fn(&mut Writes<'_>) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (job, result) = job::create_job(kind, work);
        // If the queue is full or the thread has ended, this drops the job, and `result` reports that.
        let _ = self.jobs.try_send(job);
        result.await.map_err(|_| StoreError::backend("the SQLite writer is stalled or has stopped"))?
    }
}
