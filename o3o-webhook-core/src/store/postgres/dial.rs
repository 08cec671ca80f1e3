//! Opens one connection, to the first server that takes it.
//!
//! `tokio-postgres` tries servers strictly in turn, and waits for ever on one that accepts and stays silent.

use std::net::IpAddr;
use std::time::Duration;

use deadpool_postgres::{ConfigConnectImpl, Connect};
use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use postgres_openssl::MakeTlsConnector;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_postgres::config::{LoadBalanceHosts, SslMode};
use tokio_postgres::{Client, Config, Error, NoTls};

/// How long a server has to itself before the next is tried as well. It is not given up, as it may only be slow.
pub(super) const HEAD_START: Duration = Duration::from_millis(750);

type Connected = Result<(Client, JoinHandle<()>), Error>;

pub(super) struct Server {
    /// A name, an address, or the folder of a socket.
    pub(super) host: String,
    pub(super) address: Option<IpAddr>,
    pub(super) port: u16,
}

pub(super) struct Dialler {
    pub(super) servers: Vec<Server>,
    pub(super) tls: Option<MakeTlsConnector>,
}

impl Connect for Dialler {
    /// `config` has everything but the servers.
    fn connect(&self, config: &Config) -> BoxFuture<'_, Connected> {
        let config = config.clone();
        Box::pin(async move {
            let attempts = self.servers.iter().map(|server| self.any_address(server, &config)).collect();
            race(attempts, &config).await
        })
    }
}

impl Dialler {
    async fn any_address(&self, server: &Server, config: &Config) -> Connected {
        if server.address.is_some() || server.host.starts_with('/') {
            return self.open(server, server.address, config).await;
        }
        match tokio::net::lookup_host((server.host.as_str(), server.port)).await {
            Ok(found) => race(found.map(|it| self.open(server, Some(it.ip()), config)).collect(), config).await,
            // Only the driver can make its error for this.
            Err(_) => self.open(server, None, config).await,
        }
    }

    async fn open(&self, server: &Server, address: Option<IpAddr>, config: &Config) -> Connected {
        let mut config = config.clone();
        config.host(&server.host).port(server.port);
        if let Some(address) = address {
            config.hostaddr(address);
        }
        let is_socket = address.is_none() && server.host.starts_with('/');
        match self.tls.clone() {
            Some(tls) if !is_socket => ConfigConnectImpl { tls }.connect(&config).await,
            // A socket has no TLS, and libpq ignores `sslmode` there.
            _ => ConfigConnectImpl { tls: NoTls }.connect(config.ssl_mode(SslMode::Disable)).await,
        }
    }
}

/// The first success. Each attempt starts when the one before it fails or has had its head start.
async fn race(mut attempts: Vec<impl Future<Output = Connected>>, config: &Config) -> Connected {
    if config.get_load_balance_hosts() == LoadBalanceHosts::Random {
        fastrand::shuffle(&mut attempts);
    }
    let (mut waiting, mut running, mut errors) = (attempts.into_iter(), FuturesUnordered::new(), Vec::new());
    loop {
        running.extend(waiting.next());
        tokio::select! {
            ended = running.next() => match ended {
                Some(Ok(connected)) => return Ok(connected),
                Some(Err(error)) => errors.push(error),
                None => break,
            },
            () = sleep(HEAD_START), if waiting.len() > 0 => {}
        }
    }
    match errors.into_iter().max_by_key(how_far) {
        Some(error) => Err(error),
        // There was no address at all. `config` has none either, so the driver says so.
        None => ConfigConnectImpl { tls: NoTls }.connect(config).await,
    }
}

/// A wrong password or certificate on one server says more than that another is down or a standby.
fn how_far(error: &Error) -> u8 {
    let is_unreachable = std::error::Error::source(error).is_some_and(|cause| cause.is::<std::io::Error>());
    if error.as_db_error().is_some() { 2 } else { u8::from(!is_unreachable) }
}
