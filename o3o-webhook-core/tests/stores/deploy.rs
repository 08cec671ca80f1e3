//! A replica of an older release runs on after the migration. The statements with which it would store an event
//! are replayed here, on a connection that has used them before, and must fail so that it responds 503.

use o3o_webhook_core::{PostgresStore, SqliteStore};
use rusqlite::Connection;

use crate::postgres::{client, database};

#[test]
fn older_release_cannot_write_to_migrated_sqlite_file() {
    // Both releases begin every insertion, lease and commit by looking up the subject in this table.
    let first_statement = "SELECT id, token, wake_at FROM o3o_active WHERE subject = x'00'";
    for fixture in [&include_bytes!("fixtures/format-1.sqlite")[..], include_bytes!("fixtures/format-2.sqlite")] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, fixture).unwrap();
        let old = Connection::open(&file).unwrap();
        let mut prepared = old.prepare(first_statement).unwrap();
        assert_eq!(prepared.exists([]), Ok(false));
        // An invalid view of the application's must not stop the migration.
        old.execute_batch("CREATE VIEW report AS SELECT * FROM dropped_table").unwrap();
        let _new = SqliteStore::open(&file).unwrap();
        assert_eq!(prepared.exists([]).unwrap_err().to_string(), "no such table: o3o_active");
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn older_release_cannot_write_to_migrated_postgres_database() {
    let table = [
        (include_str!("fixtures/format-1.sql"), [("o3o_record", 6), ("o3o_lease", 4)]),
        (include_str!("fixtures/format-2.sql"), [("o3o_record_2", 7), ("o3o_lease_2", 9)]),
    ];
    for (dump, functions) in table {
        let url = database("O3O_TEST_POSTGRES").await;
        client(&url).await.batch_execute(dump).await.unwrap();
        let (old, calls) = (
            client(&url).await,
            functions.map(|(name, arity)| format!("SELECT {name}({})", vec!["'{}'"; arity].join(", "))),
        );
        old.batch_execute(&calls.join(";")).await.unwrap();
        PostgresStore::connect(&url).await.unwrap();
        for call in calls {
            let error = old.batch_execute(&call).await.unwrap_err();
            assert_eq!(error.code(), Some(&tokio_postgres::error::SqlState::UNDEFINED_FUNCTION), "{call}");
        }
    }
}
