//! What the application is sent.

use std::collections::HashSet;
use std::time::Duration;

use o3o_webhook_core::Timestamp;
use o3o_webhook_core::testing::TestCallback;
use openssl::ssl::{SslAcceptor, SslFiletype, SslMethod};
use standardwebhooks::{Webhook, WebhookError};

use crate::Relay;
use crate::application::Application;
use crate::certificates::{CASES, Certificates};

const SECRET: &str = "whsec_b25seS1mb3ItdGVzdHMtZm9yd2FyZC1zZWNyZXQ=";

#[tokio::test]
async fn a_stock_library_verifies_what_is_forwarded() {
    let app = Application::start(None).await;
    app.answer(204, "");
    let relay = Relay::start(&["--forward", &app.url()], &[("O3O_RELAY_FORWARD_SECRET", SECRET)]);
    assert_eq!(relay.post(&TestCallback::closed("合同", 1)).await, 204);
    let (calls, library) = (app.calls(2).await, Webhook::new(SECRET).unwrap());
    for (headers, body) in &calls {
        library.verify(body, headers).unwrap();
        assert!(matches!(library.verify(&body[1..], headers), Err(WebhookError::InvalidSignature)));
        assert!(headers.contains_key("x-o3o-revision") && headers.contains_key("x-o3o-completion"));
    }
    assert_eq!(calls[0].0["x-o3o-recovered"], "true");
    assert_eq!(calls[1].0.get("x-o3o-recovered"), None);
}

#[tokio::test]
async fn every_try_of_an_event_has_one_id() {
    let later = Timestamp::now() + Duration::from_secs(10);
    let renamed = TestCallback::saved("k", 1).field("status", "renamed");
    for event in [TestCallback::saved("k", 1), TestCallback::closed("k", 0), TestCallback::job_done("j"), renamed] {
        for framework in ["axum", "actix"] {
            let app = Application::start(None).await;
            app.answer(500, "");
            let relay = Relay::start(&["--forward", &app.url(), "--mode", "inline", "--framework", framework], &[]);
            let restamped = event.clone().happened_at(later);
            let replays = [event.clone().delivery_id("replay"), restamped.clone().delivery_id("replay 2")];
            for copy in [&event, &event, &replays[0], &restamped, &replays[1]] {
                assert!(relay.post(copy).await >= 500);
            }
            let ids: HashSet<_> = app.calls(5).await.iter().map(|call| call.0["webhook-id"].clone()).collect();
            assert_eq!(ids.len(), 1, "{event:?} on {framework}");
        }
    }
}

#[tokio::test]
async fn no_two_events_share_an_id() {
    let app = Application::start(None).await;
    app.answer(204, "");
    let relay = Relay::start(&["--forward", &app.url(), "--mode", "inline"], &[]);
    let ago = |minutes: u64| Timestamp::now() - Duration::from_secs(60 * minutes);
    let link = "http://o3o.invalid/o3o/embed/files/doc_2?v=1&exp=2&sig=0a11ce";
    let events = [
        // It brings a made-up save.
        TestCallback::closed("k", 1).happened_at(ago(120)),
        TestCallback::closed("k", 1).happened_at(ago(115)),
        // Another life, with the same content.
        TestCallback::saved("k", 1).field("url", link),
        TestCallback::closed("k", 1).field("url", link),
        TestCallback::saved("other", 1).content("k version 1"),
        TestCallback::job_done("k"),
        TestCallback::job_failed("k"),
    ];
    for event in &events {
        assert_eq!(relay.post(event).await, 204);
    }
    let calls = app.calls(0).await;
    assert_eq!((calls.len(), calls.iter().map(|call| &call.0["webhook-id"]).collect::<HashSet<_>>().len()), (8, 8));
    assert!(!calls[0].0.contains_key("webhook-signature"));
}

#[tokio::test]
async fn an_https_target_must_prove_its_name() {
    let certificates = Certificates::make();
    for (name, root, host, refusal) in CASES {
        let mut tls = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server()).unwrap();
        tls.set_certificate_chain_file(certificates.path(name, "crt")).unwrap();
        tls.set_private_key_file(certificates.path(name, "key"), SslFiletype::PEM).unwrap();
        let app = Application::start(Some(tls.build())).await;
        app.answer(204, "");
        let (url, root) = (format!("https://{host}:{}/", app.port), certificates.path(root, "crt"));
        let relay = Relay::start(&["--forward", &url, "--mode", "inline"], &[("SSL_CERT_FILE", &root)]);
        let outcome = (relay.post(&TestCallback::saved("k", 1)).await, app.calls(0).await.len());
        assert_eq!(outcome, if refusal.is_some() { (500, 0) } else { (204, 1) }, "{name}");
        if let Some(refusal) = refusal {
            let cause = relay.failure().await.last_error.unwrap();
            assert!(cause.contains(refusal), "{name}: {cause}");
        }
    }
}
