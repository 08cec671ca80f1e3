//! Several O3O servers behind one receiver, each with its own secrets and its own state.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::address::Address;
use crate::engine::handler_error::HandlerError;
use crate::verify::refusal::{Code, Refusal};
use crate::verify::secrets::Secrets;
use crate::verify::verifier::Verifier;

/// How long a removed secret or tenant goes on working.
const KEPT: Duration = Duration::from_secs(60);
/// How often a wrong signature, or an unknown name, can cause a look-up. O3O's retry comes after 10 s.
const RECHECK: Duration = Duration::from_secs(5);
/// How long secrets stand in while look-ups fail, which outlasts a database's failover.
const STAND_IN: Duration = Duration::from_secs(15 * 60);
const TIME_LIMIT: Duration = Duration::from_secs(3);
/// Look-ups for names that are not known to be tenants, which anybody can cause.
const STRANGERS: usize = 4;
const MAX_UNKNOWN: usize = 4096;
const MAX_NAME: usize = 256;

type Name = Box<dyn Fn(Address<'_>) -> Option<String> + Send + Sync>;
type LookUp = Box<dyn Fn(String) -> BoxFuture<'static, Result<Option<Secrets>, HandlerError>> + Send + Sync>;

/// Finds each request's tenant and its secrets. Give it to [`Receiver::for_tenants`](crate::Receiver::for_tenants).
///
/// Answers are kept for a minute, or for 5 seconds once a signature fails. While look-ups fail, secrets that were
/// found in the last 15 minutes still verify. A look-up may take 3 seconds, and at most four run at once for
/// names that are not yet known.
pub struct Tenants {
    name: Name,
    look_up: LookUp,
    cache: Mutex<Cache>,
    strangers: Semaphore,
}

#[derive(Default)]
struct Cache {
    slots: HashMap<String, Arc<Slot>>,
    /// The names in the order in which they were added. Only those that are no tenant are ever dropped.
    added: VecDeque<String>,
}

#[derive(Default)]
struct Slot {
    answer: Mutex<Option<Answer>>,
    /// Requests for one name share a look-up.
    asking: tokio::sync::Mutex<()>,
}

type Found = Result<Option<Arc<Verifier>>, Refusal>;

struct Answer {
    found: Found,
    at: Instant,
    /// The secrets from the last look-up that did not fail, with its time.
    last_known: Option<(Arc<Verifier>, Instant)>,
}

impl Tenants {
    /// `name` reads the tenant's name from a request's address, which anybody can choose. `look_up` returns its
    /// secrets, or `None` if there is no such tenant. Names are compared byte for byte, so match them exactly.
    ///
    /// The empty name shares its state with a receiver that has no tenants. Use it to change secrets with no restart.
    pub fn new<F, E>(
        name: impl Fn(Address<'_>) -> Option<String> + Send + Sync + 'static,
        look_up: impl FnOnce(String) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Option<Secrets>, E>> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let look_up: LookUp = Box::new(move |name| {
            let asked = look_up.clone()(name);
            Box::pin(async { Ok(asked.await?) })
        });
        Self { name: Box::new(name), look_up, cache: Mutex::default(), strangers: Semaphore::new(STRANGERS) }
    }

    pub(super) fn name(&self, address: Address<'_>) -> Option<String> {
        (self.name)(address).filter(|name| name.len() <= MAX_NAME)
    }

    /// `has_failed` says that the secrets which this returned a moment ago did not fit.
    pub(super) async fn find(&self, name: &str, has_failed: bool) -> Found {
        let slot = self.slot(name);
        if let Some(found) = slot.recent(has_failed) {
            return found;
        }
        let asked = async {
            let _alone = slot.asking.lock().await;
            if let Some(found) = slot.recent(has_failed) {
                return found;
            }
            let _permit = if slot.was_tenant() {
                None
            } else {
                Some(
                    timeout(TIME_LIMIT / 3, self.strangers.acquire())
                        .await
                        .map_err(|_| failed("too many unknown names at once"))?,
                )
            };
            let found = (self.look_up)(name.to_owned()).await.map_err(|error| failed(&error.to_string()));
            slot.note(found.map(|secrets| secrets.map(|secrets| Arc::new(Verifier::new(secrets)))), has_failed)
        };
        timeout(TIME_LIMIT, asked).await.unwrap_or_else(|_| slot.note(Err(failed("no answer in 3 s")), has_failed))
    }

    fn slot(&self, name: &str) -> Arc<Slot> {
        let Cache { slots, added } = &mut *self.cache.lock();
        if let Some(slot) = slots.get(name) {
            return slot.clone();
        }
        if added.len() >= MAX_UNKNOWN
            && let Some(oldest) = added.pop_front()
            && slots.get(&oldest).is_some_and(|slot| !slot.was_tenant())
        {
            slots.remove(&oldest);
        }
        added.push_back(name.to_owned());
        slots.entry(name.to_owned()).or_default().clone()
    }
}

impl Slot {
    fn was_tenant(&self) -> bool {
        self.answer.lock().as_ref().is_some_and(|answer| answer.last_known.is_some())
    }

    fn recent(&self, has_failed: bool) -> Option<Found> {
        let limit = |answer: &Answer| if has_failed || !matches!(answer.found, Ok(Some(_))) { RECHECK } else { KEPT };
        self.answer.lock().as_ref().filter(|it| it.at.elapsed() < limit(it)).map(|it| it.usable(has_failed))
    }

    fn note(&self, found: Found, has_failed: bool) -> Found {
        let (mut answer, at) = (self.answer.lock(), Instant::now());
        let last_known = match &found {
            Ok(verifier) => verifier.clone().map(|verifier| (verifier, at)),
            Err(_) => answer.take().and_then(|answer| answer.last_known),
        };
        answer.insert(Answer { found, at, last_known }).usable(has_failed)
    }
}

impl Answer {
    /// The secrets often live in the store's database, and O3O would give up on a save during its outage.
    fn usable(&self, has_failed: bool) -> Found {
        let stand_in = self.last_known.as_ref().filter(|(_, at)| !has_failed && at.elapsed() < STAND_IN);
        stand_in.map_or_else(|| self.found.clone(), |(verifier, _)| Ok(Some(verifier.clone())))
    }
}

fn failed(cause: &str) -> Refusal {
    Refusal::new(Code::TenantUnavailable, format!("the tenant's secrets could not be looked up: {cause}"))
}

impl fmt::Debug for Tenants {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tenants").finish_non_exhaustive()
    }
}
