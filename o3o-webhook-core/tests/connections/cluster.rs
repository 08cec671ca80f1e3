//! A Postgres of the test's own, which it may set up as it likes.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tokio_postgres::{self, Client, NoTls};

use crate::certificates::Certificates;

pub struct Cluster {
    script: Child,
    /// It holds the socket and the server's files.
    pub home: PathBuf,
    pub port: u16,
}

impl Cluster {
    /// Besides `o3o`, it has the superusers `guarded`, who needs `password`, and `certified`, who needs a certificate.
    pub async fn start(password: &str) -> Self {
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.ci/postgres"))
            .args(["sh", "-c", r#"echo "$O3O_TEST_POSTGRES"; echo "$O3O_TEST_POSTGRES_HOME"; cat"#])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(script.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let port = lines.next().unwrap().parse::<tokio_postgres::Config>().unwrap().get_ports()[0];
        let cluster = Self { home: lines.next().unwrap().into(), port, script };
        let roles = format!("CREATE USER guarded SUPERUSER PASSWORD $${password}$$; CREATE USER certified SUPERUSER");
        client(&cluster.url()).await.batch_execute(&roles).await.unwrap();
        cluster
    }

    pub fn url(&self) -> String {
        format!("postgres://o3o@127.0.0.1:{}/postgres", self.port)
    }

    /// Restarts the server with this certificate, and with `ca` as the root for its clients.
    pub fn present(&self, certificates: &Certificates, name: &str) {
        for (file, name, ending) in [("server.crt", name, "crt"), ("server.key", name, "key"), ("ca.crt", "ca", "crt")]
        {
            std::fs::write(self.home.join(file), certificates.read(name, ending)).unwrap();
        }
        self.restart("");
    }

    pub fn restart(&self, arguments: &str) {
        // Not empty, or the last arguments would be used again.
        let arguments = format!("-c fsync=off {arguments}");
        assert!(Command::new(self.home.join("ctl")).args(["restart", "-o", &arguments]).status().unwrap().success());
    }
}

impl Drop for Cluster {
    /// Waiting closes the script's input, which ends it.
    fn drop(&mut self) {
        _ = self.script.wait();
    }
}

pub async fn client(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// What psql prints for a query, if it can connect.
pub fn psql(location: &str, variables: &[(&str, &str)], sql: &str) -> Option<String> {
    let mut psql = Command::new("psql");
    psql.env_clear().envs(std::env::vars().filter(|(name, _)| name == "PATH")).env("HOME", "/nonexistent");
    let output = psql.envs(variables.iter().copied()).args(["-wXAt", "-d", location, "-c", sql]).output().unwrap();
    output.status.success().then(|| String::from_utf8(output.stdout).unwrap().trim().to_owned())
}
