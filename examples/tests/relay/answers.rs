//! What the relay makes of the application's answer, or of none.

use o3o_webhook_core::Due;
use o3o_webhook_core::testing::TestCallback;

use crate::application::Application;
use crate::{Relay, logged};

#[tokio::test]
async fn a_410_is_a_dead_letter_at_once_and_says_why() {
    let app = Application::start(None).await;
    app.answer(410, "hợp đồng\nwas deleted");
    let relay = Relay::start(&["--forward", &app.url()], &[]);
    relay.post(&TestCallback::saved("k", 1)).await;
    let entry = relay.failure().await;
    assert_eq!((entry.due, entry.attempts), (Due::Never, 1));
    assert_eq!(entry.last_error.unwrap(), "the application answered 410 Gone: hợp đồng was deleted");
}

#[tokio::test]
async fn no_older_save_follows_one_that_a_proxy_could_not_answer_for() {
    for (status, oldest_forwarded) in [(500, 1), (502, 2), (504, 2)] {
        let app = Application::start(None).await;
        app.answer(status, "");
        let relay = Relay::start(&["--forward", &app.url()], &[]);
        relay.post(&TestCallback::saved("k", 2)).await;
        relay.failure().await;
        relay.post(&TestCallback::saved("k", 1)).await;
        let calls = app.calls(4).await;
        let version = |body: &[u8]| serde_json::from_slice::<serde_json::Value>(body).unwrap()["version"].as_u64();
        assert_eq!(calls.iter().filter_map(|(_, body)| version(body)).min(), Some(oldest_forwarded), "{status}");
    }
}

#[tokio::test]
async fn only_the_start_of_an_error_page_is_kept_and_no_link_in_it() {
    let app = Application::start(None).await;
    app.answer(422, &format!("doc_1%3Fv%3D1%26sig%3D5ec2e7 {}", "ồ".repeat(100_000)));
    let relay = Relay::start(&["--forward", &app.url()], &[]);
    relay.post(&TestCallback::saved("k", 1)).await;
    let entry = relay.failure().await;
    let expected =
        format!("the application answered 422 Unprocessable Entity: doc_1%3Fv%3D1%26sig%3D… {}", "ồ".repeat(476));
    assert_eq!(entry.last_error.unwrap(), expected);
    assert_ne!(entry.due, Due::Never);
}

#[tokio::test]
async fn the_time_limit_ends_a_call_that_is_not_answered() {
    let app = Application::start(None).await;
    let relay = Relay::start(&["--forward", &app.url(), "--timeout", "1"], &[]);
    relay.post(&TestCallback::saved("k", 1)).await;
    assert_eq!(relay.failure().await.last_error.unwrap(), "the handler exceeded handler_timeout=1s");
}

#[tokio::test]
async fn the_concurrency_limits_how_many_calls_run() {
    let app = Application::start(None).await;
    let relay = Relay::start(&["--forward", &app.url(), "--concurrency", "2"], &[]);
    for key in ["a", "b", "c", "d"] {
        relay.post(&TestCallback::saved(key, 1)).await;
    }
    app.calls(2).await;
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    assert_eq!(app.calls(2).await.len(), 2);
}

#[tokio::test]
async fn a_second_signal_ends_it_while_the_application_hangs() {
    for framework in ["axum", "actix"] {
        let app = Application::start(None).await;
        let mut relay = Relay::start(&["--forward", &app.url(), "--framework", framework], &[]);
        relay.post(&TestCallback::saved("k", 1)).await;
        app.calls(1).await;
        relay.server.signal("TERM");
        logged(&relay.server, "a second signal ends").await;
        relay.server.signal("INT");
        logged(&relay.server, "ended by a second signal").await;
        assert_eq!(relay.server.child.wait().unwrap().code(), Some(1));
    }
}
