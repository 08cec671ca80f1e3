//! One lock for each subject that this process works on.
//!
//! It is held from before a lease is requested until its execution ends. So a process never takes over its own
//! lease, whatever the store's clock says, and only one of its callers polls the store for a subject.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::store::Subject;

#[derive(Default)]
pub(crate) struct SubjectLocks {
    held: Mutex<HashMap<Subject, LockState>>,
    pub(super) worker_wakeup: Arc<Notify>,
    pub(super) inline_retry_wakeup: Arc<Notify>,
}

#[derive(Default)]
struct LockState {
    /// By descending priority, then in order of arrival.
    waiters: VecDeque<(Priority, oneshot::Sender<()>)>,
    must_wake_dispatchers: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Priority {
    Request,
    Command,
}

/// Dropping it, even while it waits, passes the lock on.
pub(crate) struct SubjectLock {
    locks: Arc<SubjectLocks>,
    subject: Subject,
    pending: Option<oneshot::Receiver<()>>,
}

impl SubjectLocks {
    pub(super) fn try_lock(self: &Arc<Self>, subject: &Subject) -> Option<SubjectLock> {
        let mut held = self.held.lock();
        let Entry::Vacant(vacant) = held.entry(subject.clone()) else { return None };
        vacant.insert(LockState::default());
        Some(SubjectLock { locks: self.clone(), subject: subject.clone(), pending: None })
    }

    pub(crate) async fn lock(self: &Arc<Self>, subject: &Subject, priority: Priority) -> SubjectLock {
        let mut lock = SubjectLock { locks: self.clone(), subject: subject.clone(), pending: None };
        match self.held.lock().entry(subject.clone()) {
            Entry::Vacant(vacant) => _ = vacant.insert(LockState::default()),
            Entry::Occupied(state) => {
                let (waiters, (sender, receiver)) = (&mut state.into_mut().waiters, oneshot::channel());
                waiters.insert(waiters.partition_point(|(other, _)| *other >= priority), (priority, sender));
                lock.pending = Some(receiver);
            }
        }
        if let Some(pending) = &mut lock.pending {
            // The sender is dropped only by being used.
            let _ = pending.await;
        }
        lock.pending = None;
        lock
    }

    pub(crate) fn wake_dispatchers(&self) {
        self.worker_wakeup.notify_one();
        self.inline_retry_wakeup.notify_one();
    }

    /// For a subject that has been scheduled. A dispatcher could not start it while it is locked.
    pub(crate) fn wake_dispatchers_when_unlocked(&self, subject: &Subject) {
        let is_locked = self.held.lock().get_mut(subject).map(|state| state.must_wake_dispatchers = true).is_some();
        if !is_locked {
            self.wake_dispatchers();
        }
    }
}

impl SubjectLock {
    pub(super) fn has_waiter(&self, min_priority: Priority) -> bool {
        let held = self.locks.held.lock();
        let first = held.get(&self.subject).and_then(|state| state.waiters.iter().find(|(_, it)| !it.is_closed()));
        first.is_some_and(|(priority, _)| *priority >= min_priority)
    }
}

impl Drop for SubjectLock {
    fn drop(&mut self) {
        let mut held = self.locks.held.lock();
        let is_holder = self.pending.take().is_none_or(|mut pending| pending.try_recv().is_ok());
        if is_holder && let Entry::Occupied(mut state) = held.entry(self.subject.clone()) {
            while let Some((_, next)) = state.get_mut().waiters.pop_front() {
                if next.send(()).is_ok() {
                    return;
                }
            }
            if state.remove().must_wake_dispatchers {
                self.locks.wake_dispatchers();
            }
        }
    }
}
