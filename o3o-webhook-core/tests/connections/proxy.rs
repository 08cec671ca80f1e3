//! Stands between a store and Postgres, and forgets connections as a load balancer does.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::io::{AsyncReadExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::broadcast;

/// What a forgotten connection does when it is next used.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Reset,
    Silence,
}

pub struct Proxy {
    pub port: u16,
    fate: broadcast::Sender<Fate>,
    accepted: Arc<AtomicUsize>,
}

impl Proxy {
    pub async fn start(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (fate, accepted) = (broadcast::Sender::new(8), Arc::<AtomicUsize>::default());
        let proxy =
            Self { port: listener.local_addr().unwrap().port(), fate: fate.clone(), accepted: accepted.clone() };
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                accepted.fetch_add(1, Ordering::Relaxed);
                tokio::spawn(relay(near, server_port, fate.subscribe()));
            }
        });
        proxy
    }

    /// New connections still work.
    pub fn forget(&self, fate: Fate) {
        self.fate.send(fate).unwrap();
    }

    pub fn accepted(&self) -> usize {
        self.accepted.load(Ordering::Relaxed)
    }
}

async fn relay(mut near: TcpStream, server_port: u16, mut fate: broadcast::Receiver<Fate>) {
    let mut far = TcpStream::connect(("127.0.0.1", server_port)).await.unwrap();
    near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
    let fate = tokio::select! {
        biased;
        Ok(fate) = fate.recv() => fate,
        _ = copy_bidirectional(&mut near, &mut far) => return,
    };
    match fate {
        // Closing with bytes unread sends a reset.
        Fate::Reset => _ = near.read_u8().await,
        Fate::Silence => std::future::pending().await,
    }
}
