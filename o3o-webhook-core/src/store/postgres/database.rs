//! Runs statements on a pool, each within a time limit.

use std::time::Duration;

use deadpool_postgres::{Object, Pool};
use tokio::time::{Instant, timeout_at};
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::types::{FromSql, ToSql, Type};
use tokio_postgres::{Error, Row};

use super::checkout::{Checkout, InUse};
use crate::store::StoreError;

pub(super) const TIME_LIMIT: Duration = Duration::from_secs(4);

pub(super) type Param<'a> = (&'a (dyn ToSql + Sync), Type);
type Answer = Result<Vec<Row>, Error>;

#[derive(Clone)]
pub(super) struct Database {
    checkout: Checkout,
}

impl Database {
    pub(super) fn new(pool: Pool) -> Self {
        Self { checkout: Checkout::new(pool) }
    }

    /// An unnamed statement: pgbouncer cannot route a prepared one.
    ///
    /// It must be safe to send twice. If its connection is lost, it is sent again and may already have run.
    pub(super) async fn query(&self, sql: &str, params: &[Param<'_>]) -> Result<Vec<Row>, StoreError> {
        let deadline = Instant::now() + TIME_LIMIT;
        match self.send(sql, params, deadline).await? {
            Err(error) if spoils_connection(&error) => self.send(sql, params, deadline).await?,
            answer => answer,
        }
        .map_err(failure)
    }

    pub(super) async fn connection(&self, deadline: Instant) -> Result<Object, StoreError> {
        self.checkout.get(deadline).await
    }

    /// The outer error is a failure to connect, or silence.
    async fn send(&self, sql: &str, params: &[Param<'_>], deadline: Instant) -> Result<Answer, StoreError> {
        let connection = InUse::new(self.connection(deadline).await?);
        let answer = timeout_at(deadline, connection.get().query_typed(sql, params)).await;
        if answer.as_ref().is_ok_and(|answer| !answer.as_ref().is_err_and(spoils_connection)) {
            self.checkout.note_answer(&connection.keep());
        } else {
            self.checkout.close_idle();
        }
        answer.map_err(|_| StoreError::Timeout)
    }
}

/// Whether the connection is broken, or leads to a primary that has become a replica.
fn spoils_connection(error: &Error) -> bool {
    error.as_db_error().is_none_or(|server| {
        matches!(server.parsed_severity(), Some(Severity::Fatal | Severity::Panic))
            // The class of connection faults, in which a pooler reports that it lost the server.
            || server.code().code().starts_with("08")
            || *server.code() == SqlState::READ_ONLY_SQL_TRANSACTION
    })
}

pub(super) fn column<'a, T: FromSql<'a>>(row: &'a Row, index: usize) -> Result<T, StoreError> {
    row.try_get(index).map_err(failure)
}

pub(super) fn failure(error: Error) -> StoreError {
    match error.as_db_error() {
        Some(server) if *server.code() == SqlState::DISK_FULL => StoreError::Full,
        Some(server) if *server.code() == SqlState::LOCK_NOT_AVAILABLE => StoreError::Busy,
        // Without its detail, which can quote a row and so a signed link.
        Some(server) => StoreError::backend(format!("Postgres says: {} ({})", server.message(), server.code().code())),
        None => StoreError::backend(error),
    }
}
