use std::time::{Duration, Instant};

use o3o_webhook_core::FetchError;

use crate::downloads::{document, downloader};
use crate::jobs::docbuilder;
use crate::wire::{Then, Wire, answer};

fn too_many(headers: &str) -> (String, Then) {
    answer(&format!("429 Too Many Requests{headers}"), "")
}

/// It runs until the process ends, or a later test could get its port and so its pause.
async fn server(answers: impl Into<Vec<(String, Then)>>) -> &'static Wire {
    let (sender, wire) = tokio::sync::oneshot::channel();
    let answers = answers.into();
    std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            _ = sender.send(&*Box::leak(Box::new(Wire::start(answers).await)));
            std::future::pending::<()>().await;
        });
    });
    wire.await.unwrap()
}

#[tokio::test]
async fn a_short_wait_is_waited_out() {
    let by_its_clock = "\r\ndate: Sun, 06 Nov 1994 08:49:37 GMT\r\nretry-after: Sun, 06 Nov 1994 08:49:39 GMT";
    for (headers, seconds) in [("\r\nretry-after: 2", 2), (by_its_clock, 2), ("\r\nretry-after: 0", 1)] {
        let (wire, start) = (server([too_many(headers), answer("200 OK", "content")]).await, Instant::now());
        let content = downloader(&wire.url).to_bytes(&document(&format!("{}/f", wire.url)), 7).await.unwrap();
        assert_eq!((&content[..], wire.requests().len()), (&b"content"[..], 2));
        assert!(start.elapsed() >= Duration::from_secs(seconds), "{headers}");
    }
}

#[tokio::test]
async fn a_long_wait_holds_back_every_call_to_docbuilder_and_no_save() {
    for (asked, kept) in [(60, 60), (u64::MAX, 300)] {
        let wire = server([too_many(&format!("\r\nretry-after: {asked}")), answer("200 OK", "content")]).await;
        assert_eq!(docbuilder(&wire.url).job("j").await.unwrap_err().to_string(), "O3O answered 429 Too Many Requests");

        let error = docbuilder(&wire.url).job("another").await.unwrap_err();
        assert!(
            matches!(error, FetchError::RateLimited(left) if (kept - 20..kept).contains(&left.as_secs())),
            "{error}"
        );
        assert!(!error.is_permanent() && wire.requests().len() == 1);
        downloader(&wire.url).to_bytes(&document(&format!("{}/f", wire.url)), 7).await.unwrap();
    }
}

#[tokio::test]
async fn a_limit_that_never_lifts_ends_the_call() {
    let wire = server([too_many("\r\nretry-after: 3")]).await;
    assert_eq!(docbuilder(&wire.url).job("j").await.unwrap_err().to_string(), "O3O answered 429 Too Many Requests");
    assert_eq!(wire.requests().len(), 2);
}

#[tokio::test]
async fn without_a_readable_wait_nothing_is_held_back() {
    let wire = server([too_many(""), too_many("\r\nretry-after: soon")]).await;
    for count in 1..=3 {
        assert_eq!(docbuilder(&wire.url).job("j").await.unwrap_err().to_string(), "O3O answered 429 Too Many Requests");
        assert_eq!(wire.requests().len(), count);
    }
}
