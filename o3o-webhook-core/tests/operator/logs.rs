use std::io::{Read, Seek};

use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{HandlerError, MemoryStore, Worker};
use tracing::Instrument;

use crate::receiver;

/// The subscriber is global, since a thread's own misses the call sites that another test reached first.
#[tokio::test]
async fn each_outcome_is_logged_in_the_span_of_the_workers_caller() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let appending = std::fs::File::options().append(true).open(file.path()).unwrap();
    tracing_subscriber::fmt().with_writer(appending).init();
    let receiver = receiver(MemoryStore::new());
    let handler = async |delivery: o3o_webhook_core::Delivery| {
        tracing::info!("in the handler");
        if delivery.event().name() == "job.done" { Err(HandlerError::permanent("no such job")) } else { Ok(()) }
    };
    for version in [2, 2, 1] {
        receiver.enqueue(TestCallback::saved("log\nged", version).delivery()).await.unwrap();
        let worker = tracing::info_span!("made").in_scope(|| Worker::new(receiver.clone(), handler));
        worker.run(testing::all_handled(&receiver)).await;
    }
    receiver.enqueue(TestCallback::job_done("j").delivery()).await.unwrap();
    Worker::new(receiver.clone(), handler).run(testing::idle(&receiver)).instrument(tracing::info_span!("run")).await;

    let mut log = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut log)).unwrap();
    let expected = [
        (" INFO made:o3o{", "in the handler"),
        (" INFO run:o3o{", "in the handler"),
        (" INFO made:", r#"subject="log\nged" version=2 outcome="handled" reason="the handler succeeded""#),
        (" INFO made:", r#"version=2 outcome="duplicate" reason="it had been handled already""#),
        (" INFO made:", r#"version=1 outcome="stale" reason="a newer event"#),
        ("ERROR run:", r#"subject="j" attempts=1 cause="no such job" outcome="dead""#),
    ];
    for (start, fields) in expected {
        assert!(log.lines().any(|line| line.contains(start) && line.contains(fields)), "{start} {fields}\n{log}");
    }
}

#[tokio::test]
#[should_panic(expected = "events are left in the inbox:\ndocument.saved \"k\": the disk is full")]
async fn the_strict_wait_fails_with_the_handlers_error() {
    let receiver = receiver(MemoryStore::new());
    receiver.enqueue(TestCallback::saved("k", 1).delivery()).await.unwrap();
    Worker::new(receiver.clone(), async |_| Err("the disk is full".into())).run(testing::all_handled(&receiver)).await;
}
