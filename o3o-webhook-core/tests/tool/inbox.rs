use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{HandlerError, Receiver, SqliteStore, Worker};
use serde_json::Value;

use crate::{Run, app, tool};

/// A running application with dead letters 1 and 2, and an untried entry 3.
struct Stuck {
    receiver: Receiver,
    folder: tempfile::TempDir,
}

impl Stuck {
    async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let receiver = Receiver::new(testing::secrets(), SqliteStore::open(folder.path().join("o3o.db")).unwrap());
        for callback in [TestCallback::saved("合同 Ho\u{31B}\u{323}p", 2), TestCallback::job_done("a\n\x1b[2J\u{9b}b")]
        {
            receiver
                .handle(callback.delivery(), async |_| Err::<(), _>(HandlerError::permanent("hết chỗ")))
                .await
                .unwrap();
        }
        receiver.enqueue(TestCallback::closed("k", 0).delivery()).await.unwrap();
        Self { receiver, folder }
    }

    async fn run(&self, arguments: &[&str]) -> Run {
        let store = format!("sqlite:{}/o3o.db", self.folder.path().display());
        tool(&[&["inbox"], arguments, &["--store", &store]].concat()).await
    }

    async fn states(&self) -> String {
        let rows: Vec<Value> = serde_json::from_str(&self.run(&["list", "--json"]).await.ok()).unwrap();
        rows.iter()
            .map(|row| format!("{} {}", row["id"], row["state"].as_str().unwrap()))
            .collect::<Vec<_>>()
            .join(", ")
    }
}

#[tokio::test]
async fn list_and_show_keep_text_unchanged_and_harmless() {
    let stuck = Stuck::new().await;
    let table = stuck.run(&["list"]).await.ok();
    assert!(
        table.lines().count() == 4 && table.contains("合同 Ho\u{31B}\u{323}p") && table.contains("hết chỗ"),
        "{table}"
    );
    assert!(table.contains(r"a\u000a\u001b[2J\u009bb"), "{table}");
    assert!(stuck.run(&["show", "1"]).await.ok().contains("Kế hoạch quý.docx"));
    let shown: Value = serde_json::from_str(&stuck.run(&["show", "2", "--json"]).await.ok()).unwrap();
    assert!(shown["body"]["job"]["id"] == "a\n\x1b[2J\u{9b}b" && shown["attempts"] == 1, "{shown}");

    let rescued = stuck.folder.path().join("body.json");
    stuck.run(&["show", "1", "--save-body", rescued.to_str().unwrap()]).await.ok();
    assert!(std::fs::read_to_string(rescued).unwrap().contains("&sig="));

    let page = stuck.run(&["list", "--dead", "--limit", "1"]).await;
    assert!(page.stderr.contains("--after 1") && page.ok().lines().count() == 2);
    assert_eq!(stuck.run(&["list", "--namespace", "other", "--json"]).await.ok(), "[]\n");
}

#[tokio::test]
async fn retry_and_discard_change_only_what_they_name() {
    let stuck = Stuck::new().await;
    stuck.run(&["discard", "1", "99"]).await.fails_with("no entry 99");
    assert_eq!(stuck.states().await, "1 dead, 2 dead, 3 ready");
    stuck.run(&["retry", "1"]).await.ok();
    stuck.run(&["discard", "3"]).await.ok();
    assert_eq!(stuck.states().await, "1 ready, 2 dead");
}

#[tokio::test]
async fn retry_to_an_inline_app_finishes_the_entry_and_to_any_other_loses_nothing() {
    let stuck = Stuck::new().await;
    let (recording, _) = app::start(stuck.receiver.clone(), false).await;
    stuck.run(&["retry", "1", "--to", &recording]).await.fails_with("still in the inbox");
    let (inline, seen) = app::start(stuck.receiver.clone(), true).await;
    stuck.run(&["retry", "1", "2", "3", "--to", &inline]).await.ok();
    assert_eq!(seen.lock().len(), 3);
    assert_eq!(stuck.states().await, "");
}

#[tokio::test]
async fn a_mistyped_store_is_an_error_and_creates_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = format!("{}/typo.db", folder.path().display());
    tool(&["inbox", "list", "--store", &format!("sqlite:{path}")]).await.fails_with("no o3o-webhook store exists at");
    tool(&["inbox", "list", "--store", &path]).await.fails_with("sqlite:PATH");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn a_selection_changes_only_what_meets_every_condition() {
    let stuck = Stuck::new().await;
    for arguments in [
        &["discard"][..],
        &["discard", "--error", ""],
        &["discard", "1", "--dead"],
        &["discard", "--all", "--tenant", ""],
    ] {
        assert_eq!(stuck.run(arguments).await.code, 2);
    }
    assert_eq!(stuck.run(&["discard", "--dead", "--key", "k"]).await.ok(), "0 discarded\n");
    assert_eq!(stuck.run(&["discard", "--error", "%"]).await.ok(), "0 discarded\n");
    let retried = stuck.run(&["retry", "--error", "chỗ", "--key", "合同 Ho\u{31B}\u{323}p"]).await;
    assert_eq!((retried.stderr.clone(), retried.ok()), (String::new(), "1 due\n".into()));
    assert_eq!(stuck.states().await, "1 ready, 2 dead, 3 ready");
    let discarded: Value = serde_json::from_str(&stuck.run(&["discard", "--dead", "--json"]).await.ok()).unwrap();
    assert_eq!(discarded, serde_json::json!({ "discarded": 1, "gone": 0, "busy": 0, "unreadable": 0 }));

    let hint = "no entries match, but this namespace has 2 ready, 0 retrying and 0 dead\n";
    assert_eq!(stuck.run(&["list", "--dead"]).await.ok(), hint);
    assert_eq!(stuck.run(&["discard", "--all"]).await.ok(), "2 discarded\n");
    assert_eq!(stuck.run(&["list", "--dead"]).await.ok(), "no entries in this namespace, or in any other\n");
}

