//! A location's options, completed from the `PG*` variables. Each is taken once, and one that nobody takes is refused.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use super::conninfo;
use crate::store::StoreError;
use crate::verify::secrets;

/// libpq's variables, with the option that each stands in for. Those that we lack are here to be refused.
const VARIABLES: &[(&str, &str)] = &[
    ("PGAPPNAME", "application_name"),
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGCLIENTENCODING", "client_encoding"),
    ("PGCONNECT_TIMEOUT", "connect_timeout"),
    ("PGDATABASE", "dbname"),
    ("PGGSSDELEGATION", "gssdelegation"),
    ("PGGSSENCMODE", "gssencmode"),
    ("PGGSSLIB", "gsslib"),
    ("PGHOST", "host"),
    ("PGHOSTADDR", "hostaddr"),
    ("PGKRBSRVNAME", "krbsrvname"),
    ("PGLOADBALANCEHOSTS", "load_balance_hosts"),
    ("PGMAXPROTOCOLVERSION", "max_protocol_version"),
    ("PGMINPROTOCOLVERSION", "min_protocol_version"),
    ("PGOPTIONS", "options"),
    ("PGPASSFILE", "passfile"),
    ("PGPASSWORD", "password"),
    ("PGPORT", "port"),
    ("PGREQUIREAUTH", "require_auth"),
    ("PGREQUIREPEER", "requirepeer"),
    ("PGREQUIRESSL", "requiressl"),
    ("PGSERVICE", "service"),
    ("PGSSLCERT", "sslcert"),
    ("PGSSLCERTMODE", "sslcertmode"),
    ("PGSSLCOMPRESSION", "sslcompression"),
    ("PGSSLCRL", "sslcrl"),
    ("PGSSLCRLDIR", "sslcrldir"),
    ("PGSSLKEY", "sslkey"),
    ("PGSSLMAXPROTOCOLVERSION", "ssl_max_protocol_version"),
    ("PGSSLMINPROTOCOLVERSION", "ssl_min_protocol_version"),
    ("PGSSLMODE", "sslmode"),
    ("PGSSLNEGOTIATION", "sslnegotiation"),
    ("PGSSLROOTCERT", "sslrootcert"),
    ("PGSSLSNI", "sslsni"),
    ("PGTARGETSESSIONATTRS", "target_session_attrs"),
    ("PGUSER", "user"),
];

pub(super) struct Options(BTreeMap<String, Setting>);

/// One option's value. Its errors give the name under which the user set it, and never the value.
pub(super) struct Setting {
    name: String,
    pub(super) bytes: Vec<u8>,
}

impl Options {
    pub(super) fn read(location: &str) -> Result<Self, StoreError> {
        let mut options = BTreeMap::new();
        for (name, bytes) in conninfo::parse(location)? {
            options.insert(name.clone(), Setting { name, bytes });
        }
        for &(variable, option) in VARIABLES {
            if let Some(bytes) = secrets::variable(variable) {
                options.entry(option.to_owned()).or_insert(Setting { name: variable.to_owned(), bytes });
            }
        }
        Ok(Self(options))
    }

    /// An empty value means the default, and still hides the variable.
    pub(super) fn take(&mut self, name: &str) -> Option<Setting> {
        self.0.remove(name).filter(|setting| !setting.bytes.is_empty())
    }

    pub(super) fn secret(&mut self, name: &str) -> Option<Vec<u8>> {
        self.take(name).inspect(|it| secrets::warn_of_quotes(&it.bytes, &it.name)).map(|it| it.bytes)
    }

    pub(super) fn text(&mut self, name: &str) -> Result<Option<String>, StoreError> {
        self.take(name).map(|setting| setting.text().map(str::to_owned)).transpose()
    }

    pub(super) fn number(&mut self, name: &str) -> Result<Option<i32>, StoreError> {
        self.take(name).map(|it| it.text()?.trim().parse().map_err(|_| it.fault("must be a whole number"))).transpose()
    }

    /// Values between commas, of which any may be empty.
    pub(super) fn list<T: FromStr>(&mut self, name: &str, rule: &str) -> Result<Vec<Option<T>>, StoreError> {
        let Some(setting) = self.take(name) else { return Ok(Vec::new()) };
        let parse = |item: &str| match item.trim() {
            "" => Ok(None),
            // Most likely it is the end of a password, which a later error must not show.
            item if item.contains('@') && !item.starts_with('/') => {
                Err(setting.fault("has an `@` in it: in a URL's user or password, write `@` as %40 and `/` as %2F"))
            }
            item => item.parse().map(Some).map_err(|_| setting.fault(rule)),
        };
        setting.text()?.split(',').map(parse).collect()
    }

    /// Here an empty value is an error, or `sslmode=` would undo `PGSSLMODE`.
    pub(super) fn choice<T: Copy>(&mut self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>, StoreError> {
        let Some(setting) = self.0.remove(name) else { return Ok(None) };
        match choices.iter().find(|(word, _)| word.as_bytes().eq_ignore_ascii_case(&setting.bytes)) {
            Some(&(_, choice)) => Ok(Some(choice)),
            None => {
                let words: Vec<_> = choices.iter().map(|&(word, _)| word).collect();
                Err(setting.fault(format_args!("must be one of: {}", words.join(", "))))
            }
        }
    }

    pub(super) fn refuse_the_rest(self) -> Result<(), StoreError> {
        match self.0.values().find(|setting| !setting.bytes.is_empty()) {
            Some(setting) => Err(setting.fault("is not supported")),
            None => Ok(()),
        }
    }
}

impl Setting {
    pub(super) fn text(&self) -> Result<&str, StoreError> {
        std::str::from_utf8(&self.bytes).map_err(|_| self.fault("is not UTF-8"))
    }

    pub(super) fn fault(&self, fault: impl Display) -> StoreError {
        StoreError::backend(format!("the Postgres setting {} {fault}", self.name))
    }
}
