//! Everything that talks to O3O, against real servers on 127.0.0.1.
#![allow(clippy::unwrap_used)]

#[path = "../support/certificates.rs"]
mod certificates;
mod downloads;
mod files;
mod https;
mod jobs;
mod rate_limit;
mod stand_in;
mod tokens;
mod wire;

/// Runs one test of this program again, for what a process cannot change about itself.
fn passes(mut child: std::process::Command) {
    let report = String::from_utf8(child.output().unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
}
