//! libpq's two ways to write a location. `tokio-postgres` reads both, but differently, and knows few TLS options.
//!
//! No error quotes the location, which may hold a password.

use percent_encoding::percent_decode_str;

use crate::store::StoreError;

/// Options in the order written. A value is bytes because a password need not be UTF-8.
pub(super) type Pairs = Vec<(String, Vec<u8>)>;

pub(super) fn parse(location: &str) -> Result<Pairs, StoreError> {
    let location = location.trim();
    let pairs = match location.strip_prefix("postgres://").or(location.strip_prefix("postgresql://")) {
        Some(rest) => url(rest),
        None => keywords(location),
    };
    pairs.map_err(|fault| StoreError::backend(format!("the Postgres location {fault}")))
}

/// `[user[:password]@][host[:port],…][/dbname][?name=value&…]`
fn url(text: &str) -> Result<Pairs, &'static str> {
    let (login, rest) = text.split_once('@').filter(|(login, _)| !login.contains('/')).unwrap_or(("", text));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (servers, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = servers.split(',').map(host_and_port).collect::<Result<_, _>>()?;
    let (host, port) = (hosts.join(","), ports.join(","));

    let mut pairs = Pairs::new();
    for (name, value) in [("user", user), ("password", password), ("host", &host), ("port", &port), ("dbname", dbname)]
    {
        if !value.is_empty() {
            pairs.push((name.to_owned(), decode(value)?));
        }
    }
    for option in query.split('&').filter(|option| !option.is_empty()) {
        let (name, value) = match option.split_once('=').ok_or("has an option with no `=`")? {
            ("ssl", "true") => ("sslmode", "require"),
            pair => pair,
        };
        pairs.push((String::from_utf8_lossy(&decode(name)?).into_owned(), decode(value)?));
    }
    Ok(pairs)
}

fn host_and_port(server: &str) -> Result<(&str, &str), &'static str> {
    let Some(bracketed) = server.strip_prefix('[') else { return Ok(server.split_once(':').unwrap_or((server, ""))) };
    let parts = bracketed.split_once("]:").or_else(|| Some((bracketed.strip_suffix(']')?, "")));
    parts.ok_or("has an IPv6 address that does not end in `]`")
}

fn decode(text: &str) -> Result<Vec<u8>, &'static str> {
    let is_escape = |rest: &str| rest.get(..2).is_some_and(|hex| hex.bytes().all(|it| it.is_ascii_hexdigit()));
    match text.split('%').skip(1).all(is_escape) {
        true => Ok(percent_decode_str(text).collect()),
        false => Err("has a `%` that starts no escape: write it as %25"),
    }
}

/// `name=value name = 'a value, with \' and \\ escaped'`
fn keywords(mut text: &str) -> Result<Pairs, &'static str> {
    let mut pairs = Pairs::new();
    while !text.is_empty() {
        let is_word = |name: &str| name.trim_end().chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
        let (name, rest) = (text.split_once('=').filter(|(name, _)| is_word(name)))
            .ok_or("is neither postgres://… nor name=value pairs, in which a value with a space needs 'quotes'")?;
        let (value, rest) = value(rest.trim_start())?;
        pairs.push((name.trim_end().to_owned(), value.into_bytes()));
        text = rest.trim_start();
    }
    Ok(pairs)
}

/// The value that `text` starts with, and what follows it.
fn value(text: &str) -> Result<(String, &str), &'static str> {
    let quoted = text.strip_prefix('\'');
    let (mut value, mut rest) = (String::new(), quoted.unwrap_or(text).chars());
    loop {
        match (rest.next(), quoted.is_some()) {
            (Some('\\'), _) => value.extend(rest.next()),
            (None, true) => return Err("has a quote that is not closed"),
            (None, false) | (Some('\''), true) => break,
            (Some(space), false) if space.is_ascii_whitespace() => break,
            (Some(other), _) => value.push(other),
        }
    }
    Ok((value, rest.as_str()))
}
