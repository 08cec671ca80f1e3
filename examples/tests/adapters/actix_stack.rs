//! The extractor among scopes and middleware, and wired wrongly.

use std::sync::Mutex;

use actix_web::dev::ServiceRequest;
use actix_web::middleware::{self, Next};
use actix_web::{App, HttpResponse, test, web};
use o3o_webhook_actix::Callback;
use o3o_webhook_actix::testing::{TestCallback, request};

use crate::{logs, receiver};

#[actix_web::test]
async fn scopes_and_middleware_keep_the_promise() {
    async fn handler(
        tenant: web::Path<String>,
        seen: web::Data<Mutex<Vec<String>>>,
        callback: Callback,
    ) -> HttpResponse {
        let tenant = tenant.into_inner();
        let record = async move |delivery: o3o_webhook_actix::Delivery| {
            seen.lock().unwrap().push(format!("{tenant} {}", delivery.event().name()));
            Ok(HttpResponse::Accepted().finish())
        };
        callback.handle(record).await
    }
    let seen = web::Data::new(Mutex::new(Vec::<String>::new()));
    let scope = web::scope("/tenants/{tenant}")
        .app_data(web::Data::new(receiver()))
        .app_data(web::PayloadConfig::new(16))
        .wrap(middleware::DefaultHeaders::new().add(("x-app", "1")))
        .route("/o3o", web::post().to(handler));
    let app =
        App::new().app_data(seen.clone()).wrap(middleware::Logger::default()).wrap(middleware::Compress::default());
    let app = test::init_service(app.wrap(middleware::NormalizePath::trim()).service(scope)).await;

    let forged = TestCallback::saved("k", 5).signed_at(Default::default());
    for (callback, status) in [(TestCallback::closed("k", 1), 202), (TestCallback::saved("k", 1), 204), (forged, 401)] {
        let response = test::call_service(&app, request(&callback, "/tenants/acme/o3o/").to_request()).await;
        assert!(response.status() == status && response.headers().contains_key("x-app"), "{response:?}");
    }
    assert_eq!(*seen.lock().unwrap(), ["acme document.saved", "acme document.closed"]);
}

#[actix_web::test]
async fn wrong_wiring_is_refused_and_the_log_names_the_fix() {
    let consume =
        middleware::from_fn(async |_: web::Bytes, request: ServiceRequest, next: Next<_>| next.call(request).await);
    let app = App::new()
        .route("/bare", web::post().to(Callback::enqueue))
        .service(web::resource("/consumed").app_data(receiver()).wrap(consume).post(Callback::enqueue));
    let app = test::init_service(app).await;
    for (path, status, fix) in
        [("/bare", 500, "add .app_data(receiver.clone())"), ("/consumed", 401, "probably consumed it")]
    {
        let send = test::call_service(&app, request(&TestCallback::saved("k", 1), path).to_request());
        assert!(logs(fix, async { assert_eq!(send.await.status(), status) }).await, "{fix}");
    }
}
