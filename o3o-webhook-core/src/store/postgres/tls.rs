//! Turns libpq's `ssl*` options into a TLS connector.

use std::path::PathBuf;

use openssl::pkey::PKey;
use openssl::ssl::{SslConnectorBuilder, SslVerifyMode, SslVersion};
use openssl::x509::X509;
use postgres_openssl::MakeTlsConnector;
use tokio_postgres::Config;
use tokio_postgres::config::{SslMode, SslNegotiation};

use super::options::Options;
use crate::base::tls;
use crate::store::StoreError;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Disable,
    /// It can fall back to plain text, so a check would add nothing.
    Prefer,
    VerifyCa,
    VerifyFull,
}

const MODES: &[(&str, Mode)] = &[
    ("disable", Mode::Disable),
    ("allow", Mode::Prefer),
    ("prefer", Mode::Prefer),
    ("require", Mode::VerifyFull),
    ("verify-ca", Mode::VerifyCa),
    ("verify-full", Mode::VerifyFull),
];
const VERSIONS: &[(&str, SslVersion)] = &[("TLSv1.2", SslVersion::TLS1_2), ("TLSv1.3", SslVersion::TLS1_3)];
const NEGOTIATIONS: &[(&str, SslNegotiation)] =
    &[("postgres", SslNegotiation::Postgres), ("direct", SslNegotiation::Direct)];

/// Sets the TLS part of `config`. There is no connector if TLS is off, and then no file is read.
pub(super) fn connector(options: &mut Options, config: &mut Config) -> Result<Option<MakeTlsConnector>, StoreError> {
    let (root, identity) = (options.text("sslrootcert")?, Identity::named_in(options)?);
    let old_spelling = options.choice("requiressl", &[("0", Mode::Prefer), ("1", Mode::VerifyFull)])?;
    let mode = match options.choice("sslmode", MODES)? {
        // Either asks for a check, which a fallback to plain text would undo.
        None | Some(Mode::Prefer) if root.is_some() || old_spelling == Some(Mode::VerifyFull) => Mode::VerifyFull,
        mode => mode.unwrap_or(Mode::Prefer),
    };
    let oldest = options.choice("ssl_min_protocol_version", VERSIONS)?.unwrap_or(SslVersion::TLS1_2);
    let newest = options.choice("ssl_max_protocol_version", VERSIONS)?;
    let sends_name = options.choice("sslsni", &[("0", false), ("1", true)])?.unwrap_or(true);
    options.choice("sslcompression", &[("0", ())])?;
    config.ssl_negotiation(options.choice("sslnegotiation", NEGOTIATIONS)?.unwrap_or(SslNegotiation::Postgres));
    config.ssl_mode(match mode {
        Mode::Disable => SslMode::Disable,
        Mode::Prefer => SslMode::Prefer,
        Mode::VerifyCa | Mode::VerifyFull => SslMode::Require,
    });

    let (roots, checks_name) = match mode {
        Mode::Disable => return Ok(None),
        Mode::Prefer => (Vec::new(), false),
        Mode::VerifyCa | Mode::VerifyFull => match private_roots(root)? {
            Some(roots) => (roots, mode == Mode::VerifyFull),
            // Anyone can get a certificate from a public root, so only its name proves anything.
            None => (tls::system_roots(), true),
        },
    };
    let mut builder = tls::trusting(roots).map_err(StoreError::backend)?;
    if mode == Mode::Prefer {
        builder.set_verify(SslVerifyMode::NONE);
    }
    builder.set_min_proto_version(Some(oldest)).map_err(StoreError::backend)?;
    builder.set_max_proto_version(newest).map_err(StoreError::backend)?;
    postgres_openssl::set_postgresql_alpn(&mut builder).map_err(StoreError::backend)?;
    identity.map_or(Ok(()), |identity| identity.add_to(&mut builder))?;

    let mut connector = MakeTlsConnector::new(builder.build());
    connector.set_callback(move |connection, host| {
        connection.set_use_server_name_indication(sends_name);
        connection.set_verify_hostname(checks_name);
        if checks_name { tls::check_address(connection, host) } else { Ok(()) }
    });
    Ok(Some(connector))
}

