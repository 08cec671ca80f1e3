//! The program around the snippets that `exactly_once.py` appends. It takes a Postgres URL, and a content for each save.
#![deny(warnings)]

use o3o_webhook_core::testing::{self, StandIn};
use o3o_webhook_core::{Outcome, PostgresStore, Receiver};

#[tokio::main]
async fn main() {
    let mut arguments = std::env::args().skip(1);
    let (url, o3o) = (arguments.next().unwrap(), StandIn::start().await.unwrap());
    let receiver = Receiver::new(testing::secrets(), PostgresStore::connect(&url).await.unwrap());
    let (pool, downloader) = (connect(&url), Downloader::new(o3o.url()).unwrap());
    let handler = move |delivery| on_event(pool.clone(), downloader.clone(), delivery);

    for content in arguments {
        let (save, handler) = (o3o.save("report", content).delivery(), handler.clone());
        // The second run is refused, so the call fails after its commit.
        let (refusals, refused) = std::sync::mpsc::channel();
        let twice = move |delivery: Delivery| {
            let (runs, refusals) = ([handler(delivery.clone()), handler(delivery)], refusals.clone());
            async move {
                for run in runs {
                    run.await.inspect_err(|error| refusals.send(error.to_string()).unwrap())?;
                }
                Ok::<_, HandlerError>(())
            }
        };
        receiver.handle(save.clone(), twice.clone()).await.unwrap();
        assert!(matches!(receiver.handle(save, twice).await, Ok(Outcome::Duplicate)));
        let refused: Vec<_> = refused.try_iter().collect();
        assert!(matches!(&refused[..], [only] if only.contains("token is used up, dead or made up")), "{refused:?}");
    }
    assert!(receiver.inbox().list(0, 1).await.unwrap().is_empty());
}
