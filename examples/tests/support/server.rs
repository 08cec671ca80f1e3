//! A server in a process of its own, for the process tests and the benchmarks.
#![allow(dead_code, reason = "each of the two uses its own part")]

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use o3o_webhook_core::testing::{DOCBUILDER_SECRET, GATE_SECRET, TestCallback};

/// It is killed when dropped.
pub struct Server {
    pub child: Child,
    pub address: SocketAddr,
    pub log: Arc<Mutex<String>>,
}

impl Server {
    /// The relay, on a free port. With SIGXFSZ ignored, a limit on file size acts as a full disk.
    ///
    /// It discards events, unless `more` has `--forward`.
    pub fn relay(framework: &str, mode: &str, store: &str, more: &[&str]) -> Self {
        let mut command = Command::new("sh");
        command.args([
            "-c",
            r#"trap "" XFSZ; ulimit -n "$(ulimit -Hn)"; exec "$@""#,
            "sh",
            env!("CARGO_BIN_EXE_relay"),
        ]);
        Self::start(
            command
                .args(["--framework", framework, "--mode", mode, "--store", store, "--listen", "127.0.0.1:0"])
                .args(more)
                .args((!more.contains(&"--forward")).then_some("--discard")),
        )
    }

    /// The program prints `listening on ADDRESS` to standard error.
    pub fn start(command: &mut Command) -> Self {
        command.env("O3O_EMBED_CALLBACK_SECRET", GATE_SECRET).env("O3O_DOCBUILDER_CALLBACK_SECRET", DOCBUILDER_SECRET);
        let mut child = command.env_remove("RUST_LOG").stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let mut printed = lines.by_ref().inspect(|line| assert!(!line.starts_with("Error"), "{line}"));
        let log = Arc::new(Mutex::new(String::new()));
        let address = printed.find_map(|line| {
            *log.lock().unwrap() += &format!("{line}\n");
            line.strip_prefix("listening on ")?.parse().ok()
        });
        let address = address.unwrap();
        let shared = log.clone();
        std::thread::spawn(move || lines.for_each(|line| *shared.lock().unwrap() += &(line + "\n")));
        Self { child, address, log }
    }

    pub fn url(&self) -> String {
        format!("http://{}/o3o/callback", self.address)
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Such as `--fsize=1000:`.
    pub fn limit(&self, limit: &str) {
        assert!(
            Command::new("prlimit").args(["--pid", &self.child.id().to_string(), limit]).status().unwrap().success()
        );
    }

    pub fn memory(&self, field: &str) -> f64 {
        memory(self.child.id(), field)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A figure from `/proc`, such as `VmHWM`, in MiB.
pub fn memory(process: u32, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

pub fn head(callback: &TestCallback) -> String {
    let lines: String = callback.headers().iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    format!("POST /o3o/callback HTTP/1.1\r\nhost: app\r\n{lines}\r\n")
}

/// The callback as the bytes of an HTTP request.
pub fn wire(callback: &TestCallback) -> Vec<u8> {
    [head(callback).as_bytes(), &callback.body()].concat()
}
