//! Handlers that were written before the library came, with error types of their own.

use actix_web::error::{ErrorConflict, InternalError};
use actix_web::{App, HttpResponse, test, web};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use o3o_webhook_actix::testing::{TestCallback, request};
use o3o_webhook_actix::{Callback, Receiver};
use o3o_webhook_axum::{HandlerError, WebhookLayer};
use tower::ServiceExt;

use crate::receiver;

async fn cause(receiver: &Receiver) -> String {
    receiver.inbox().list(0, 1).await.unwrap().remove(0).last_error.unwrap()
}

#[actix_web::test]
async fn an_actix_error_keeps_its_status_unless_that_is_a_success() {
    let cases: [(fn() -> actix_web::Error, u16); 3] = [
        (|| ErrorConflict("row 7 is locked"), 409),
        (|| InternalError::from_response("row 7 is locked", HttpResponse::Locked().finish()).into(), 423),
        (|| InternalError::from_response("row 7 is locked", HttpResponse::Ok().finish()).into(), 500),
    ];
    for (error, status) in cases {
        let (receiver, handler) = (receiver(), move |callback: Callback| {
            callback.handle(async move |_| {
                Err::<(), _>(error())?;
                Ok(())
            })
        });
        let app = test::init_service(App::new().app_data(receiver.clone()).route("/", web::post().to(handler))).await;
        let response = test::call_service(&app, request(&TestCallback::saved("k", 1), "/").to_request()).await;
        assert_eq!(response.status(), status);
        assert!(!String::from_utf8_lossy(&test::read_body(response).await).contains("row 7"));
        assert_eq!(cause(&receiver).await, "row 7 is locked");
    }
}

#[tokio::test]
async fn an_axum_error_keeps_its_answer_and_gives_its_cause_to_the_inbox() {
    let (receiver, handler) =
        (receiver(), async || (StatusCode::CONFLICT, HandlerError::from("row 7 is locked"), "later").into_response());
    let route = axum::routing::post(handler).route_layer(WebhookLayer::new(receiver.clone()));
    let response =
        axum::Router::new().route("/", route).oneshot(TestCallback::saved("k", 1).request("/")).await.unwrap();
    assert_eq!(response.status(), 409);
    assert_eq!(axum::body::to_bytes(response.into_body(), 100).await.unwrap(), "later");
    assert_eq!(cause(&receiver).await, "row 7 is locked");
}
