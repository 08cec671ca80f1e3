use std::path::PathBuf;

use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Code, Outcome, Receiver, SqliteStore, StoreError};
use tempfile::TempDir;

use crate::shared::{self, send};

pub fn place() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("kho ?dữ liệu.db");
    (folder, path)
}

#[tokio::test(flavor = "multi_thread")]
async fn it_conforms() {
    let (_folder, path) = place();
    shared::check_database(&format!("sqlite:{}", path.with_file_name("suite.db").display())).await;
    shared::text_is_unchanged(SqliteStore::open(&path).unwrap()).await;
    shared::pruning_reaches_every_slice(SqliteStore::open(&path).unwrap()).await;
}

#[test]
fn a_newer_format_and_a_foreign_file_are_refused_untouched() {
    let (folder, path) = place();
    let newer = "CREATE TABLE o3o_format (version); INSERT INTO o3o_format VALUES (4);";
    rusqlite::Connection::open(&path).unwrap().execute_batch(newer).unwrap();
    let before = std::fs::read(&path).unwrap();
    assert!(matches!(SqliteStore::open(&path), Err(StoreError::NewerFormat { found: 4, supported: 3 })));
    assert_eq!((std::fs::read(&path).unwrap(), folder.path().read_dir().unwrap().count()), (before, 1));

    std::fs::write(&path, "a letter, and no database at all").unwrap();
    assert!(format!("{:?}", SqliteStore::open(&path).unwrap_err()).contains("not a database"));
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "a letter, and no database at all");
}

#[test]
fn a_wrong_path_creates_nothing() {
    let (folder, path) = place();
    assert!(matches!(SqliteStore::open_existing(&path), Err(StoreError::Missing(_))));
    for (path, cause) in [(path.join("below"), "cannot create"), (":memory:".into(), "MemoryStore")] {
        assert!(format!("{:?}", SqliteStore::open(path).unwrap_err()).contains(cause));
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[cfg(unix)]
#[test]
fn only_the_owner_can_read_the_files() {
    let (folder, path) = place();
    let _store = SqliteStore::open(path).unwrap();
    let mode = |file: std::io::Result<std::fs::DirEntry>| {
        std::os::unix::fs::MetadataExt::mode(&file.unwrap().metadata().unwrap())
    };
    assert_eq!(folder.path().read_dir().unwrap().map(mode).collect::<Vec<_>>(), [0o100_600; 3]);
}

#[test]
fn many_may_create_one_file_at_once() {
    for _ in 0..10 {
        let (_folder, path) = place();
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| SqliteStore::open(&path).unwrap());
            }
        });
    }
}

#[tokio::test]
async fn a_locked_file_is_a_refusal_and_service_resumes() {
    let (_folder, path) = place();
    let receiver = Receiver::new(testing::secrets(), SqliteStore::open(&path).unwrap());
    let other = rusqlite::Connection::open(&path).unwrap();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();
    assert_eq!(
        receiver.enqueue(TestCallback::saved("k", 1).delivery()).await.unwrap_err().code(),
        Code::StoreUnavailable
    );
    drop(other);
    assert_eq!(send(&receiver, TestCallback::saved("k", 1)).await, Ok(Outcome::Handled(())));
}

#[tokio::test]
async fn a_lease_leaves_no_row_behind() {
    let (_folder, path) = place();
    let receiver = Receiver::new(testing::secrets(), SqliteStore::open(&path).unwrap());
    // Several, since the first may be tidied up by the pruning at start.
    for key in 0..20 {
        assert_eq!(send(&receiver, TestCallback::saved(&key.to_string(), 1)).await, Ok(Outcome::Handled(())));
    }
    let file = rusqlite::Connection::open(&path).unwrap();
    assert_eq!(file.query_row("SELECT count(*) FROM o3o_subjects", [], |row| row.get(0)), Ok(0));
}

#[tokio::test]
async fn a_worker_needs_no_poll_for_what_another_process_records() {
    let (_folder, path) = place();
    let open = || Receiver::new(testing::secrets(), SqliteStore::open(&path).unwrap());
    let (recorder, receiver) = (open(), open());
    shared::enqueue(&receiver, ["its own"]).await;
    let record = async {
        for key in ["a", "b", "c"] {
            shared::until_live(&recorder, 0).await;
            shared::enqueue(&recorder, [key]).await;
        }
        shared::until_live(&recorder, 0).await;
    };
    let worker = o3o_webhook_core::Worker::new(receiver, async |_| Ok(()));
    worker.poll_interval(std::time::Duration::from_secs(3600)).run(record).await;
}
