//! Certificates as people make them, with the `openssl` command.

use std::process::Command;

use tempfile::TempDir;

/// Each name gets a `.crt` and a `.key`.
const SCRIPT: &str = r#"
key='-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes'
self_signed() { openssl req -x509 $key -subj "/CN=$2" -keyout "$1.key" -out "$1.crt"; }
# name, common name, issuer, days, extension
issue() {
    openssl req -new $key -subj "/CN=$2" -keyout "$1.key" -out "$1.csr"
    echo "$5" >extension
    openssl x509 -req -in "$1.csr" -CA "$3.crt" -CAkey "$3.key" -CAcreateserial -days "$4" -out "$1.crt" ${5:+-extfile extension}
    [ "$3" = ca ] || cat "$3.crt" >>"$1.crt"
}
self_signed ca 'A private root'
self_signed self-signed localhost
self_signed impostor localhost
issue version-1 localhost ca 2
issue address 127.0.0.1 ca 2
issue modern server ca 2 subjectAltName=DNS:localhost,IP:127.0.0.1
issue intermediate 'An intermediate' ca 2 basicConstraints=CA:TRUE
issue chained localhost intermediate 2
issue other-name db.example ca 2
issue other-address 127.0.0.2 ca 2
issue overruled-name localhost ca 2 subjectAltName=DNS:db.example
issue overruled-address 127.0.0.1 ca 2 subjectAltName=IP:127.0.0.2
issue stranger 127.0.0.1 impostor 2
issue expired 127.0.0.1 ca -1
issue forged localhost modern 2
issue for-clients localhost ca 2 extendedKeyUsage=clientAuth
issue client certified intermediate 2
openssl pkey -in client.key -traditional -out traditional.key
openssl pkey -in client.key -aes256 -passout pass:hunter2 -out encrypted.key
chmod 600 ./*.key
"#;

/// The server's certificate, the client's root, the host that it asks for, and why it must refuse.
pub const CASES: [(&str, &str, &str, Option<&str>); 15] = [
    ("self-signed", "self-signed", "localhost", None),
    ("version-1", "ca", "localhost", None),
    ("address", "ca", "127.0.0.1", None),
    ("modern", "ca", "localhost", None),
    ("modern", "ca", "127.0.0.1", None),
    ("chained", "ca", "localhost", None),
    ("impostor", "self-signed", "localhost", Some("self-signed certificate")),
    ("stranger", "ca", "127.0.0.1", Some("self-signed certificate in certificate chain")),
    ("other-name", "ca", "localhost", Some("hostname mismatch")),
    ("other-address", "ca", "127.0.0.1", Some("IP address mismatch")),
    ("overruled-name", "ca", "localhost", Some("hostname mismatch")),
    ("overruled-address", "ca", "127.0.0.1", Some("IP address mismatch")),
    ("expired", "ca", "127.0.0.1", Some("certificate has expired")),
    ("forged", "ca", "localhost", Some("invalid CA certificate")),
    ("for-clients", "ca", "localhost", Some("certificate purpose")),
];

pub struct Certificates(TempDir);

impl Certificates {
    pub fn make() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let output = Command::new("sh").args(["-ec", SCRIPT]).current_dir(&folder).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Self(folder)
    }

    pub fn path(&self, name: &str, ending: &str) -> String {
        format!("{}/{name}.{ending}", self.0.path().display())
    }

    pub fn read(&self, name: &str, ending: &str) -> Vec<u8> {
        std::fs::read(self.path(name, ending)).unwrap()
    }
}
