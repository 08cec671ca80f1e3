//! Builds a pool from a location and the `PG*` variables.

use std::path::Path;
use std::time::Duration;

use deadpool_postgres::{Manager, Pool, Runtime};
use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, LoadBalanceHosts, TargetSessionAttrs};

use super::dial::{Dialler, HEAD_START, Server};
use super::options::Options;
use super::tls;
use crate::store::StoreError;

/// One for each kind of batch, one for a worker, and the rest for reads.
const CONNECTIONS: usize = 8;
/// Well inside the few minutes after which load balancers and NATs forget a quiet connection.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEPALIVE_COUNT: u32 = 3;

const BINDINGS: &[(&str, ChannelBinding)] =
    &[("disable", ChannelBinding::Disable), ("prefer", ChannelBinding::Prefer), ("require", ChannelBinding::Require)];
const BALANCING: &[(&str, LoadBalanceHosts)] =
    &[("disable", LoadBalanceHosts::Disable), ("random", LoadBalanceHosts::Random)];

pub(super) fn pool(location: &str) -> Result<Pool, StoreError> {
    let (mut options, mut config) = (Options::read(location)?, Config::new());
    let servers = servers(&mut options)?;
    set_login(&mut options, &mut config)?;
    set_keepalive(&mut options, &mut config)?;
    let wants_primary =
        options.choice("target_session_attrs", &[("any", false), ("read-write", true), ("primary", true)])?;
    // A standby is of no use to a store, so among several hosts it is always passed over.
    if wants_primary == Some(true) || servers.len() > 1 {
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    }
    config.load_balance_hosts(options.choice("load_balance_hosts", BALANCING)?.unwrap_or(LoadBalanceHosts::Disable));
    // It is for each host, and the last one starts late.
    let limit = positive(&mut options, "connect_timeout")?
        .map(|seconds| Duration::from_secs(seconds.into()) + HEAD_START * (servers.len() as u32 - 1));
    let tls = tls::connector(&mut options, &mut config)?;
    options.refuse_the_rest()?;

    let manager = Manager::from_connect(config, Dialler { servers, tls }, Default::default());
    let builder = Pool::builder(manager).max_size(CONNECTIONS).runtime(Runtime::Tokio1).create_timeout(limit);
    builder.build().map_err(StoreError::backend)
}

/// At least one.
fn servers(options: &mut Options) -> Result<Vec<Server>, StoreError> {
    let hosts = options.list::<String>("host", "must be names or folders")?;
    let addresses = options.list("hostaddr", "must be IP addresses")?;
    let ports = options.list("port", "must be numbers up to 65535")?;
    let count = hosts.len().max(addresses.len()).max(1);
    let fits = |length| length == 0 || length == count;
    if !(fits(hosts.len()) && fits(addresses.len()) && (fits(ports.len()) || ports.len() == 1)) {
        return Err(StoreError::backend(
            "the Postgres settings host, hostaddr and port differ in their number of items",
        ));
    }
    let server = |index: usize| {
        let address: Option<std::net::IpAddr> = addresses.get(index).copied().flatten();
        let host = hosts.get(index).cloned().flatten().or(address.map(|address| address.to_string()));
        let port = ports.get(index).or(ports.first()).copied().flatten();
        Server { host: host.unwrap_or_else(|| default_host().to_owned()), address, port: port.unwrap_or(5432) }
    };
    Ok((0..count).map(server).collect())
}

/// Where the usual builds of libpq look.
fn default_host() -> &'static str {
    let folders = ["/var/run/postgresql", "/tmp"];
    folders.into_iter().find(|folder| cfg!(unix) && Path::new(folder).is_dir()).unwrap_or("localhost")
}

fn set_login(options: &mut Options, config: &mut Config) -> Result<(), StoreError> {
    if let Some(user) = options.text("user")? {
        config.user(user);
    }
    if let Some(password) = options.secret("password") {
        config.password(password);
        // With a password, libpq does not read it either.
        options.take("passfile");
    }
    if let Some(dbname) = options.text("dbname")? {
        config.dbname(dbname);
    }
    if let Some(arguments) = options.text("options")? {
        config.options(arguments);
    }
    if let Some(name) = options.text("application_name")?.or(options.text("fallback_application_name")?) {
        config.application_name(name);
    }
    config.channel_binding(options.choice("channel_binding", BINDINGS)?.unwrap_or(ChannelBinding::Prefer));
    // These values ask for nothing that the driver does not do anyway.
    options.choice("client_encoding", &[("UTF8", ()), ("UTF-8", ()), ("auto", ())])?;
    options.choice("gssencmode", &[("disable", ()), ("prefer", ())])?;
    Ok(())
}

fn set_keepalive(options: &mut Options, config: &mut Config) -> Result<(), StoreError> {
    let seconds = |count: u32| Duration::from_secs(count.into());
    config.keepalives(options.number("keepalives")? != Some(0));
    config.keepalives_idle(positive(options, "keepalives_idle")?.map_or(KEEPALIVE_IDLE, seconds));
    config.keepalives_interval(positive(options, "keepalives_interval")?.map_or(KEEPALIVE_INTERVAL, seconds));
    // The second name is that of `tokio-postgres`.
    let count = positive(options, "keepalives_count")?.or(positive(options, "keepalives_retries")?);
    config.keepalives_retries(count.unwrap_or(KEEPALIVE_COUNT));
    if let Some(millis) = positive(options, "tcp_user_timeout")? {
        config.tcp_user_timeout(Duration::from_millis(millis.into()));
    }
    Ok(())
}

/// Zero or less asks for the default.
fn positive(options: &mut Options, name: &str) -> Result<Option<u32>, StoreError> {
    Ok(options.number(name)?.filter(|&number| number > 0).map(i32::unsigned_abs))
}
