//! Several receivers and workers in virtual time, between a model of O3O and a store that misbehaves.
//!
//! A seed decides everything, and replays exactly. `O3O_SIM_SEEDS=0..1000000` sets the range, and a range of one
//! seed prints what happened. `oracle` has the guarantees that every run must keep.
#![allow(clippy::unwrap_used)]

mod ambiguity;
mod application;
mod database;
mod gate;
#[path = "../support/operations.rs"]
mod operations;
mod operator;
mod oracle;
mod people;
mod process;
mod simulation;

use std::ops::Range;

use database::Database;
use oracle::Totals;
use simulation::Simulation;

/// The rates that release 0.2.0 had with this definition of ambiguity, as a count and what it is a share of. None may rise.
const MAX_RATES: [(&str, &str, f64); 3] = [
    ("ambiguous_keys", "forgotten_keys", 2025.0 / 34_350.0),
    ("ambiguous_keys_with_older_content", "forgotten_keys", 300.0 / 34_350.0),
    ("known_fault_restamped_close_retires_key_in_use", "runs_with_people", 1.0 / 332_965.0),
];

fn run_seed(seed: u64, is_traced: bool, create_database: fn() -> Database) -> (Result<Totals, String>, Vec<String>) {
    // The library draws its jitter and its tokens from this.
    fastrand::seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let simulation = Simulation::new(seed, is_traced, create_database());
        (simulation.run_scenario().await, simulation.trace())
    })
}

fn check_seeds(default_seeds: Range<u64>, create_database: fn() -> Database) {
    let seeds = std::env::var("O3O_SIM_SEEDS").map_or(default_seeds, |text| {
        let (start, end) = text.split_once("..").expect("O3O_SIM_SEEDS is a range, such as 0..1000");
        start.parse().unwrap()..end.parse().unwrap()
    });
    let (mut totals, mut violations) = (Totals::new(), Vec::new());
    for seed in seeds.clone() {
        let (result, trace) = run_seed(seed, seeds.end - seeds.start == 1, create_database);
        trace.iter().for_each(|line| println!("{line}"));
        match result {
            Ok(counts) => counts.into_iter().for_each(|(name, count)| *totals.entry(name).or_default() += count),
            Err(violation) => violations.push(format!("seed {seed}: {violation}")),
        }
    }
    println!("{totals:#?}");
    for (name, base, max_rate) in MAX_RATES {
        let [count, base_count] = [name, base].map(|name| totals.get(name).copied().unwrap_or_default() as f64);
        // Three standard deviations, as each run of the engine samples other faults.
        let limit = max_rate * base_count + 3.0 * (max_rate * base_count).sqrt().max(1.0);
        violations
            .extend((count > limit).then(|| format!("{name} is {count} of {base_count} {base}, over {limit:.0}")));
    }
    assert!(
        violations.is_empty(),
        "{} violations:\n{}",
        violations.len(),
        violations[..violations.len().min(12)].join("\n")
    );
}

#[test]
fn keeps_guarantees_on_memory_store() {
    check_seeds(0..1500, Database::create_memory);
}

#[test]
fn keeps_guarantees_on_sqlite() {
    check_seeds(0..100, Database::create_sqlite);
}

#[test]
fn replays_seed_exactly() {
    for seed in 0..60 {
        let [first, second] = [(); 2].map(|()| run_seed(seed, true, Database::create_memory).1);
        assert!(first.len() > 1 && first == second, "seed {seed}");
    }
}