#[tokio::test]
async fn only_force_hands_over_a_save_that_was_overtaken() {
    for (arguments, calls) in [(&["1"][..], 0), (&["1", "--force"], 1), (&["--error", "chỗ", "--force"], 1)] {
        let stuck = Stuck::new().await;
        stuck.run(&["discard", "2", "3"]).await.ok();
        let newer = TestCallback::saved("合同 Ho\u{31B}\u{323}p", 3).delivery();
        stuck.receiver.handle(newer, async |_| Ok::<_, HandlerError>(())).await.unwrap();
        stuck.run(&[&["retry"], arguments].concat()).await.ok();
        let seen = app::Seen::default();
        let shared = seen.clone();
        let handler = async move |delivery| {
            shared.lock().push(delivery);
            Ok(())
        };
        Worker::new(stuck.receiver.clone(), handler).run(testing::all_handled(&stuck.receiver)).await;
        assert_eq!(seen.lock().len(), calls, "{arguments:?}");
    }
}

#[tokio::test]
async fn an_unreadable_body_can_be_saved_and_does_not_stop_a_selection() {
    let (stuck, body) = (Stuck::new().await, b"\xff\x1b[2J http://o3o.invalid/f?sig=5ec2e7");
    let (url, _) = app::start(stuck.receiver.clone(), false).await;
    let mislabelled = TestCallback::raw("document.closed", TestCallback::saved("m", 1).body());
    for callback in [TestCallback::raw("document.saved", &body[..]), mislabelled] {
        assert_eq!(callback.post(&url).await.unwrap().0, 400);
    }
    let rescued = stuck.folder.path().join("body");
    let shown = stuck.run(&["show", "4", "--save-body", rescued.to_str().unwrap()]).await.ok();
    assert!(shown.contains("body_unreadable: the body is not UTF-8"), "{shown}");
    assert_eq!(std::fs::read(rescued).unwrap(), body);

    assert_eq!(stuck.run(&["retry", "--dead"]).await.fails_with("1 left, as they are unreadable"), "3 due\n");
    assert_eq!(stuck.states().await, "1 ready, 2 ready, 3 ready, 4 dead, 6 ready");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_terminal_sees_progress() {
    let stuck = Stuck::new().await;
    let mut terminal = std::process::Command::new("script");
    terminal
        .args(["-qec", r#""$TOOL" inbox retry --all --store sqlite:o3o.db"#, "/dev/null"])
        .current_dir(&stuck.folder);
    let printed =
        terminal.env("TOOL", env!("CARGO_BIN_EXE_o3o-webhook")).env("SHELL", "/bin/sh").output().unwrap().stdout;
    let printed = String::from_utf8(printed).unwrap();
    assert!(printed.starts_with("\r1 of 3") && printed.ends_with("\r3 of 3\r\n3 due\r\n"), "{printed:?}");
}

#[tokio::test]
async fn status_and_count_say_where_things_stand_by_namespace_and_tenant() {
    let stuck = Stuck::new().await;
    let (path, key) =
        (stuck.folder.path().join("o3o.db"), stuck.receiver.documents().tenant("t 1").open("plan").await.unwrap());
    let elsewhere =
        Receiver::builder(testing::secrets(), SqliteStore::open(&path).unwrap()).namespace("b").build().unwrap();
    elsewhere.enqueue(TestCallback::saved("k", 1).delivery()).await.unwrap();
    let close = TestCallback::closed(&key, 3).delivery().for_tenant("t 1");
    stuck.receiver.handle(close, async |_| Ok::<_, HandlerError>(())).await.unwrap();
    for tenant in ["t 1", "t2"] {
        stuck.receiver.enqueue(TestCallback::saved(&key, 4).delivery().for_tenant(tenant)).await.unwrap();
    }
    stuck.receiver.enqueue(TestCallback::raw("batch.done", r#"{"event":"batch.done"}"#).delivery()).await.unwrap();

    let store = format!("sqlite:{}", path.display());
    let status = async |more: &[&str]| tool(&[&["status", &key, "--store", &store], more].concat()).await.ok();
    let shown: Value = serde_json::from_str(&status(&["--tenant", "t 1", "--json"]).await).unwrap();
    assert!(shown["version"] == 3 && shown["closed"] == true && shown["document"] == "plan", "{shown}");
    assert!(shown["entries"].as_array().unwrap().len() == 1 && shown["entries"][0]["version"] == 4, "{shown}");
    assert!(status(&[]).await.contains("nothing is known of this key"));

    let rows: Vec<Value> = serde_json::from_str(&stuck.run(&["count", "--json"]).await.ok()).unwrap();
    let line = |row: &Value| format!("{} {} {} {}", row["namespace"], row["tenant"], row["ready"], row["dead"]);
    assert_eq!(
        rows.iter().map(line).collect::<Vec<_>>(),
        [r#""" null 4 2"#, r#""" "t2" 1 0"#, r#""" "t 1" 1 0"#, r#""b" null 1 0"#]
    );
    assert!(stuck.run(&["list", "--namespace", "typo"]).await.ok().contains("other namespaces or tenants have some"));
    stuck.run(&["discard", "--all", "--tenant", "t2"]).await.ok();
    assert_eq!(stuck.receiver.inbox().count().await.unwrap().ready, 3);
}
