//! Running either framework until a signal.

use std::io;

use actix_web::{App, HttpServer, web::ServiceConfig};
use axum::serve::ListenerExt;
use o3o_webhook_core::Receiver;
use tokio::net::{TcpListener, TcpSocket};

/// Listens with a longer backlog than the standard 128, which a burst of callbacks would overflow.
pub async fn listen(address: &str) -> io::Result<TcpListener> {
    let address = tokio::net::lookup_host(address).await?.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let listener = socket.listen(4096)?;
    eprintln!("listening on {}", listener.local_addr()?);
    Ok(listener)
}

/// Serves until a signal.
pub async fn axum(listener: TcpListener, receiver: Receiver, app: axum::Router) -> io::Result<()> {
    let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
    receiver.serve_until_signal(|stop| axum::serve(listener, app).with_graceful_shutdown(stop)).await
}

/// Serves until a signal.
pub async fn actix(
    listener: TcpListener,
    receiver: Receiver,
    routes: impl Fn(&mut ServiceConfig) + Clone + Send + 'static,
) -> io::Result<()> {
    let server = HttpServer::new(move || App::new().configure(&routes)).listen(listener.into_std()?)?;
    receiver.serve_until_signal(|stop| server.shutdown_signal(stop).run()).await
}
