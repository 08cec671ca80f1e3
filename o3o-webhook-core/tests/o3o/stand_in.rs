use o3o_webhook_core::testing::{Attempt, Faults, StandIn};

use crate::wire::{Wire, answer};

fn timeline(attempts: &[Attempt]) -> Vec<(u64, usize, bool)> {
    attempts.iter().map(|attempt| (attempt.at.as_secs(), attempt.callback, attempt.is_accepted())).collect()
}

#[tokio::test]
async fn it_tries_three_times_on_o3os_schedule_under_one_delivery_id() {
    let (o3o, app) = (StandIn::start().await.unwrap(), Wire::start([answer("500 No", "")]).await);
    let attempts = o3o.deliver(&app.url, &[o3o.save("k", "text")], Faults::none()).await;
    assert_eq!(timeline(&attempts), [(0, 0, false), (10, 0, false), (70, 0, false)]);
    let id = |head: &String| head.lines().find(|line| line.starts_with("x-o3o-delivery")).unwrap().to_owned();
    assert_eq!(app.requests().iter().map(id).collect::<std::collections::BTreeSet<_>>().len(), 1);
}

#[tokio::test]
async fn a_seed_repeats_its_duplicates_swaps_and_losses() {
    let (o3o, app) = (StandIn::start().await.unwrap(), Wire::start([answer("204 No Content", "")]).await);
    let session: Vec<_> = (0..20).map(|_| o3o.save("k", "text")).collect();
    let run = async |faults| timeline(&o3o.deliver(&app.url, &session, faults).await);
    assert_eq!(run(Faults::none()).await, (0..20).map(|index| (index as u64 * 5, index, true)).collect::<Vec<_>>());
    let first = run(Faults::unruly(1)).await;
    assert_eq!(first, run(Faults::unruly(1)).await);
    assert_ne!(first, run(Faults::unruly(2)).await);
    let accepted: Vec<_> = first.iter().filter(|attempt| attempt.2).map(|attempt| attempt.1).collect();
    assert!(accepted.len() > 20 && accepted.len() < first.len() && !accepted.is_sorted(), "{first:?}");
}
