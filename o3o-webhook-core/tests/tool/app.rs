//! A receiver on bare hyper, for the tool to talk to.

use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use o3o_webhook_core::{Delivery, HandlerError, Receiver};
use parking_lot::Mutex;

pub type Seen = Arc<Mutex<Vec<Delivery>>>;

/// Returns its URL, and what its handler has been given if it is inline.
pub async fn start(receiver: Receiver, inline: bool) -> (String, Seen) {
    let (listener, seen) = (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Seen::default());
    let (url, log) = (format!("http://{}/", listener.local_addr().unwrap()), seen.clone());
    let answer = move |request: http::Request<Incoming>| {
        let (receiver, log, (parts, body)) = (receiver.clone(), log.clone(), request.into_parts());
        let record = move |delivery| {
            log.lock().push(delivery);
            async { Ok::<_, HandlerError>(()) }
        };
        async move {
            let done = match receiver.receive(&parts.headers, body.into_data_stream()).await {
                Ok(delivery) if inline => receiver.handle(delivery, record).await.map(drop),
                Ok(delivery) => receiver.enqueue(delivery).await,
                Err(refusal) => Err(refusal),
            };
            Ok::<_, http::Error>(done.map_or_else(|refusal| refusal.code().response(), |()| Default::default()))
        }
    };
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let service = hyper::service::service_fn(answer.clone());
            tokio::spawn(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service));
        }
    });
    (url, seen)
}
