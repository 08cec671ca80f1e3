//! Takes a connection that works from a pool, which may be the application's own.

use std::sync::Arc;
use std::time::Duration;

use deadpool_postgres::{Object, ObjectId, Pool, PoolError, TimeoutType};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_postgres::error::SqlState;

use crate::base::error_text::describe;
use crate::store::StoreError;

/// A connection that answered this recently is used untested, so a busy store makes no extra round trip.
const TRUSTED_FOR: Duration = Duration::from_secs(1);
/// Leaves most of a call's time for a new connection and the statement.
const PING_LIMIT: Duration = Duration::from_secs(1);
/// How long calls share the open connections before the server is asked for another.
const SHARE_FOR: Duration = Duration::from_secs(2);
/// The pool cannot wait for a connection without trying to open one, so the first in line polls it.
const POLL: Duration = Duration::from_millis(1);
/// Between requests for a first connection, while other clients hold all that the server allows.
const REDIAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) struct Checkout {
    pool: Pool,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    answered: Mutex<Vec<(ObjectId, Instant)>>,
    refused_at: Mutex<Option<Instant>>,
    line: tokio::sync::Mutex<()>,
}

/// A connection with a statement under way. Unless it is kept, it is closed: the next user would wait behind it.
pub(super) struct InUse(Option<Object>);

impl Checkout {
    pub(super) fn new(pool: Pool) -> Self {
        Self { pool, state: Arc::default() }
    }

    pub(super) async fn get(&self, deadline: Instant) -> Result<Object, StoreError> {
        let mut cause = StoreError::Timeout;
        let search = async {
            loop {
                if let Some(connection) = self.tested(self.any(&mut cause).await?).await {
                    return Ok(connection);
                }
                self.close_idle();
            }
        };
        timeout_at(deadline, search).await.unwrap_or(Err(cause))
    }

    pub(super) fn note_answer(&self, connection: &Object) {
        let (id, mut answered) = (Object::id(connection), self.state.answered.lock());
        answered.retain(|&(other, time)| other != id && time.elapsed() < TRUSTED_FOR);
        answered.push((id, Instant::now()));
    }

    /// What ended one connection has probably ended the others, and finding out one by one takes too long.
    pub(super) fn close_idle(&self) {
        drop(self.pool.retain(|_, _| false));
    }

    async fn tested(&self, connection: Object) -> Option<Object> {
        let is_recent = |&(id, time): &(_, Instant)| id == Object::id(&connection) && time.elapsed() < TRUSTED_FOR;
        if Object::metrics(&connection).recycle_count == 0 || self.state.answered.lock().iter().any(is_recent) {
            return Some(connection);
        }
        let connection = InUse::new(connection);
        timeout(PING_LIMIT, connection.get().batch_execute("")).await.ok()?.ok()?;
        Some(connection.keep())
    }

    /// Waits while the server allows no new connection. `cause` is what to report if that goes on too long.
    async fn any(&self, cause: &mut StoreError) -> Result<Object, StoreError> {
        loop {
            let _turn = self.wait_in_line().await;
            let error = match self.pool.get().await {
                Ok(connection) => return Ok(connection),
                Err(PoolError::Backend(error)) => error,
                Err(PoolError::Timeout(TimeoutType::Create)) => {
                    return Err(StoreError::backend("Postgres did not complete a connection within connect_timeout"));
                }
                Err(error) => return Err(StoreError::backend(error)),
            };
            let (has_none, is_limit) =
                (self.pool.status().size == 0, error.code() == Some(&SqlState::TOO_MANY_CONNECTIONS));
            *cause = StoreError::backend(error);
            // With connections open, any refusal is waited out: a pooler has its own code for its limit.
            if has_none && !is_limit {
                return Err(cause.clone());
            }
            if self.state.refused_at.lock().replace(Instant::now()).is_none() {
                tracing::warn!(error = describe(cause), "Postgres refused a connection, so calls wait for one");
            }
            if has_none {
                sleep(REDIAL).await;
            }
        }
    }

    /// After a refusal, waits until a connection is free, in the order of arrival.
    async fn wait_in_line(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        let is_sharing = || self.state.refused_at.lock().is_some_and(|time| time.elapsed() < SHARE_FOR);
        if !is_sharing() {
            return None;
        }
        let turn = self.state.line.lock().await;
        while is_sharing() && matches!(self.pool.status(), status if status.size > 0 && status.available == 0) {
            sleep(POLL).await;
        }
        Some(turn)
    }
}

impl InUse {
    pub(super) fn new(connection: Object) -> Self {
        Self(Some(connection))
    }

    pub(super) fn get(&self) -> &Object {
        self.0.as_ref().expect("only `keep` and `drop` take it")
    }

    pub(super) fn keep(mut self) -> Object {
        self.0.take().expect("only `keep` and `drop` take it")
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}
