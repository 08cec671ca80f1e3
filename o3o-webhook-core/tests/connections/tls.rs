//! A private certificate counts exactly where it does for psql.

use std::os::unix::fs::PermissionsExt;

use o3o_webhook_core::PostgresStore;

use crate::certificates::{CASES, Certificates};
use crate::cluster::{Cluster, psql};

async fn expect(location: &str, fault: Option<&str>) {
    match (PostgresStore::connect(location).await.map_err(crate::text), fault) {
        (Ok(_), None) => {}
        (Err(error), Some(fault)) if error.contains(fault) && !error.contains("hunter2") => {}
        (result, _) => panic!("{location}: expected {fault:?}, got {result:?}"),
    }
}

async fn expect_as_psql(location: &str, fault: Option<&str>) {
    assert_eq!(psql(location, &[], "SELECT 1").is_some(), fault.is_none(), "psql on {location}");
    expect(location, fault).await;
}

fn url(cluster: &Cluster, user: &str, host: &str) -> String {
    format!("postgres://{user}:hunter2@{host}:{}/postgres?hostaddr=127.0.0.1", cluster.port)
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_private_certificate_gets_psqls_verdict_and_require_checks_it_all() {
    let (cluster, certificates) = (Cluster::start("hunter2").await, Certificates::make());
    for (name, root, host, fault) in CASES {
        cluster.present(&certificates, name);
        let rooted = format!("{}&sslrootcert={}", url(&cluster, "o3o", host), certificates.path(root, "crt"));
        expect_as_psql(&format!("{rooted}&sslmode=verify-full"), fault).await;
        expect_as_psql(&format!("{rooted}&sslmode=verify-ca"), fault.filter(|it| !it.contains("mismatch"))).await;
        expect(&format!("{rooted}&sslmode=require"), fault).await;
        expect(&rooted, fault).await;
        expect(&url(&cluster, "o3o", host), None).await;
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_client_certificate_logs_in() {
    let (cluster, certificates) = (Cluster::start("hunter2").await, Certificates::make());
    cluster.present(&certificates, "modern");
    let bare = format!("{}&sslrootcert={}", url(&cluster, "certified", "localhost"), certificates.path("ca", "crt"));
    let named = format!("{bare}&sslmode=verify-ca&sslcert={}", certificates.path("client", "crt"));
    let with_key = |key, more| format!("{named}&sslkey={}{more}", certificates.path(key, "key"));
    let cases = [
        (with_key("client", ""), None),
        (with_key("traditional", ""), None),
        (with_key("encrypted", "&sslpassword=hunter2"), None),
        (with_key("encrypted", "&sslpassword=hunter22"), Some("needs another sslpassword")),
        (with_key("modern", ""), Some("the key does not belong to sslcert")),
        (with_key("absent", ""), Some("absent.key\": No such file")),
        (named.clone(), Some("it needs sslkey")),
        (bare, Some("requires a valid client certificate")),
    ];
    for (location, fault) in cases {
        expect_as_psql(&location, fault).await;
    }
    expect(&with_key("client", "&sslcertmode=disable"), Some("requires a valid client certificate")).await;
    expect(&with_key("encrypted", ""), Some("needs another sslpassword")).await;
    expect(&format!("{named}&sslkey=-----BEGIN%20hunter2"), Some("sslkey must be the path of a file")).await;
    std::fs::set_permissions(certificates.path("client", "key"), PermissionsExt::from_mode(0o644)).unwrap();
    expect_as_psql(&with_key("client", ""), Some("others have access to it")).await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn tls_and_other_settings_are_checked_at_start() {
    let cluster = Cluster::start("hunter2").await;
    let (url, root) = (url(&cluster, "guarded", "localhost"), cluster.home.join("ca.crt"));
    let cases = [
        (&*format!("sslmode=verify-full&sslrootcert={}&channel_binding=require", root.display()), None),
        ("sslmode=require", Some("certificate verify failed")),
        ("sslmode=verify-ca", Some("certificate verify failed")),
        ("ssl=true", Some("certificate verify failed")),
        ("sslrootcert=system", Some("certificate verify failed")),
        ("sslmode=require&sslrootcert=/dev/null", Some("no PEM certificate")),
        ("sslmode=disable&channel_binding=require", Some("server did not use channel binding")),
        ("sslnegotiation=direct", Some("may not be used with sslnegotiation=direct")),
        ("options=-c%20default_transaction_isolation%3Dserializable", Some("read committed")),
    ];
    for (options, fault) in cases {
        expect(&format!("{url}&{options}"), fault).await;
    }
    cluster.restart("-c ssl_max_protocol_version=TLSv1.2");
    expect(&format!("{url}&ssl_min_protocol_version=TLSv1.3"), Some("protocol version")).await;
    cluster.restart("-c ssl=off");
    expect(&format!("{url}&sslrootcert={}", root.display()), Some("server does not support TLS")).await;
    expect(&url, None).await;
}
