use o3o_webhook_core::auth::{ApiKey, CallbackState, DocBuilder};
use o3o_webhook_core::testing::{self, API_KEY, Faults, StandIn};
use o3o_webhook_core::{FetchError, HandlerError, MemoryStore, Outcome, Receiver};

use crate::wire::{Wire, answer};

pub fn docbuilder(base: &str) -> DocBuilder {
    DocBuilder::new(base, ApiKey::new(API_KEY).unwrap()).unwrap()
}

#[tokio::test]
async fn a_job_whose_callback_never_came_is_handled_once_even_if_it_comes_later() {
    let (o3o, receiver) = (StandIn::start().await.unwrap(), Receiver::new(testing::secrets(), MemoryStore::new()));
    let callbacks = [o3o.finish_job("a/b?c", "pdf"), o3o.fail_job("d")];
    let app = Wire::start([answer("503 Down", "")]).await;
    o3o.deliver(&app.url, &callbacks, Faults::none()).await;
    for (callback, id) in callbacks.iter().zip(["a/b?c", "d"]) {
        let report = docbuilder(o3o.url()).job(id).await.unwrap();
        assert_eq!((report.callback, report.callback_attempts), (Some(CallbackState::Failed), Some(3)));
        let (found, late) = (report.delivery.unwrap(), callback.delivery());
        assert!(found.is_recovered() && found.event() == late.event());
        let handler = async |_| Ok::<_, HandlerError>(());
        assert!(matches!(receiver.handle(found, handler).await, Ok(Outcome::Handled(()))));
        assert!(matches!(receiver.handle(late, handler).await, Ok(Outcome::Duplicate)));
    }
}

#[tokio::test]
async fn a_running_job_has_no_event_and_its_callback_state_may_take_any_shape() {
    for callback in [r#""pending""#, r#"{"state":"pending"}"#, r#"{"url":"http://app","delivery":"pending"}"#] {
        let wire =
            Wire::start([answer("200 OK", &format!(r#"{{"id":"j","status":"running","callback":{callback}}}"#))]).await;
        let report = docbuilder(&wire.url).job("j").await.unwrap();
        assert!(report.delivery.is_none() && report.job.status == "running");
        assert_eq!(report.callback, Some(CallbackState::Pending));
    }
}

#[tokio::test]
async fn an_answer_that_is_not_the_job_is_an_error() {
    for body in ["<html>", "[]", r#"{"id":"another","status":"done"}"#] {
        let wire = Wire::start([answer("200 OK", body)]).await;
        assert!(matches!(docbuilder(&wire.url).job("j").await, Err(FetchError::Unreadable(_))), "{body}");
    }
}
