//! Receives O3O Office callbacks in actix-web, with one extractor and no middleware.
//!
//! ```
//! use actix_web::{App, Responder, web};
//! use o3o_webhook_actix::{Callback, Receiver};
//!
//! async fn on_callback(callback: Callback) -> impl Responder {
//!     callback
//!         .handle(|delivery| async move {
//!             println!("{:?}", delivery.event());
//!             Ok(())
//!         })
//!         .await
//! }
//!
//! # fn app(receiver: Receiver) {
//! App::new().app_data(receiver.clone()).route("/o3o/callback", web::post().to(on_callback));
//! # }
//! ```
//!
//! Run the server through [`Receiver::serve_until_signal`], so that handlers end before the threads that
//! they run on.
//!
//! Everything else here comes from `o3o-webhook-core`, whose features this crate forwards.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod answer;
mod callback;
mod handler_error;
mod worker;

pub use o3o_webhook_core::*;

pub use answer::Answer;
pub use callback::Callback;
pub use handler_error::HandlerError;
pub use o3o_webhook_core::HandlerError as CoreHandlerError;
pub use worker::Worker;

/// Helps to test handlers with no O3O server.
#[cfg(feature = "testing")]
pub mod testing {
    use actix_web::test::TestRequest;
    pub use o3o_webhook_core::testing::*;

    /// The callback as a signed request for `actix_web::test`.
    pub fn request(callback: &TestCallback, path: &str) -> TestRequest {
        let request = TestRequest::post().uri(path).set_payload(callback.body());
        callback.headers().into_iter().fold(request, TestRequest::insert_header)
    }
}
