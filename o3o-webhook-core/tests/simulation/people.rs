//! People who open, edit, leave and upload one managed document, and the promise that is made to them.
//!
//! Content is the set of edits that went into it, so it shows what a version was built on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use o3o_webhook_core::StoreError;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::gate;
use crate::oracle::{Fact, Invocation, Kind, Oracle};
use crate::simulation::Simulation;

pub const ID: &str = "plan";

type Content = u128;

#[derive(Default)]
pub struct ManagedDocument {
    /// O3O's side, for each key in order of first use.
    sessions: Vec<Session>,
    edits: u32,
    /// What each save holds, and whether it was a final one.
    saves: BTreeMap<Fact, (Content, bool)>,
    current: (Content, i64),
    stored: Vec<Content>,
    conflicts: BTreeSet<Fact>,
    /// Somebody has uploaded, or has used a key long after getting it.
    is_provoked: bool,
}

struct Session {
    key: String,
    content: Content,
    version: u64,
    viewers: usize,
    visits: usize,
}

impl ManagedDocument {
    pub fn key(&self, session: usize) -> Option<&str> {
        self.sessions.get(session).map(|session| session.key.as_str())
    }

    pub fn is_final(&self, fact: Fact) -> bool {
        self.saves.get(&fact).is_some_and(|&(_, is_final)| is_final)
    }

    fn edit(&mut self) -> Content {
        self.edits += 1;
        1 << self.edits
    }

    /// Returns the fault, if the save hides an edit or goes back.
    pub fn store(&mut self, invocation: Invocation) -> Option<String> {
        let &(content, _) = self.saves.get(&invocation.fact)?;
        if invocation.is_conflict {
            self.conflicts.insert(invocation.fact);
            return None;
        }
        let (before, revision) = std::mem::replace(&mut self.current, (content, invocation.revision));
        self.stored.push(content);
        let is_sound = content & before == before && (invocation.revision > revision || content == before);
        (!is_sound).then(|| format!("{invocation:?} with {content:b} replaced revision {revision} with {before:b}"))
    }

    /// Whether the edits of a save are in content that was stored, or in a conflict.
    pub fn has(&self, save: Fact) -> bool {
        let conflicts = self.conflicts.iter().map(|conflict| self.saves[conflict].0);
        self.saves
            .get(&save)
            .is_none_or(|(edits, _)| self.stored.iter().copied().chain(conflicts).any(|it| it & edits == *edits))
    }

    /// Whether there were conflicts, and whether they came with no upload and no old tab.
    pub fn conflicts(&self) -> (bool, bool) {
        (!self.conflicts.is_empty(), !self.conflicts.is_empty() && !self.is_provoked)
    }
}

pub async fn run_visits(simulation: &Arc<Simulation>) {
    let mut people = JoinSet::new();
    let (has_uploads, has_old_tabs) = (simulation.chance(0.3), simulation.chance(0.3));
    for _ in 0..2 + simulation.pick_index(7) {
        sleep(simulation.pick_duration(if simulation.chance(0.5) { 0..20_000 } else { 25_000..110_000 })).await;
        match simulation.pick_index(5) {
            0 if has_uploads => people.spawn(upload(simulation.clone())),
            1 if has_old_tabs => people.spawn(visit(simulation.clone(), simulation.pick_duration(20_000..200_000))),
            _ => people.spawn(visit(simulation.clone(), simulation.pick_duration(0..1_500))),
        };
    }
    people.join_all().await;
}

/// A task of its own, which ends with the process that serves it.
async fn call_process<T: Send + 'static, F>(
    simulation: &Simulation,
    request: impl FnOnce(Arc<crate::process::Process>) -> F,
) -> Option<T>
where
    F: Future<Output = Result<T, StoreError>> + Send + 'static,
{
    let process = simulation.processes.lock()[simulation.pick_index(simulation.scenario.processes)].clone();
    tokio::spawn(request(process)).await.ok()?.ok()
}

async fn upload(simulation: Arc<Simulation>) {
    simulation.oracle().managed.is_provoked = true;
    let inner = simulation.clone();
    let write = async move |revision, process: Arc<crate::process::Process>| {
        sleep(inner.pick_duration(0..3_000)).await;
        if process.is_dead() {
            return Err(StoreError::Timeout);
        }
        inner.add_trace(|| format!("an upload is revision {revision}"));
        let oracle: &mut Oracle = &mut inner.oracle();
        let edit = oracle.managed.edit();
        let (_, before) = std::mem::replace(&mut oracle.managed.current, (edit, revision));
        oracle.require(revision > before, || format!("an upload has revision {revision}, after {before}"));
        Ok(())
    };
    call_process(&simulation, |process| async move {
        process.get_documents().replace(ID, |revision| write(revision, process.clone())).await
    })
    .await;
}

/// `delay` is how long the key lies in a tab before the editor connects.
async fn visit(simulation: Arc<Simulation>, delay: Duration) {
    let asked = simulation.elapsed();
    let Some(key) = call_process(&simulation, |process| async move { process.get_documents().open(ID).await }).await
    else {
        return;
    };
    // A key that was slow to reach the browser is as good as an old tab.
    let is_slow = simulation.scenario.slow_store && simulation.elapsed() > asked + Duration::from_secs(1);
    sleep(delay).await;
    let index = {
        let managed = &mut simulation.oracle().managed;
        managed.is_provoked |= is_slow || delay > Duration::from_secs(2);
        let index = managed.sessions.iter().position(|session| session.key == key).unwrap_or_else(|| {
            managed.sessions.push(Session { key, content: managed.current.0, version: 0, viewers: 0, visits: 0 });
            managed.sessions.len() - 1
        });
        managed.sessions[index].viewers += 1;
        managed.sessions[index].visits += 1;
        index
    };
    simulation.add_trace(|| format!("somebody who asked at {asked:?} joins key {index}"));
    let (mut deliveries, mut visits) = (JoinSet::new(), None);
    let mut send = |kind, version| {
        deliveries.spawn(gate::deliver_event(simulation.clone(), Fact { key: index, epoch: 0, version, kind }))
    };
    for steps_left in (0..1 + simulation.pick_index(4)).rev() {
        sleep(simulation.pick_duration(500..25_000)).await;
        let edits = simulation.chance(0.7);
        let managed = &mut simulation.oracle().managed;
        let (edit, session) = (managed.edit(), &mut managed.sessions[index]);
        session.viewers -= usize::from(steps_left == 0);
        visits = (session.viewers == 0).then_some(session.visits);
        if edits {
            (session.content, session.version) = (session.content | edit, session.version + 1);
            let fact = Fact { key: index, epoch: 0, version: session.version, kind: Kind::Saved };
            managed.saves.insert(fact, (session.content, session.viewers == 0));
            send(Kind::Saved, fact.version);
        }
    }
    sleep(Duration::from_secs(30)).await;
    let (latest_visits, version) = {
        let session = &simulation.oracle().managed.sessions[index];
        (session.visits, session.version)
    };
    if visits == Some(latest_visits) {
        send(Kind::Closed, version);
    }
    deliveries.join_all().await;
}
