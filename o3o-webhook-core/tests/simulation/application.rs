//! The handler, with everything that can go wrong in one.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use o3o_webhook_core::{Completion, Conflict, Delivery, Event, HandlerError};
use tokio::time::sleep;

use crate::oracle::Invocation;
use crate::process::Connection;
use crate::simulation::Simulation;
use crate::{gate, people};

pub async fn handle(process: Arc<Connection>, delivery: Delivery) -> Result<(), HandlerError> {
    let (number, is_save) = (gate::identify_event(delivery.body()).0, matches!(delivery.event(), Event::Saved(_)));
    let is_managed = delivery.event().subject().is_some_and(|key| key.starts_with("o3o-"));
    let expected_tenant = process.simulation.scenario.tenants.then(|| get_customer(&process, number));
    process
        .simulation
        .oracle()
        .require(delivery.tenant() == expected_tenant, || format!("#{number} has a wrong tenant"));
    process
        .simulation
        .oracle()
        .require(delivery.document_id() == is_managed.then_some(people::ID), || "a wrong id".into());
    run_handler(process, number, is_save, Some(delivery.revision()), delivery.completion()?).await
}

/// `customer` is that of the request whose handler this is.
pub async fn handle_inline(process: Arc<Connection>, customer: &str, delivery: Delivery) -> Result<(), HandlerError> {
    let number = gate::identify_event(delivery.body()).0;
    let is_own = customer == get_customer(&process, number);
    process.simulation.oracle().require(is_own, || format!("#{number} has another customer's request head"));
    handle(process, delivery).await
}

fn get_customer(process: &Connection, number: usize) -> &'static str {
    process.simulation.scenario.get_customer(process.simulation.oracle().get_fact(number).key)
}

pub async fn handle_conflict(process: Arc<Connection>, conflict: Conflict) -> Result<(), HandlerError> {
    let number = conflict.json::<serde_json::Value>()?["n"].as_u64().unwrap() as usize;
    run_handler(process, number, true, None, conflict.completion()?).await
}

/// A conflict has no revision.
async fn run_handler(
    process: Arc<Connection>,
    number: usize,
    is_save: bool,
    revision: Option<i64>,
    token: Completion,
) -> Result<(), HandlerError> {
    let (simulation, scenario) = (&process.simulation, &process.simulation.scenario);
    let wait_for = async |duration: Duration| {
        if !duration.is_zero() {
            sleep(duration).await;
        }
        if process.is_dead() {
            pending::<()>().await;
        }
    };
    wait_for(Duration::ZERO).await;
    let invocation = simulation.oracle().record_start(number, is_save, revision);
    simulation.add_trace(|| format!("process {} invokes {invocation:?}", process.number));
    if scenario.slow_handlers {
        wait_for(simulation.pick_duration(if simulation.chance(0.2) { 5_000..25_000 } else { 0..2_000 })).await;
    }

    let failure = if simulation.is_during(&scenario.outage) || simulation.injects_fault(true, scenario.failures) {
        Some("down".into())
    } else {
        simulation.injects_fault(scenario.permanent_errors, 0.1).then(|| HandlerError::permanent("gone"))
    };
    if let Some(error) = failure {
        simulation.add_trace(|| format!("#{number} fails: {error}"));
        simulation.oracle().record_failure(invocation, error.is_permanent());
        return Err(error);
    }
    if scenario.poison && is_save && (invocation.fact.key, invocation.fact.epoch, invocation.fact.version) == (0, 0, 2)
    {
        simulation.oracle().record_poisoning(invocation);
        process.kill();
        return pending().await;
    }

    let token = token.expose().to_owned();
    if scenario.completes && simulation.injects_fault(scenario.doubtful_handlers, 0.15) {
        // The application goes on with a request that this invocation has stopped waiting for.
        let (simulation, delay) = (simulation.clone(), simulation.pick_duration(0..20_000));
        tokio::spawn(async move {
            sleep(delay).await;
            take_effect(&simulation, invocation, &token);
        });
        wait_for(process.simulation.pick_duration(0..10_000)).await;
        return Err(HandlerError::in_doubt("no answer"));
    }
    simulation.oracle().require_latest(invocation);
    if !take_effect(simulation, invocation, &token) {
        return Err("the token is dead".into());
    }

    if simulation.injects_fault(scenario.crashes, 0.05) {
        process.kill();
    }
    wait_for(Duration::ZERO).await;
    match simulation.injects_fault(scenario.doubtful_handlers, 0.2).then(|| simulation.pick_index(4)) {
        Some(0) => std::panic::resume_unwind(Box::new("on purpose")),
        Some(1) => pending().await,
        Some(2) if scenario.completes => Err(HandlerError::permanent("after the commit")),
        Some(_) => Err(HandlerError::in_doubt("no answer")),
        None => Ok(()),
    }
}

fn take_effect(simulation: &Simulation, invocation: Invocation, token: &str) -> bool {
    let is_alive = !simulation.scenario.completes || simulation.database.commit_completion(token);
    if is_alive {
        simulation.add_trace(|| format!("{invocation:?} takes effect"));
        simulation.oracle().record_effect(invocation);
    }
    is_alive
}
