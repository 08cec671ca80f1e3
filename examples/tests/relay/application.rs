//! The endpoint that the relay forwards to.

use std::pin::Pin;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use openssl::ssl::{Ssl, SslAcceptor};
use tokio::net::TcpListener;

use crate::until;

#[derive(Clone, Default)]
pub struct Application {
    pub port: u16,
    calls: Arc<Mutex<Vec<(HeaderMap, Bytes)>>>,
    /// With `None`, it never answers.
    answer: Arc<Mutex<Option<(u16, String)>>>,
}

impl Application {
    pub async fn start(tls: Option<SslAcceptor>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let app = Self { port: listener.local_addr().unwrap().port(), ..Self::default() };
        let shared = app.clone();
        let router = axum::Router::new().fallback(async move |headers: HeaderMap, body: Bytes| {
            let answer = shared.answer.lock().unwrap().clone();
            shared.calls.lock().unwrap().push((headers, body));
            let Some((status, text)) = answer else { return std::future::pending().await };
            (StatusCode::from_u16(status).unwrap(), text)
        });
        match tls {
            None => drop(tokio::spawn(axum::serve(listener, router).into_future())),
            Some(tls) => drop(tokio::spawn(serve_tls(listener, tls, router))),
        }
        app
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/events", self.port)
    }

    pub fn answer(&self, status: u16, text: &str) {
        *self.answer.lock().unwrap() = Some((status, text.to_owned()));
    }

    /// All calls so far, once there are this many.
    pub async fn calls(&self, at_least: usize) -> Vec<(HeaderMap, Bytes)> {
        until(async || Some(self.calls.lock().unwrap().clone()).filter(|calls| calls.len() >= at_least)).await
    }
}

async fn serve_tls(listener: TcpListener, tls: SslAcceptor, router: axum::Router) {
    while let Ok((socket, _)) = listener.accept().await {
        let mut stream = hyper_openssl::SslStream::new(Ssl::new(tls.context()).unwrap(), TokioIo::new(socket)).unwrap();
        if Pin::new(&mut stream).accept().await.is_ok() {
            let service = TowerToHyperService::new(router.clone());
            tokio::spawn(hyper::server::conn::http1::Builder::new().serve_connection(stream, service));
        }
    }
}
