//! TLS for the HTTP and Postgres clients.
//!
//! It is OpenSSL, so that a certificate counts here as it does for psql and curl. rustls refuses what plain
//! `openssl` commands make, and enabling one of its providers can make the application's own set-up panic.

use std::net::IpAddr;

use openssl::error::ErrorStack;
use openssl::nid::Nid;
use openssl::ssl::{ConnectConfiguration, SslConnector, SslConnectorBuilder, SslMethod, SslVerifyMode, SslVersion};
use openssl::x509::store::X509StoreBuilder;
use openssl::x509::verify::X509VerifyFlags;
use openssl::x509::{X509, X509Ref, X509VerifyResult};

/// OpenSSL's `X509_V_ERR_IP_ADDRESS_MISMATCH`.
const IP_ADDRESS_MISMATCH: i32 = 64;

/// What the operating system trusts, or what `SSL_CERT_FILE` and `SSL_CERT_DIR` name.
pub(crate) fn system_roots() -> Vec<X509> {
    // OpenSSL's own search finds nothing on Windows or macOS, or when it is vendored.
    rustls_native_certs::load_native_certs().certs.iter().filter_map(|der| X509::from_der(der).ok()).collect()
}

/// The certificates in PEM text, unless it has none or a damaged one.
pub(crate) fn certificates(pem: &[u8]) -> Option<Vec<X509>> {
    X509::stack_from_pem(pem).ok().filter(|certificates| !certificates.is_empty())
}

/// A connector that trusts `roots` and nothing else.
pub(crate) fn trusting(roots: Vec<X509>) -> Result<SslConnectorBuilder, ErrorStack> {
    let mut store = X509StoreBuilder::new()?;
    roots.into_iter().try_for_each(|root| store.add_cert(root))?;
    // As for curl, a certificate that was named as a root need not be self-signed.
    store.set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
    let mut connector = SslConnector::builder(SslMethod::tls_client())?;
    connector.set_cert_store(store.build());
    connector.set_min_proto_version(Some(SslVersion::TLS1_2))?;
    Ok(connector)
}

/// Makes the check of the host name cover an IP address as psql's and curl's do.
///
/// OpenSSL lets the common name stand in for missing alternative names, but only if the host is a name.
pub(crate) fn check_address(connection: &mut ConnectConfiguration, host: &str) -> Result<(), ErrorStack> {
    let Ok(address) = host.trim_matches(['[', ']']).parse() else { return Ok(()) };
    // The connector would take an IPv6 address in brackets for a name.
    connection.set_use_server_name_indication(false);
    connection.set_verify_hostname(false);
    connection.param_mut().set_ip(address)?;
    connection.set_verify_callback(SslVerifyMode::PEER, move |passed, check| {
        let is_excused = !passed
            && check.error().as_raw() == IP_ADDRESS_MISMATCH
            && check.current_cert().is_some_and(|certificate| is_named_only(certificate, address));
        if is_excused {
            check.set_error(X509VerifyResult::OK);
        }
        passed || is_excused
    });
    Ok(())
}

fn is_named_only(certificate: &X509Ref, address: IpAddr) -> bool {
    let mut common_names = certificate.subject_name().entries_by_nid(Nid::COMMONNAME);
    certificate.subject_alt_names().is_none()
        && common_names.next().is_some_and(|name| name.data().as_slice() == address.to_string().as_bytes())
}
