//! What each release has stored still opens, whole. The fixtures' README says what they hold.

use std::sync::Arc;
use std::time::Duration;

use o3o_webhook_core::store::{self, Store};
use o3o_webhook_core::testing::{self, ManualClock, TestCallback};
use o3o_webhook_core::{
    Address, Delivery, Due, HandlerError, Inbox, Outcome, Receiver, SqliteStore, Timestamp, Worker,
};

use crate::postgres::{client, database};
use crate::shared::{self, send};
use crate::sqlite::place;

#[tokio::test]
async fn sqlite_files_open() {
    let ((_first, path_1), (_second, path_2)) = (place(), place());
    std::fs::write(&path_1, include_bytes!("fixtures/format-1.sqlite")).unwrap();
    format_1_opens_whole(SqliteStore::open_existing(&path_1).unwrap()).await;
    std::fs::write(&path_2, include_bytes!("fixtures/format-2.sqlite")).unwrap();
    format_2_opens_whole(SqliteStore::open_existing(&path_2).unwrap()).await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn postgres_dumps_open() {
    format_1_opens_whole(restore(include_str!("fixtures/format-1.sql")).await).await;
    format_2_opens_whole(restore(include_str!("fixtures/format-2.sql")).await).await;
}

#[tokio::test]
async fn format_2_inline_entry_gets_fallback_whatever_the_forwarded_headers() {
    let (_directory, path) = place();
    std::fs::write(&path, include_bytes!("fixtures/format-2-inline.sqlite")).unwrap();
    let store = Arc::new(SqliteStore::open_existing(&path).unwrap());
    let now = Inbox::new(store.clone()).list(0, 1).await.unwrap()[0].received_at + Duration::from_mins(1);
    let receiver = Receiver::builder(testing::secrets(), store).clock(ManualClock::new(now)).build().unwrap();

    let (sender, mut invocations) = tokio::sync::mpsc::unbounded_channel();
    for query in ["customer=b", "customer=a"] {
        let (callback, sender) = (TestCallback::job_done(query).signed_at(now), sender.clone());
        let mut headers = callback.request("/").headers().clone();
        headers.insert("x-forwarded-host", "app.example".parse().unwrap());
        let (path, body) =
            (format!("/o3o/callback?{query}"), futures_util::stream::iter([Ok::<_, ()>(callback.body())]));
        let delivery = receiver.receive_at(Address::new("127.0.0.1", &path), &headers, body).await.unwrap();
        let handler = move |delivery: Delivery| {
            if delivery.event().subject() == Some("inline") {
                sender.send(query).unwrap();
            }
            std::future::ready(Ok::<_, HandlerError>(()))
        };
        receiver.handle(delivery, handler).await.unwrap();
    }
    assert_eq!(tokio::time::timeout(Duration::from_secs(30), invocations.recv()).await, Ok(Some("customer=a")));
}

async fn restore(dump: &str) -> Arc<dyn Store> {
    let url = database("O3O_TEST_POSTGRES").await;
    client(&url).await.batch_execute(dump).await.unwrap();
    store::open_existing(&url).await.unwrap()
}

pub async fn format_1_opens_whole(store: impl Store) {
    let then = Timestamp::constant(1_800_000_000, 0);
    let clock = ManualClock::new(then);
    let receiver = Receiver::builder(testing::secrets(), store).namespace("v1").clock(clock.clone()).build().unwrap();
    let entries = receiver.inbox().list(0, 9).await.unwrap();
    let rows: Vec<_> = entries
        .iter()
        .map(|it| {
            (
                it.delivery.as_ref().unwrap().event().subject().unwrap(),
                it.attempts,
                it.last_error.as_deref(),
                it.received_at,
            )
        })
        .collect();
    assert_eq!(
        rows,
        [("retrying", 1, Some("later"), then), ("dead", 1, Some("never"), then), ("job_waiting", 0, None, then)]
    );
    assert!(matches!(
        entries.iter().map(|entry| entry.due).collect::<Vec<_>>()[..],
        [Due::At(_), Due::Never, Due::Now]
    ));

    let long_key = "k".repeat(500);
    let remembered = [
        (TestCallback::saved("Hợp đồng", 2), Outcome::Stale),
        (TestCallback::closed("Hợp đồng", 3), Outcome::Duplicate),
        (TestCallback::saved(&long_key, 1), Outcome::Duplicate),
        (TestCallback::saved("Hợp đồng", 3).field("status", "renamed").delivery_id("d-renamed"), Outcome::Duplicate),
        (TestCallback::job_done("job_handled"), Outcome::Duplicate),
        (TestCallback::saved("Hợp đồng", 4), Outcome::Handled(())),
    ];
    for (callback, outcome) in remembered {
        assert_eq!(send(&receiver, callback.clone().at(then)).await, Ok(outcome), "{callback:?}");
    }
    receiver.enqueue(TestCallback::saved("retrying", 1).delivery()).await.unwrap();
    assert_eq!(receiver.inbox().list(0, 9).await.unwrap().len(), 3, "a replay still matches its stored copy");
    clock.advance(Duration::from_secs(2));
    Worker::new(receiver.clone(), async |_| Ok(())).run(testing::idle(&receiver)).await;
    assert_eq!(
        receiver.inbox().list(0, 9).await.unwrap().iter().map(|entry| entry.due).collect::<Vec<_>>(),
        [Due::Never]
    );
}

async fn format_2_opens_whole(store: impl Store) {
    let then = Timestamp::constant(1_800_000_000, 0);
    let clock = ManualClock::new(then);
    let receiver = Receiver::builder(testing::secrets(), store).namespace("v2").clock(clock.clone()).build().unwrap();
    let entries = receiver.inbox().list(0, 9).await.unwrap();
    let row = |it: &o3o_webhook_core::InboxEntry| {
        let delivery = it.delivery.as_ref().unwrap();
        format!("{:?} {} {} {:?}", delivery.tenant(), delivery.event().subject().unwrap(), it.attempts, it.last_error)
    };
    assert_eq!(
        entries.iter().map(row).collect::<Vec<_>>(),
        [
            r#"None retrying 1 Some("unsure")"#,
            r#"None dead 1 Some("never")"#,
            "None crashed 0 None",
            r#"Some("acme") job_waiting 0 None"#
        ]
    );

    // The saves below are refused only if this is the key that was in use.
    let key = receiver.documents().open("Hợp đồng").await.unwrap();
    for (callback, outcome) in [
        (TestCallback::saved(&key, 1), Outcome::Stale),
        (TestCallback::saved(&key, 2), Outcome::Duplicate),
        (TestCallback::closed("closed", 3), Outcome::Duplicate),
        (TestCallback::job_done("job_handled"), Outcome::Duplicate),
    ] {
        assert_eq!(send(&receiver, callback.clone().at(then)).await, Ok(outcome), "{callback:?}");
    }
    let next = TestCallback::saved(&key, 3).at(then).delivery();
    let told =
        receiver.handle(next, async |it| Ok::<_, HandlerError>((it.document_id().map(String::from), it.revision())));
    let Ok(Outcome::Handled((id, revision))) = told.await else { panic!() };
    assert_eq!((id.as_deref(), revision), (Some("Hợp đồng"), 1_800_000_000_000_003));

    // Neither may follow the call of version 2 that is in doubt.
    for key in ["retrying", "crashed"] {
        receiver.enqueue(TestCallback::saved(key, 1).at(then).delivery()).await.unwrap();
    }
    clock.advance(Duration::from_secs(2));
    assert_eq!(shared::work(&receiver).await, ["crashed", "job_waiting", "retrying"]);
}