fn private_roots(named: Option<String>) -> Result<Option<Vec<X509>>, StoreError> {
    if named.as_deref() == Some("system") {
        return Ok(None);
    }
    let Some(file) = File::find("sslrootcert", named, "root.crt") else { return Ok(None) };
    match File::find("sslcrl", None, "root.crl") {
        Some(revoked) => Err(revoked.fault("revocation lists are not supported")),
        None => file.certificates().map(Some),
    }
}

/// A client certificate.
struct Identity {
    chain: File,
    key: Option<File>,
    password: Vec<u8>,
}

impl Identity {
    fn named_in(options: &mut Options) -> Result<Option<Self>, StoreError> {
        let chain = File::find("sslcert", options.text("sslcert")?, "postgresql.crt");
        let key = File::find("sslkey", options.text("sslkey")?, "postgresql.key");
        let password = options.secret("sslpassword").unwrap_or_default();
        let is_allowed = options.choice("sslcertmode", &[("allow", true), ("disable", false)])?.unwrap_or(true);
        Ok(chain.filter(|_| is_allowed).map(|chain| Self { chain, key, password }))
    }

    fn add_to(self, builder: &mut SslConnectorBuilder) -> Result<(), StoreError> {
        for (index, certificate) in self.chain.certificates()?.into_iter().enumerate() {
            let added = if index == 0 {
                builder.set_certificate(&certificate)
            } else {
                builder.add_extra_chain_cert(certificate)
            };
            added.map_err(|error| self.chain.fault(error))?;
        }
        let file = self.key.ok_or_else(|| self.chain.fault("it needs sslkey"))?;
        #[cfg(unix)]
        if file.path.metadata().is_ok_and(|it| std::os::unix::fs::MetadataExt::mode(&it) & 0o037 != 0) {
            return Err(file.fault("others have access to it: give it mode 0600 or 0640"));
        }
        // With a callback, OpenSSL does not ask on the terminal.
        let password =
            |buffer: &mut [u8]| Ok(buffer.iter_mut().zip(&self.password).map(|(to, from)| *to = *from).count());
        let key = PKey::private_key_from_pem_callback(&file.read()?, password)
            .map_err(|_| file.fault("the file has no PEM key, or needs another sslpassword"))?;
        let fitted = builder.set_private_key(&key).and_then(|()| builder.check_private_key());
        fitted.map_err(|_| file.fault("the key does not belong to sslcert"))
    }
}

struct File {
    option: &'static str,
    path: PathBuf,
}

impl File {
    /// The file that was named, or else the one that libpq would find.
    fn find(option: &'static str, named: Option<String>, default: &str) -> Option<Self> {
        let folder = match cfg!(windows) {
            true => std::env::var_os("APPDATA").map(|data| PathBuf::from(data).join("postgresql")),
            false => std::env::home_dir().map(|home| home.join(".postgresql")),
        };
        let found = || Some(folder?.join(default)).filter(|path| path.exists());
        Some(Self { option, path: named.map(PathBuf::from).or_else(found)? })
    }

    fn read(&self) -> Result<Vec<u8>, StoreError> {
        // It would be quoted as a path in the error below, and may be a key.
        if self.path.to_string_lossy().contains("-----BEGIN") {
            return Err(StoreError::backend(format!("{} must be the path of a file, not its text", self.option)));
        }
        std::fs::read(&self.path).map_err(|error| self.fault(error))
    }

    fn certificates(&self) -> Result<Vec<X509>, StoreError> {
        tls::certificates(&self.read()?).ok_or_else(|| self.fault("the file has no PEM certificate"))
    }

    fn fault(&self, fault: impl std::fmt::Display) -> StoreError {
        StoreError::backend(format!("{} {:?}: {fault}", self.option, self.path))
    }
}
