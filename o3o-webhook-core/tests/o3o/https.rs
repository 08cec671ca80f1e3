//! A private certificate counts exactly where it does for curl.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::process::Command;

use o3o_webhook_core::auth::{ApiKey, DocBuilder};
use o3o_webhook_core::testing::{API_KEY, TestCallback};
use o3o_webhook_core::{Downloader, HandlerError};
use openssl::ssl::{SslAcceptor, SslFiletype, SslMethod};

use crate::certificates::{CASES, Certificates};
use crate::wire::answer;

const JOB: &str = r#"{"id":"j","status":"running"}"#;

/// Answers every request with `JOB`.
fn serve(certificates: &Certificates, name: &str, host: &str) -> SocketAddr {
    let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls()).unwrap();
    acceptor.set_certificate_chain_file(certificates.path(name, "crt")).unwrap();
    acceptor.set_private_key_file(certificates.path(name, "key"), SslFiletype::PEM).unwrap();
    let (acceptor, listener) = (acceptor.build(), TcpListener::bind((host, 0)).unwrap());
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().filter_map(|socket| acceptor.accept(socket.unwrap()).ok()) {
            BufReader::new(&mut stream).lines().map_while(Result::ok).find(String::is_empty);
            _ = stream.write_all(answer("200 OK", JOB).0.as_bytes());
        }
    });
    address
}

async fn download(downloader: Downloader, base: &str) -> Result<(), String> {
    let save = TestCallback::saved("k", 1).content(JOB).field("url", format!("{base}/file")).delivery();
    let content = downloader.to_bytes(save.event().document().unwrap(), 99).await;
    content.map(drop).map_err(|error| HandlerError::from(error).to_string())
}

#[tokio::test]
#[ignore = "needs openssl and curl"]
async fn a_private_certificate_gets_curls_verdict() {
    let certificates = Certificates::make();
    for (name, root, host, fault) in CASES {
        let address = serve(&certificates, name, host);
        let (base, pem) = (format!("https://{host}:{}", address.port()), certificates.read(root, "crt"));
        let curl = Command::new("curl")
            .args(["--noproxy", "*", "--connect-to", &format!("::{address}")])
            .args(["--cacert", &certificates.path(root, "crt"), &base])
            .output();
        assert_eq!(curl.unwrap().stdout == JOB.as_bytes(), fault.is_none(), "curl on {name}");

        // The second setter must not undo the first.
        let downloader = Downloader::new(&base).unwrap().root_certificates(&pem).unwrap();
        let downloader = downloader.connect_timeout(std::time::Duration::from_secs(9));
        let jobs = DocBuilder::new(&base, ApiKey::new(API_KEY).unwrap()).unwrap().root_certificates(&pem).unwrap();
        let job = jobs.job("j").await.map(drop).map_err(|error| HandlerError::from(error).to_string());
        for result in [download(downloader, &base).await, job] {
            match fault {
                None => assert_eq!(result, Ok(()), "{name}"),
                Some(fault) => assert!(result.as_ref().is_err_and(|it| it.contains(fault)), "{name}: {result:?}"),
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs openssl"]
async fn the_systems_roots_count_until_others_are_given() {
    if let Ok(base) = std::env::var("CHILD_BASE") {
        assert_eq!(download(Downloader::new(&base).unwrap(), &base).await, Ok(()));
        let narrowed = Downloader::new(&base).unwrap().root_certificates(std::env::var("CHILD_ROOT").unwrap()).unwrap();
        assert!(download(narrowed, &base).await.unwrap_err().contains("unable to get local issuer certificate"));
        return;
    }
    let certificates = Certificates::make();
    let base = format!("https://{}", serve(&certificates, "address", "127.0.0.1"));
    let untrusted = download(Downloader::new(&base).unwrap(), &base).await.unwrap_err();
    assert!(untrusted.contains("unable to get local issuer certificate"), "{untrusted}");

    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--ignored", "the_systems_roots_count"]).env("SSL_CERT_FILE", certificates.path("ca", "crt"));
    child.env("CHILD_BASE", base).env("CHILD_ROOT", String::from_utf8(certificates.read("impostor", "crt")).unwrap());
    crate::passes(child);
}

#[test]
fn a_root_that_cannot_work_is_refused_at_start() {
    let error = |base, pem| Downloader::new(base).unwrap().root_certificates(pem).unwrap_err().to_string();
    assert_eq!(error("http://o3o", ""), "root_certificates needs an https base URL");
    for pem in ["", "/etc/o3o/ca.crt", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"] {
        assert_eq!(error("https://o3o", pem), "root_certificates must be the text of one or more PEM certificates");
    }
}
