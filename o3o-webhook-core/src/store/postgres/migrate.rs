//! Creates the tables, or checks their format and that this session may use them.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Error, Transaction};

use super::database::{Database, column, failure};
use crate::store::error::StoreError;

pub(super) const SCHEMA: &str =
    concat!(include_str!("format-1.sql"), include_str!("format-2.sql"), include_str!("format-3.sql"));
pub(super) const UPGRADE_TO_FORMAT_2: &str = include_str!("format-2.sql");
pub(super) const UPGRADE_TO_FORMAT_3: &str = include_str!("format-3.sql");

/// Nobody waits on the start, and a serverless database may first have to wake up.
const START_LIMIT: Duration = Duration::from_secs(30);

const CREATE_MANUALLY: &str = "this role cannot create the tables: have an owner of the schema run \
    PostgresStore::SCHEMA (format-1.sql, format-2.sql, then format-3.sql) after SET o3o.application_role";
const UPGRADE_1_MANUALLY: &str = "this role cannot upgrade the tables from format 1: have their owner run \
    PostgresStore::UPGRADE_TO_FORMAT_2 (format-2.sql), then UPGRADE_TO_FORMAT_3 (format-3.sql)";
const UPGRADE_2_MANUALLY: &str = "this role cannot upgrade the tables from format 2: have their owner run \
    PostgresStore::UPGRADE_TO_FORMAT_3 (format-3.sql)";

/// What the session lacks of the rights that the store's statements need, one in a row.
const MISSING_RIGHTS: &str = "
    SELECT privilege || ' on ' || name
    FROM unnest('{o3o_subjects, o3o_inbox}'::text[]) name, unnest('{SELECT, INSERT, UPDATE, DELETE}'::text[]) privilege
    WHERE NOT has_table_privilege(name, privilege)
    UNION ALL SELECT 'EXECUTE on ' || proname FROM pg_proc
    WHERE proname ~ '^o3o_(clock|require_sync|prune|is_unexpired|insert_entries|(acquire|renew)_leases|commit_changes|list_due)$'
        AND pg_function_is_visible(oid) AND NOT has_function_privilege(oid, 'EXECUTE')
    UNION ALL SELECT 'a row security policy on ' || relname FROM pg_class c
    WHERE relname IN ('o3o_subjects', 'o3o_inbox') AND pg_table_is_visible(oid) AND row_security_active(oid)
        AND NOT EXISTS (SELECT FROM pg_policy WHERE polrelid = c.oid)
    ORDER BY 1";

impl Database {
    /// A tool does not `create`, and may get by with the right to read.
    pub(super) async fn migrate(&self, create: bool) -> Result<(), StoreError> {
        let deadline = Instant::now() + START_LIMIT;
        let mut connection = self.connection(deadline).await?;
        let migration = async {
            let transaction = connection.transaction().await.map_err(failure)?;
            // The functions rely on a new snapshot for each statement, and cannot ask for that themselves.
            let session = "SELECT current_setting('transaction_isolation'), current_setting('transaction_read_only')";
            let session = transaction.query_typed_one(session, &[]).await.map_err(failure)?;
            if create && column::<&str>(&session, 1)? == "on" {
                return Err(StoreError::backend(
                    "the session is read-only: connect to the primary, with default_transaction_read_only off",
                ));
            }
            if column::<&str>(&session, 0)? != "read committed" {
                return Err(StoreError::backend("set default_transaction_isolation to 'read committed' for this role"));
            }
            // Replicas that start together take turns. The number spells "o3o".
            transaction.batch_execute("SELECT pg_advisory_xact_lock(7287663)").await.map_err(failure)?;
            match stored_format(&transaction).await.map_err(failure)? {
                Some(1) => {
                    apply(&transaction, &[UPGRADE_TO_FORMAT_2, UPGRADE_TO_FORMAT_3].concat(), UPGRADE_1_MANUALLY)
                        .await?
                }
                Some(2) => apply(&transaction, UPGRADE_TO_FORMAT_3, UPGRADE_2_MANUALLY).await?,
                Some(found) => StoreError::check_format(found)?,
                None if create => apply(&transaction, SCHEMA, CREATE_MANUALLY).await?,
                None => return Err(StoreError::Missing("that database".to_owned())),
            }
            if create {
                check_rights(&transaction).await?;
            }
            transaction.commit().await.map_err(failure)
        };
        timeout_at(deadline, migration).await.map_err(|_| StoreError::Timeout)?
    }
}

async fn apply(transaction: &Transaction<'_>, sql: &str, by_hand: &str) -> Result<(), StoreError> {
    // The second means that the role may use no schema on its search path.
    let refusals = [SqlState::INSUFFICIENT_PRIVILEGE, SqlState::INVALID_SCHEMA_NAME];
    transaction.batch_execute(sql).await.map_err(|error| match error.as_db_error() {
        Some(server) if refusals.contains(server.code()) => {
            StoreError::backend(format!("{by_hand}. Postgres says: {}", server.message()))
        }
        _ => failure(error),
    })
}

async fn check_rights(transaction: &Transaction<'_>) -> Result<(), StoreError> {
    let rows = transaction.query_typed(MISSING_RIGHTS, &[]).await.map_err(failure)?;
    let missing = rows.iter().map(|row| column(row, 0)).collect::<Result<Vec<&str>, _>>()?;
    if missing.is_empty() {
        Ok(())
    } else {
        Err(StoreError::backend(format!("this role lacks {}", missing.join(", "))))
    }
}

async fn stored_format(transaction: &Transaction<'_>) -> Result<Option<i64>, Error> {
    // Not `to_regclass`, whose cache can predate the lock that we waited for.
    let table = "SELECT FROM pg_class WHERE relname = 'o3o_format' AND pg_table_is_visible(oid)";
    if transaction.query_typed(table, &[]).await?.is_empty() {
        return Ok(None);
    }
    transaction.query_typed_one("SELECT version FROM o3o_format", &[]).await?.try_get(0).map(Some)
}
