//! The file on disk: moved under a running process, copied after a stop, and its log.

use std::fs;
use std::path::{Path, PathBuf};

use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Code, Inbox, Receiver, SqliteStore};
use rusqlite::Connection;

use crate::shared::enqueue;
use crate::sqlite::place;

fn open(path: &Path) -> Receiver {
    Receiver::new(testing::secrets(), SqliteStore::open(path).unwrap())
}

fn neighbour(path: &Path, ending: &str) -> PathBuf {
    format!("{}{ending}", path.display()).into()
}

async fn entries_in_a_copy(path: &Path) -> u64 {
    let (_folder, copy) = place();
    fs::copy(path, &copy).unwrap();
    let check = Connection::open(&copy).unwrap().query_row("PRAGMA integrity_check", [], |row| row.get(0));
    assert_eq!(check, Ok("ok".to_owned()));
    Inbox::new(SqliteStore::open_existing(copy).unwrap()).count().await.unwrap().ready
}

#[cfg(unix)]
#[tokio::test]
async fn nothing_is_accepted_while_a_file_is_gone_or_replaced() {
    for ending in ["", "-wal", "-shm"] {
        let (folder, path) = place();
        let (receiver, file, aside) = (open(&path), neighbour(&path, ending), folder.path().join("aside"));
        let is_refused = async |how: &str| {
            let refusal = receiver.enqueue(TestCallback::saved("k", 2).delivery()).await.unwrap_err();
            assert_eq!(refusal.code(), Code::StoreUnavailable);
            let cause = format!(".db{ending}\" was {how} while in use: restart this process");
            assert!(refusal.to_string().ends_with(&cause), "{refusal}");
        };
        enqueue(&receiver, ["k"]).await;
        fs::rename(&file, &aside).unwrap();
        is_refused("deleted or moved").await;
        fs::write(&file, "another").unwrap();
        is_refused("replaced").await;
        assert_eq!(fs::read(&file).unwrap(), b"another");
        fs::rename(&aside, &file).unwrap();
        enqueue(&receiver, ["back"]).await;
    }
}

#[tokio::test]
async fn the_file_alone_is_whole_after_a_shutdown_or_a_drain_and_what_follows() {
    for drains in [false, true] {
        let (_folder, path) = place();
        let receiver = open(&path);
        enqueue(&receiver, 0..40).await;
        if drains {
            receiver.drain().await
        } else {
            receiver.shutdown().await
        }
        assert_eq!(entries_in_a_copy(&path).await, 40);
        enqueue(&receiver, ["before the server stopped"]).await;
        assert_eq!(entries_in_a_copy(&path).await, 41);
    }
}

#[test]
fn the_end_of_the_runtime_closes_the_file() {
    for _ in 0..10 {
        let ((folder, path), runtime) = (place(), tokio::runtime::Runtime::new().unwrap());
        runtime.block_on(async {
            let receiver = open(&path);
            enqueue(&receiver, 0..10).await;
            tokio::spawn(async move {
                std::future::pending::<()>().await;
                drop(receiver)
            });
        });
        drop(runtime);
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
        assert_eq!(tokio::runtime::Runtime::new().unwrap().block_on(entries_in_a_copy(&path)), 10);
    }
}

/// With its checkpoints off, an application fills the log. A checkpoint is the only write to the main file.
#[tokio::test]
async fn a_checkpoint_waits_for_the_write_lock_and_then_bounds_the_log() {
    let (_folder, path) = place();
    let receiver = open(&path);
    enqueue(&receiver, ["first"]).await;
    let (size, application) = (|ending| neighbour(&path, ending).metadata().unwrap().len(), Connection::open(&path));
    let (application, before) = (application.unwrap(), size(""));
    let fill = "PRAGMA wal_autocheckpoint = 0; CREATE TABLE big AS SELECT zeroblob(20000000); BEGIN IMMEDIATE";
    application.execute_batch(fill).unwrap();
    // Long enough for the idle writer to look at the log.
    tokio::time::sleep(std::time::Duration::from_secs(7)).await;
    assert_eq!(size(""), before);

    application.execute_batch("COMMIT").unwrap();
    enqueue(&receiver, 0..3).await;
    assert!(size("") > 20_000_000);
    assert_eq!(size("-wal"), 16 << 20);
}

#[tokio::test]
async fn a_backup_of_a_running_store_opens() {
    let ((_folder, path), (_other, backup)) = (place(), place());
    let receiver = open(&path);
    enqueue(&receiver, 0..5).await;
    Connection::open(&path).unwrap().execute("VACUUM INTO ?", [backup.to_str()]).unwrap();
    assert_eq!(entries_in_a_copy(&backup).await, 5);
}
