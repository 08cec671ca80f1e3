//! Who may use the tables, and what the start says to a role that may not.

use o3o_webhook_core::{Inbox, PostgresStore, store};
use tokio_postgres::Client;

use crate::postgres::{client, database};
use crate::shared::{self, cause};

const FORMAT_1: &str = include_str!("fixtures/format-1.sql");

/// A new database with its owner's connection, and a new role with its URL.
struct Site {
    url: String,
    owner: Client,
    role: String,
    role_url: String,
}

impl Site {
    async fn new() -> Self {
        let (url, role) = (database("O3O_TEST_POSTGRES").await, format!("App-{}", fastrand::u64(..)));
        let site = Self { owner: client(&url).await, role_url: url.replace("o3o@", &format!("{role}@")), url, role };
        site.run("CREATE ROLE {role} LOGIN").await;
        for shared in ["anon", "authenticated"] {
            let create = format!("CREATE ROLE {shared}; EXCEPTION WHEN duplicate_object OR unique_violation THEN NULL");
            site.run(&format!("DO $$ BEGIN {create}; END $$")).await;
        }
        site
    }

    async fn run(&self, sql: &str) {
        let sql = sql.replace("{role}", &format!("\"{}\"", self.role));
        self.owner.batch_execute(&format!("{sql}; RESET search_path")).await.unwrap();
    }

    /// The tables, views and sequences on which a role has any right.
    async fn open_to(&self, role: &str) -> Vec<String> {
        let sql = "SELECT relname::text FROM pg_class WHERE relname LIKE 'o3o%' AND relkind IN ('r', 'v', 'S')
            AND has_table_privilege($1::text::name, oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE, TRIGGER') ORDER BY 1";
        self.owner.query(sql, &[&role]).await.unwrap().iter().map(|row| row.get(0)).collect()
    }

    async fn refusal(&self) -> String {
        cause(PostgresStore::connect(&self.role_url).await.unwrap_err())
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn default_privileges_open_nothing_that_the_store_creates() {
    let site = Site::new().await;
    for kind in ["TABLES", "SEQUENCES", "FUNCTIONS"] {
        site.run(&format!("ALTER DEFAULT PRIVILEGES GRANT ALL ON {kind} TO PUBLIC, anon, {{role}}")).await;
    }
    shared::text_is_unchanged(PostgresStore::connect(&site.url).await.unwrap()).await;
    for role in [&site.role, "anon"] {
        assert_eq!(site.open_to(role).await, [""; 0]);
        let definers = "SELECT FROM pg_proc WHERE proname LIKE 'o3o%' AND prosecdef
            AND has_function_privilege($1::text::name, oid, 'EXECUTE')";
        assert!(site.owner.query(definers, &[&role]).await.unwrap().is_empty());
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn the_named_role_gets_all_that_it_needs() {
    let site = Site::new().await;
    site.run("ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC").await;
    site.run(&format!("SET o3o.application_role = '{}'; {}", site.role, PostgresStore::SCHEMA)).await;
    assert_eq!(site.open_to(&site.role).await, ["o3o_completions", "o3o_format", "o3o_inbox", "o3o_subjects"]);
    shared::check_database(&site.role_url).await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn an_upgrade_keeps_and_extends_grants_except_those_to_anybody() {
    for is_by_hand in [false, true] {
        let site = Site::new().await;
        site.run(FORMAT_1).await;
        site.run(
            "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}, PUBLIC, anon, authenticated;
            GRANT SELECT ON o3o_inbox TO pg_monitor;
            ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO anon",
        )
        .await;
        if is_by_hand {
            site.run(PostgresStore::UPGRADE_TO_FORMAT_2).await;
            site.run(PostgresStore::UPGRADE_TO_FORMAT_3).await;
        } else {
            PostgresStore::connect(&site.url).await.unwrap();
        }
        for anybody in ["public", "anon", "authenticated"] {
            assert_eq!(site.open_to(anybody).await, [""; 0], "{anybody}");
        }
        assert_eq!(site.open_to("pg_monitor").await, ["o3o_completions", "o3o_inbox"]);
        let may_complete = "SELECT rolname::text FROM pg_roles WHERE rolname IN ($1::text, 'pg_monitor')
            AND has_table_privilege(oid, 'o3o_completions', 'INSERT')";
        assert_eq!(site.owner.query_one(may_complete, &[&site.role]).await.unwrap().get::<_, &str>(0), site.role);
        crate::formats::format_1_opens_whole(PostgresStore::connect(&site.role_url).await.unwrap()).await;
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn the_start_names_what_the_role_lacks() {
    let read_only = "the session is read-only: connect to the primary, with default_transaction_read_only off";
    let faults = [
        ("REVOKE DELETE ON o3o_inbox FROM {role}", "this role lacks DELETE on o3o_inbox"),
        ("REVOKE UPDATE ON o3o_subjects FROM {role}", "this role lacks UPDATE on o3o_subjects"),
        ("REVOKE ALL ON FUNCTION o3o_renew_leases FROM PUBLIC, {role}", "this role lacks EXECUTE on o3o_renew_leases"),
        ("ALTER TABLE o3o_inbox ENABLE ROW LEVEL SECURITY", "this role lacks a row security policy on o3o_inbox"),
        ("REVOKE ALL ON o3o_format FROM {role}", "Postgres says: permission denied for table o3o_format (42501)"),
        ("ALTER ROLE {role} SET default_transaction_read_only = on", read_only),
    ];
    for (fault, expected) in faults {
        let site = Site::new().await;
        site.run(&format!("SET o3o.application_role = '{}'; {}; {fault}", site.role, PostgresStore::SCHEMA)).await;
        assert_eq!(site.refusal().await, expected);
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_role_that_cannot_migrate_is_told_which_sql_to_run() {
    let site = Site::new().await;
    site.run("REVOKE CREATE ON SCHEMA public FROM PUBLIC").await;
    assert_eq!(
        site.refusal().await,
        "this role cannot create the tables: have an owner of the schema run PostgresStore::SCHEMA (format-1.sql, \
         format-2.sql, then format-3.sql) after SET o3o.application_role. Postgres says: permission denied for schema public"
    );
    site.run(&format!("{FORMAT_1}; GRANT ALL ON ALL TABLES IN SCHEMA public TO {{role}}")).await;
    assert_eq!(
        site.refusal().await,
        "this role cannot upgrade the tables from format 1: have their owner run PostgresStore::UPGRADE_TO_FORMAT_2 \
         (format-2.sql), then UPGRADE_TO_FORMAT_3 (format-3.sql). Postgres says: must be owner of table o3o_subjects"
    );
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_tool_needs_only_to_read() {
    let site = Site::new().await;
    site.run(&format!("{}; GRANT SELECT ON ALL TABLES IN SCHEMA public TO {{role}}", PostgresStore::SCHEMA)).await;
    site.run("ALTER ROLE {role} SET default_transaction_read_only = on").await;
    let inbox = Inbox::new(store::open_existing(&site.role_url).await.unwrap());
    assert!(inbox.list(0, 9).await.unwrap().is_empty());
}
