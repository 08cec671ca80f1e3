//! O3O: editing sessions, the retry schedule, restarts that forget every key, and an eavesdropper.

use std::sync::Arc;
use std::time::Duration;

use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Checksum, Timestamp};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::ambiguity::MAX_RETRY_LAG;
use crate::oracle::{Fact, Kind};
use crate::simulation::Simulation;

pub const FIRST_UNRELATED_KEY: usize = 1000;

pub async fn send_all(simulation: &Arc<Simulation>) {
    let mut senders: JoinSet<_> = (0..simulation.scenario.documents).map(|key| edit(simulation.clone(), key)).collect();
    if simulation.chance(0.3) {
        senders.spawn(run_job(simulation.clone()));
    }
    senders.join_all().await;
}

/// Sessions on one key. Without a restart, a reopened key goes on counting.
async fn edit(simulation: Arc<Simulation>, key: usize) {
    let (mut deliveries, mut epoch, mut version) = (JoinSet::new(), 0, 0);
    let gaps = [100..3_000, 3_000..20_000, 3_000..20_000, 10_000..70_000][simulation.pick_index(4)].clone();
    for _ in 0..1 + simulation.pick_index(4) / 3 {
        for _ in 0..[0, 1, 2, 3, 3, 5, 5, 12][simulation.pick_index(8)] {
            sleep(simulation.pick_duration(gaps.clone())).await;
            if simulation.scenario.restarts && version > 0 && simulation.chance(0.2) {
                deliveries.shutdown().await;
                (epoch, version) = (epoch + 1, 0);
                simulation.add_trace(|| format!("O3O forgets key {key}"));
                sleep(simulation.pick_duration(3_000..40_000)).await;
            }
            version += 1;
            deliveries.spawn(deliver_event(simulation.clone(), Fact { key, epoch, version, kind: Kind::Saved }));
            if simulation.chance(0.04) {
                deliveries.spawn(deliver_event(simulation.clone(), Fact { key, epoch, version, kind: Kind::Unknown }));
            }
        }
        sleep(Duration::from_secs(30)).await;
        deliveries.spawn(deliver_event(simulation.clone(), Fact { key, epoch, version, kind: Kind::Closed }));
    }
    deliveries.join_all().await;
}

async fn run_job(simulation: Arc<Simulation>) {
    sleep(simulation.pick_duration(0..60_000)).await;
    deliver_event(simulation, Fact { key: 99, epoch: 0, version: 0, kind: Kind::Job }).await;
}

/// A save of a document that has nothing to do with the others, for each process and customer.
pub async fn send_unrelated(simulation: &Arc<Simulation>, round: usize) {
    for index in 0..2 * simulation.scenario.processes {
        let fact = Fact { key: FIRST_UNRELATED_KEY + round * 10 + index, epoch: 0, version: 1, kind: Kind::Saved };
        let number = simulation.oracle().add_fact(fact);
        post(
            simulation,
            index / 2,
            fact,
            callback(simulation, fact, number, simulation.get_gate_time()).signed_at(simulation.get_gate_time()),
        )
        .await;
    }
}

pub async fn deliver_event(simulation: Arc<Simulation>, fact: Fact) {
    let (number, created_at) = (simulation.oracle().add_fact(fact), simulation.get_gate_time());
    simulation.add_trace(|| format!("#{number} is {fact:?}"));
    for delay in [0, 10, 60] {
        let lag = if delay > 0 && simulation.scenario.lags {
            simulation.pick_duration(0..MAX_RETRY_LAG * 1000)
        } else {
            Duration::ZERO
        };
        sleep(Duration::from_secs(delay) + lag).await;
        let date = if simulation.scenario.restamps { simulation.get_gate_time() } else { created_at };
        let callback = callback(&simulation, fact, number, date).signed_at(simulation.get_gate_time());
        if simulation.injects_fault(simulation.scenario.replays, 0.3) {
            let (simulation, copy) = (
                simulation.clone(),
                callback.clone().delivery_id(format!("replay-{}", simulation.pick_index(1 << 30))),
            );
            let delay = simulation.pick_duration(1..60_000);
            // Only what has reached the store is replayed, or the eavesdropper would be one more way to deliver it.
            let is_safe = move |simulation: &Simulation| {
                simulation.oracle().has_arrived(number, date) && !simulation.is_fault_free()
            };
            tokio::spawn(async move {
                sleep(delay).await;
                if is_safe(&simulation) {
                    post(&simulation, simulation.pick_index(simulation.scenario.processes), fact, copy).await;
                }
            });
        }
        if simulation.injects_fault(true, simulation.scenario.loss) {
            continue;
        }
        if post(&simulation, simulation.pick_index(simulation.scenario.processes), fact, callback).await
            && !simulation.injects_fault(true, simulation.scenario.loss / 2.0)
        {
            return simulation.oracle().record_acknowledgement(number);
        }
    }
}

/// Returns whether a 2xx came within O3O's timeout. A request that it gives up on is dropped, as by a server.
async fn post(simulation: &Arc<Simulation>, process: usize, fact: Fact, callback: TestCallback) -> bool {
    let process = simulation.processes.lock()[process].clone();
    let mut request = JoinSet::new();
    request.spawn(process.handle_request(simulation.scenario.get_customer(fact.key), callback));
    matches!(timeout(Duration::from_secs(10), request.join_next()).await, Ok(Some(Ok(true))))
}

/// The field `n` tells the oracle which event this is. The library passes it on unread.
fn callback(simulation: &Simulation, fact: Fact, number: usize, date: Timestamp) -> TestCallback {
    let Fact { key, epoch, version, kind } = fact;
    let status = match kind {
        Kind::Job => {
            let body = format!(r#"{{"n":{number},"event":"job.done","job":{{"id":"job"}}}}"#);
            return TestCallback::raw("job.done", body).delivery_id(format!("d-{number}"));
        }
        Kind::Saved => "saved",
        Kind::Closed => "closed",
        Kind::Unknown => "renamed",
    };
    let sha256 = Checksum::of([key as u8, epoch, version as u8]);
    let managed = &simulation.oracle().managed;
    let (key, is_final) = (
        managed
            .key(key)
            .map_or_else(|| (key / if simulation.scenario.tenants { 2 } else { 1 }).to_string(), str::to_owned),
        managed.is_final(fact),
    );
    let body = format!(
        r#"{{"n":{number},"final":{is_final},"timestamp":"{date:.0}","status":"{status}","key":"{key}","version":{version},"url":"/{number}","size":1,"sha256":"{sha256}"}}"#
    );
    TestCallback::raw(&format!("document.{status}"), body).delivery_id(format!("d-{number}"))
}

/// The number and the date in a body, or in a stored form that holds one.
pub fn identify_event(bytes: &[u8]) -> (usize, Option<Timestamp>) {
    let value = |name: &[u8], end: &[u8]| {
        let start = bytes.windows(name.len()).position(|window| window == name)? + name.len();
        std::str::from_utf8(bytes[start..].split(|byte| end.contains(byte)).next()?).ok()
    };
    (
        value(br#""n":"#, b",}").unwrap().parse().unwrap(),
        value(br#""timestamp":""#, b"\"").map(|it| it.parse().unwrap()),
    )
}
