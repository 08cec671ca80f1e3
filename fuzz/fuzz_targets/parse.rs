//! The parser agrees with `serde_json::Value`, and whatever it admits can be handled and stored.
#![no_main]

use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Delivery, Event, HandlerError, MemoryStore, Outcome, Receiver, Timestamp, Verifier};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let named =
        [json["status"].as_str().map(|status| format!("document.{status}")), json["event"].as_str().map(str::to_owned)];
    // The fixed names reach the bodies that `Value` cannot read, and we can.
    for name in named.into_iter().flatten().chain(["document.closed".to_owned(), "job.done".to_owned()]) {
        let headers = TestCallback::raw(&name, body.to_vec()).headers();
        let headers: o3o_webhook_core::Headers =
            headers.iter().map(|(name, value)| (*name, value.as_bytes())).collect();
        match Verifier::new(testing::secrets()).verify(headers, body, Timestamp::now()).and_then(|it| it.parse()) {
            Ok(delivery) => {
                assert_eq!(delivery.event().name(), name);
                if json.is_object() {
                    agrees(delivery.event(), &json);
                }
                survives_the_receiver(delivery);
            }
            // Only a repeated field may refuse a job that has all it needs.
            Err(refusal) if name == "job.done" && json["event"] == "job.done" && json["job"]["id"].is_string() => {
                assert!(
                    refusal.to_string().contains("duplicate field") || refusal.to_string().contains("`job`"),
                    "{refusal}"
                );
            }
            Err(_) => {}
        }
    }
});

fn agrees(event: &Event, json: &Value) {
    if let Event::JobDone(job) | Event::JobFailed(job) = event {
        assert_eq!(json["job"]["id"], job.id);
        assert_eq!(json["job"]["outputs"].as_array().map_or(0, Vec::len), job.outputs.len());
    }
    let Some(document) = event.document() else { return };
    assert!(json["key"] == document.key && json["version"] == document.version);
    assert_eq!(
        (json["title"].as_str().unwrap_or_default(), json["final"] == true),
        (&*document.title, document.is_final)
    );
    assert_eq!(document.file().is_some(), document.version > 0);
    if let Some(file) = document.file() {
        assert!(json["url"] == file.url.expose() && json["size"] == file.size);
        assert!(json["sha256"].as_str().is_some_and(|hex| hex.to_lowercase().ends_with(&file.sha256.to_string())));
    }
}

fn survives_the_receiver(delivery: Delivery) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().expect("a runtime");
    runtime.block_on(async {
        let receiver = Receiver::new(testing::secrets(), MemoryStore::new());
        receiver.enqueue(delivery.clone()).await.expect("it is recorded");
        let stored =
            receiver.inbox().list(0, 1).await.expect("it is listed").remove(0).delivery.expect("it is readable");
        assert_eq!(stored.event(), delivery.event());
        let handler = async |_| Ok::<_, HandlerError>(());
        assert!(matches!(receiver.handle(delivery, handler).await, Ok(Outcome::Handled(()))));
        assert!(matches!(receiver.handle(stored, handler).await, Ok(Outcome::Duplicate)));
    });
}
