//! The `o3o-webhook` binary, run as a process.
#![allow(clippy::unwrap_used)]

mod app;
mod inbox;
mod send;
mod tokens;
mod verify;

use std::process::Stdio;

use o3o_webhook_core::testing::{DOCBUILDER_SECRET, GATE_SECRET, JWT_SECRET};
use tokio::io::AsyncWriteExt;

/// The exit code, and all that was printed.
#[derive(Debug)]
struct Run {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Run {
    #[track_caller]
    fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.stdout
    }

    #[track_caller]
    fn fails_with(self, cause: &str) -> String {
        assert!(self.code == 1 && self.stderr.contains(cause), "{cause}: {self:?}");
        self.stdout
    }
}

async fn tool(arguments: &[&str]) -> Run {
    tool_with(arguments, "", &[]).await
}

async fn tool_with(arguments: &[&str], input: &str, variables: &[(&str, &str)]) -> Run {
    let secrets = [
        ("O3O_EMBED_CALLBACK_SECRET", GATE_SECRET),
        ("O3O_DOCBUILDER_CALLBACK_SECRET", DOCBUILDER_SECRET),
        ("O3O_EMBED_JWT_SECRET", JWT_SECRET),
        ("O3O_DOCBUILDER_JWT_SECRET", JWT_SECRET),
    ];
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_o3o-webhook"));
    command.args(arguments).env_clear().envs(secrets).envs(variables.iter().copied());
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // The tool may fail before it reads.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes()).await;
    let output = child.wait_with_output().await.unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    for secret in [GATE_SECRET, DOCBUILDER_SECRET, JWT_SECRET, "sig=", "\x1b"] {
        assert!(!stdout.contains(secret) && !stderr.contains(secret), "{secret:?} in {stdout} {stderr}");
    }
    Run { code: output.status.code().unwrap(), stdout, stderr }
}
