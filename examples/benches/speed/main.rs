//! The benchmarks: `cargo bench --bench speed -- NAME`. `docs/performance.md` has the results.
//!
//! Rivals take turns within each round, and a ratio is the median of the rounds' ratios.
#![allow(clippy::unwrap_used)]

mod baseline;
mod calls;
mod download;
mod features;
mod job;
mod latency;
mod load;
mod migration;
mod requests;
mod scale;
#[path = "../../tests/support/server.rs"]
mod server;
mod waiting;

use std::process::Command;

use requests::Kind;

#[tokio::main]
async fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["calls"] => calls::run(),
        ["sqlite", ref words @ ..] => requests::shapes(Kind::Sqlite, words).await,
        ["memory"] => requests::memory().await,
        ["postgres", ref words @ ..] => requests::shapes(Kind::Postgres, words).await,
        ["keys"] => scale::keys().await,
        ["backlog"] => scale::backlogs().await,
        ["drain"] => scale::drain().await,
        ["retry"] => scale::retry().await,
        ["idle"] => waiting::idle().await,
        ["handover"] => waiting::handover().await,
        ["soak"] => scale::soak().await,
        ["download"] => download::run().await,
        ["job"] => job::run().await,
        ["open", store] => features::open(kind(store)).await,
        ["completing", store] => features::completing(kind(store)).await,
        ["tenants", store] => features::tenants(kind(store)).await,
        ["migration", store] => migration::run(kind(store)).await,
        ["latency"] => latency::run().await,
        ["serve-job"] => job::serve_by_hand().await,
        ["serve-baseline", store] => baseline::serve(store).await,
        ["fetch", base, event, path] => download::fetch(base, event, path).await,
        _ => eprintln!("usage: cargo bench --bench speed -- NAME, with a name from docs/performance.md"),
    }
}

fn kind(store: &str) -> Kind {
    match store {
        "sqlite" => Kind::Sqlite,
        "postgres" => Kind::Postgres,
        _ => panic!("the store is sqlite or postgres"),
    }
}

/// This program again, to play a part in a process of its own.
fn own_program(arguments: &[&str]) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(arguments);
    command
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Prints each rival's median and its ratio to the first. A round has one figure for each rival.
fn report(title: &str, unit: &str, rivals: &[&str], rounds: &[Vec<f64>]) {
    println!("{title}");
    for (index, rival) in rivals.iter().enumerate() {
        let (figure, ratio) =
            (median(rounds.iter().map(|round| round[index])), median(rounds.iter().map(|it| it[index] / it[0])));
        println!("  {rival:<28}{figure:>10.0} {unit}  {ratio:6.2}x");
    }
}
