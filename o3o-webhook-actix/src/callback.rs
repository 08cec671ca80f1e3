use actix_web::error::InternalError;
use actix_web::http::header;
use actix_web::{FromRequest, HttpRequest, HttpResponse, dev, web};
use futures_util::future::LocalBoxFuture;
use o3o_webhook_core::{Address, Delivery, Headers, Outcome, Receiver, Refusal};

use crate::HandlerError;
use crate::answer::{Answer, refuse};

/// Extracts an authentic callback. Register the [`Receiver`] with `app_data`, bare or in `web::Data`.
///
/// The event is reachable only through [`handle`](Self::handle) or [`enqueue`](Self::enqueue), so
/// that no step can be forgotten. Return what they return.
#[must_use = "call `handle` or `enqueue`, or the event is lost"]
pub struct Callback {
    receiver: Receiver,
    delivery: Delivery,
}

impl FromRequest for Callback {
    type Error = actix_web::Error;
    type Future = LocalBoxFuture<'static, Result<Self, Self::Error>>;

    fn from_request(request: &HttpRequest, payload: &mut dev::Payload) -> Self::Future {
        // The raw payload: `web::Bytes` would decompress it, and stop at 256 KiB.
        let (request, body) = (request.clone(), payload.take());
        Box::pin(async move {
            Self::receive(&request, body)
                .await
                .map_err(|refusal| InternalError::from_response(refusal.code().as_str(), refuse(refusal.code())).into())
        })
    }
}

impl Callback {
    async fn receive(request: &HttpRequest, body: dev::Payload) -> Result<Self, Refusal> {
        let fix =
            "a handler extracts Callback, but no Receiver is registered: add .app_data(receiver.clone()) to the App";
        let receiver = request.app_data().or_else(|| Some(request.app_data::<web::Data<Receiver>>()?.get_ref()));
        let receiver = receiver.ok_or_else(|| Refusal::misconfigured(fix))?.clone();
        let headers: Headers =
            request.headers().iter().map(|(name, value)| (name.as_str(), value.as_bytes())).collect();
        // Not `connection_info`, which prefers forwarding headers that a proxy may not have cleaned.
        let uri = request.uri();
        let host = uri.host().or_else(|| request.headers().get(header::HOST)?.to_str().ok());
        let address = Address::new(host.unwrap_or_default(), uri.path_and_query().map_or("", |it| it.as_str()));
        let delivery = receiver.receive_at(address, headers, body).await?;
        Ok(Self { receiver, delivery })
    }

    /// Inline mode: runs `handler` if the event is new, one at a time for each document, and answers
    /// once the result is durable.
    ///
    /// `handler` need not be `Send`. It is cloned for each call: a `closed` may first stand in for a missed
    /// save, a failure is retried, and after a restart it finishes the kept events that came to the same URL.
    #[must_use = "this is O3O's answer: return it, or a failure is never retried"]
    pub async fn handle<H, F, A>(self, handler: H) -> HttpResponse
    where
        H: FnOnce(Delivery) -> F + Clone + 'static,
        F: Future<Output = Result<A, HandlerError>> + 'static,
        A: Answer,
    {
        let judged = move |delivery| {
            let running = handler.clone()(delivery);
            async {
                match running.await.map(A::into_response) {
                    Ok(response) if response.status().is_success() => Ok(response),
                    Ok(response) => {
                        Err(Failed { error: format!("the handler answered {}", response.status()).into(), response })
                    }
                    Err(error) => Err(Failed { response: error.response(), error }),
                }
            }
        };
        match self.receiver.handle_local(self.delivery, judged).await {
            Ok(Outcome::Handled(response) | Outcome::Failed(Failed { response, .. })) => response,
            Ok(Outcome::Duplicate | Outcome::Stale) => ().into_response(),
            Err(refusal) => refuse(refusal.code()),
        }
    }

    /// Inbox mode: records the event durably and answers 204. Run a [`Worker`](crate::Worker) to handle it.
    #[must_use = "this is O3O's answer: return it, or a failure is never retried"]
    pub async fn enqueue(self) -> HttpResponse {
        self.receiver.enqueue(self.delivery).await.map_or_else(|refusal| refuse(refusal.code()), Answer::into_response)
    }
}

impl std::fmt::Debug for Callback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Callback").field("delivery", &self.delivery.id()).finish_non_exhaustive()
    }
}

struct Failed {
    response: HttpResponse,
    error: HandlerError,
}

impl AsRef<o3o_webhook_core::HandlerError> for Failed {
    fn as_ref(&self) -> &o3o_webhook_core::HandlerError {
        &self.error.cause
    }
}
