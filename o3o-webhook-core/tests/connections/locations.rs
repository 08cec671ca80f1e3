//! An untidy SQLite location opens the same file or none.

use std::path::Path;

use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Inbox, Receiver, StoreError, store};

fn stores_in(folder: &Path) -> Vec<String> {
    let names = folder.read_dir().unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    names.filter(|name| !name.starts_with("o3o.db-")).collect()
}

async fn error(location: &str) -> String {
    crate::text(store::open(location).await.err().unwrap())
}

#[tokio::test]
async fn options_and_line_ends_are_no_part_of_the_name() {
    let folder = tempfile::tempdir().unwrap();
    let path = format!("{}/o3o.db", folder.path().display());
    let receiver = Receiver::new(testing::secrets(), store::open(&format!("sqlite:{path}?mode=rwc")).await.unwrap());
    receiver.enqueue(TestCallback::saved("k", 1).delivery()).await.unwrap();
    for ending in ["", "?mode=rwc", "?mode=rw", "?", "\n", "\r", " \r\n", "?mode=rwc\n"] {
        for start in ["sqlite:", "sqlite://", " sqlite: "] {
            let inbox = Inbox::new(store::open(&format!("{start}{path}{ending}")).await.unwrap());
            assert_eq!(inbox.list(0, 9).await.unwrap().len(), 1, "{start}{ending:?}");
        }
    }
    assert_eq!(stores_in(folder.path()), ["o3o.db"]);
}

#[tokio::test]
async fn what_cannot_be_honoured_creates_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let location = format!("sqlite:{}/o3o.db", folder.path().display());
    for option in ["mode=memory", "mode=ro", "mode=rwc&cache=shared"] {
        assert!(error(&format!("{location}?{option}")).await.ends_with("takes no option but mode=rwc or mode=rw"));
    }
    assert!(error(&format!("{location}\nNEXT=1")).await.ends_with("a line end or another control character in it"));
    assert!(matches!(store::open(&format!("{location}?mode=rw")).await, Err(StoreError::Missing(_))));
    assert!(matches!(store::open_existing(&format!("{location}?mode=rwc")).await, Err(StoreError::Missing(_))));
    assert_eq!(stores_in(folder.path()), [""; 0]);
}

#[tokio::test]
async fn a_store_under_the_untidy_name_is_not_left_behind() {
    for name in ["o3o.db?mode=rwc", "o3o.db\n"] {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), "").unwrap();
        let error = error(&format!("sqlite:{}/{name}", folder.path().display())).await;
        assert!(error.contains("exists and may hold events"), "{error}");
        assert_eq!(stores_in(folder.path()), [name]);
    }
}
