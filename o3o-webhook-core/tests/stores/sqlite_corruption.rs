//! One page of the file is overwritten.

use std::path::Path;

use futures_util::future::join_all;
use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Code, Outcome, Receiver, SqliteStore};
use rusqlite::Connection;

use crate::shared::{enqueue, send, work};

fn list_keys() -> impl Iterator<Item = String> {
    (0..300).map(|index| format!("document-{index:03}"))
}

/// Runs `steps` as one process would, to its exit.
fn run_process<T>(path: &Path, steps: impl AsyncFnOnce(Receiver) -> T) -> T {
    let receiver = Receiver::new(testing::secrets(), SqliteStore::open(path).unwrap());
    tokio::runtime::Runtime::new().unwrap().block_on(steps(receiver))
}

/// Overwrites the first leaf page of a table or index, and returns how many rows it had.
fn corrupt_first_leaf(path: &Path, tree: &str) -> usize {
    let sql =
        "SELECT (pageno - 1) * pgsize, pgsize, ncell FROM dbstat WHERE name = ? AND pagetype = 'leaf' ORDER BY path";
    let (offset, size, row_count): (u32, u32, u32) =
        Connection::open(path).unwrap().query_row(sql, [tree], |row| row.try_into()).unwrap();
    let mut bytes = std::fs::read(path).unwrap();
    bytes[offset as usize..][..size as usize].fill(0xA5);
    std::fs::write(path, bytes).unwrap();
    row_count as usize
}

fn read_schema(path: &Path) -> Vec<(String, i64)> {
    let connection = Connection::open(path).unwrap();
    let mut statement = connection.prepare("SELECT name, rootpage FROM sqlite_master").unwrap();
    statement.query_map([], |row| row.try_into()).unwrap().map(Result::unwrap).collect()
}

#[test]
fn corrupt_page_rejects_only_its_documents_and_names_file_and_recovery() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let send_all = async |receiver: Receiver, version| {
        join_all(list_keys().map(|key| send(&receiver, TestCallback::saved(&key, version)))).await
    };
    run_process(file.path(), async |receiver| send_all(receiver, 1).await);
    let (corrupt_count, schema) = (corrupt_first_leaf(file.path(), "o3o_state"), read_schema(file.path()));

    let results = run_process(file.path(), async |receiver| send_all(receiver, 2).await);
    // A write to one of the next two pages may rebalance the corrupt one.
    assert!(results[..corrupt_count].iter().all(Result::is_err) && 3 * corrupt_count < 200);
    assert!(results[3 * corrupt_count + 2..].iter().all(|result| *result == Ok(Outcome::Handled(()))));
    for refusal in results.iter().filter_map(|result| result.as_ref().err()) {
        let text = refusal.to_string();
        assert_eq!(refusal.code(), Code::StoreUnavailable);
        assert!(text.contains(&format!("{:?} is corrupt", file.path())) && text.contains("sqlite3's .dump"), "{text}");
    }
    assert_eq!(read_schema(file.path()), schema);
}

#[test]
#[ignore = "needs the sqlite3 program"]
fn documented_recovery_keeps_every_entry_outside_corrupt_page() {
    let (_, section) = include_str!("../../../docs/sqlite.md").split_once("## Corruption").unwrap();
    let script = section.split("```").nth(1).unwrap().strip_prefix("sh").unwrap();
    for tree in ["o3o_inbox", "o3o_inbox_queue", "o3o_subjects_due", "o3o_subjects"] {
        let directory = tempfile::tempdir().unwrap();
        let [corrupt, recovered] = ["o3o.db", "new.db"].map(|name| directory.path().join(name));
        run_process(&corrupt, async |receiver| enqueue(&receiver, list_keys()).await);
        let row_count = corrupt_first_leaf(&corrupt, tree);
        let mut command = std::process::Command::new("sh");
        assert!(command.args(["-c", script]).current_dir(&directory).output().unwrap().status.success());

        let expected: Vec<_> = list_keys().skip(if tree == "o3o_inbox" { row_count } else { 0 }).collect();
        assert_eq!(run_process(&recovered, async |receiver| work(&receiver).await), expected, "{tree}");
    }
}
