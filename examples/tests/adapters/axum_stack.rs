//! The layer among other middleware, and wired wrongly.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{MethodRouter, post};
use axum::{Json, Router, middleware};
use o3o_webhook_axum::testing::TestCallback;
use o3o_webhook_axum::{Delivery, HandlerError, WebhookLayer, inbox};
use serde_json::Value;
use tower::ServiceExt;
use tower::limit::GlobalConcurrencyLimitLayer;
use tower_http::{decompression::RequestDecompressionLayer, timeout::TimeoutLayer, trace::TraceLayer};

use crate::{logs, receiver};

type Seen = Arc<Mutex<Vec<String>>>;

async fn status(app: &Router, path: &str, callback: &TestCallback) -> u16 {
    app.clone().oneshot(callback.request(path)).await.unwrap().status().as_u16()
}

async fn status_of(route: MethodRouter) -> u16 {
    status(&Router::new().route("/", route), "/", &TestCallback::saved("k", 1)).await
}

#[tokio::test(start_paused = true)]
async fn a_realistic_stack_keeps_the_promise() {
    async fn handler(State(seen): State<Seen>, Path(tenant): Path<String>, Json(body): Json<Value>) {
        tokio::time::sleep(Duration::from_secs(body["seconds"].as_u64().unwrap_or(0))).await;
        seen.lock().unwrap().push(format!("{tenant} {} {}", body["key"], body["version"]));
    }
    let (receiver, seen) = (receiver(), Seen::default());
    let route =
        post(handler).route_layer(GlobalConcurrencyLimitLayer::new(2)).route_layer(WebhookLayer::new(receiver.clone()));
    let app = Router::new()
        .nest("/tenants/{tenant}", Router::new().route("/o3o", route))
        .layer(RequestDecompressionLayer::new())
        .layer(TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, Duration::from_secs(5)))
        .layer(GlobalConcurrencyLimitLayer::new(8))
        .layer(TraceLayer::new_for_http())
        .with_state(seen.clone());
    let send = async |callback| status(&app, "/tenants/acme/o3o", &callback).await;

    // The second and third wait their turn without taking the permit that the fourth needs.
    let slow = TestCallback::saved("a", 1).field("seconds", 11);
    let (a2, a3, b) = (TestCallback::saved("a", 2), TestCallback::saved("a", 3), TestCallback::saved("b", 1));
    assert_eq!(tokio::join!(biased; send(slow.clone()), send(a2), send(a3), send(b)), (504, 504, 504, 200));
    receiver.drain().await;
    assert_eq!(send(slow).await, 204);
    assert_eq!(*seen.lock().unwrap(), [r#"acme "b" 1"#, r#"acme "a" 1"#, r#"acme "a" 2"#, r#"acme "a" 3"#]);
}

#[tokio::test]
async fn a_recovered_save_has_headers_of_its_own() {
    async fn handler(State(seen): State<Seen>, headers: HeaderMap, delivery: Delivery, body: Bytes) {
        assert!(headers["x-o3o-delivery"] == delivery.id() && headers["content-length"] == body.len().to_string());
        let status = &serde_json::from_slice::<Value>(&body).unwrap()["status"];
        seen.lock().unwrap().push(format!(
            "{:?} {status} {}",
            headers["x-o3o-event"],
            headers.contains_key("x-o3o-signature")
        ));
    }
    let seen = Seen::default();
    let app =
        Router::new().route("/", post(handler).route_layer(WebhookLayer::new(receiver()))).with_state(seen.clone());
    assert_eq!(status(&app, "/", &TestCallback::closed("k", 2)).await, 200);
    assert_eq!(*seen.lock().unwrap(), [r#""document.saved" "saved" false"#, r#""document.closed" "closed" true"#]);
}

#[tokio::test]
async fn an_error_that_is_dressed_up_as_a_success_still_fails() {
    let handler = async || (StatusCode::OK, HandlerError::from("no"));
    assert_eq!(status_of(post(handler).route_layer(WebhookLayer::new(receiver()))).await, 500);
}

#[tokio::test]
async fn wrong_wiring_is_refused_and_the_log_names_the_fix() {
    let (handler, layer) = (|| post(async |_: Delivery| ()), || WebhookLayer::new(receiver()));
    let consume = || {
        middleware::map_request(async |request: Request| {
            let (parts, body) = request.into_parts();
            axum::body::to_bytes(body, usize::MAX).await.unwrap();
            Request::from_parts(parts, Body::empty())
        })
    };
    let cases = [
        (handler(), 500, "add .route_layer(WebhookLayer::new(receiver))"),
        (handler().route_layer(layer()).route_layer(layer()), 500, "wraps this route twice"),
        (inbox(receiver()).route_layer(layer()), 500, "wraps the inbox route"),
        (handler().route_layer(layer()).route_layer(consume()), 401, "middleware has probably consumed it"),
        (inbox(receiver()).route_layer(consume()), 401, "middleware has probably consumed it"),
    ];
    for (route, status, fix) in cases {
        assert!(logs(fix, async { assert_eq!(status_of(route).await, status) }).await, "{fix}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_fallback_head_has_the_same_whole_path_and_describes_the_event_that_it_carries() {
    async fn handler(State(seen): State<Seen>, Path(tenant): Path<String>, headers: HeaderMap, delivery: Delivery) {
        assert_eq!(headers["x-o3o-delivery"], delivery.id());
        let is_signed = headers.contains_key("x-o3o-signature");
        seen.lock().unwrap().push(format!("{tenant} {} {is_signed}", delivery.event().subject().unwrap()));
    }
    let (store, seen) = (Arc::new(o3o_webhook_axum::MemoryStore::new()), Seen::default());
    let clock = o3o_webhook_axum::testing::ManualClock::new(o3o_webhook_axum::Timestamp::now());
    let start = |route: MethodRouter<Seen>| {
        let builder = o3o_webhook_axum::Receiver::builder(o3o_webhook_axum::testing::secrets(), store.clone());
        let receiver = builder.clock(clock.clone()).build().unwrap();
        let route = route.route_layer(WebhookLayer::new(receiver.clone()));
        (Router::new().nest("/{tenant}", Router::new().route("/o3o", route)).with_state(seen.clone()), receiver)
    };
    let (before, receiver) = start(post(async || StatusCode::BAD_GATEWAY));
    assert_eq!(status(&before, "/a/o3o", &TestCallback::saved("kept", 1)).await, 502);
    receiver.shutdown().await;

    let (after, receiver) = start(post(handler));
    receiver.inbox().retry(1).await.unwrap();
    for (path, key) in [("/b/o3o", "elsewhere"), ("/a/o3o", "new")] {
        assert_eq!(status(&after, path, &TestCallback::saved(key, 1)).await, 200);
        clock.advance(Duration::from_secs(10));
        tokio::time::sleep(Duration::from_secs(10)).await;
    }
    assert_eq!(*seen.lock().unwrap(), ["b elsewhere true", "a kept false", "a new true"]);
}
