//! An operator who retries, forces and discards entries at random, through any process.

use std::sync::Arc;

use o3o_webhook_core::{Inbox, Selection, StoreError};
use tokio::time::sleep;

use crate::gate;
use crate::simulation::Simulation;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Command {
    Retry,
    Force,
    Discard,
}

/// Never returns.
pub async fn run_commands(simulation: &Arc<Simulation>) {
    while simulation.scenario.operator && !simulation.is_fault_free() {
        sleep(simulation.pick_duration(1_000..30_000)).await;
        let inbox = simulation.processes.lock()[simulation.pick_index(simulation.scenario.processes)].get_inbox();
        // A task, which ends with the process that serves it.
        tokio::spawn(run_command(simulation.clone(), inbox));
    }
    std::future::pending().await
}

async fn run_command(simulation: Arc<Simulation>, inbox: Inbox) -> Result<(), StoreError> {
    // A forced save replaces a managed document's content with no regard to ancestry, which its oracle does not model.
    let command_count = if simulation.scenario.people.is_some() { 3 } else { 4 };
    let command =
        [Command::Retry, Command::Retry, Command::Discard, Command::Force][simulation.pick_index(command_count)];
    let entries = inbox.list(0, 100).await?;
    let Some(entry) = entries.get(simulation.pick_index(entries.len().max(1))) else { return Ok(()) };
    let announce = |body: &[u8]| {
        let number = gate::identify_event(body).0;
        simulation.add_trace(|| format!("an operator runs {command:?} on #{number}"));
        simulation.oracle().record_command(number, command);
    };
    if simulation.chance(0.7) {
        announce(entry.body());
        return match command {
            Command::Retry => inbox.retry(entry.id).await,
            Command::Force => inbox.force(entry.id).await,
            Command::Discard => inbox.discard(entry.id).await,
        }
        .map(drop);
    }
    let key = entry.delivery.as_ref().and_then(|delivery| delivery.event().subject()).unwrap();
    let selected = inbox.select(Selection::all().key(key)).await?;
    for id in selected.ids() {
        inbox.get(id).await?.inspect(|entry| announce(entry.body()));
    }
    match command {
        Command::Retry => selected.retry(drop).await,
        Command::Force => selected.force(drop).await,
        Command::Discard => selected.discard(drop).await,
    }
    .map(drop)
}
