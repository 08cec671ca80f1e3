//! Whose request head an inline retry gets. Time is virtual.

use std::sync::Arc;

use o3o_webhook_core::Delivery;
use o3o_webhook_core::testing::TestCallback;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::rig::*;

type Headers = &'static [(&'static str, &'static str)];

#[tokio::test(start_paused = true)]
async fn retries_on_replica_that_has_original_head() {
    let (first, uses) = (Rig::new().at("/cb"), Arc::new(Mutex::new(Vec::new())));
    let replicas = [first.neighbour(), first];
    for request in 1..=20 {
        let (rig, uses) = (replicas[request as usize % 2].clone(), uses.clone());
        let clock = rig.clone();
        let handler = async move |event: Delivery| {
            uses.lock().push((request, version(&event)));
            if clock.elapsed() < seconds(100) { Err("down".into()) } else { Ok(()) }
        };
        rig.send_to(&TestCallback::saved(&request.to_string(), request), handler).await.unwrap();
    }
    sleep(seconds(300)).await;
    assert_eq!(replicas[0].deliveries().len(), 20);
    assert!(uses.lock().iter().all(|(request, event)| request == event), "{uses:?}");
}

#[tokio::test(start_paused = true)]
async fn uses_fallback_only_if_forwarded_host_scheme_and_prefix_match() {
    let table: [(Headers, Headers, bool); 9] = [
        (&[("x-forwarded-host", "a.example")], &[("x-forwarded-host", "A.example")], true),
        (&[("x-forwarded-host", "a.example")], &[("x-forwarded-host", "b.example")], false),
        (&[], &[("x-forwarded-host", "b.example")], false),
        (&[("x-forwarded-proto", "https")], &[("x-forwarded-proto", "http")], false),
        (&[("x-forwarded-prefix", "/a")], &[("x-forwarded-prefix", "/b")], false),
        (&[("x-forwarded-for", "192.0.2.1")], &[("x-forwarded-for", "192.0.2.2")], true),
        (
            &[("forwarded", "for=192.0.2.1;host=a;proto=https")],
            &[("forwarded", "For=192.0.2.2; Host=a; proto=https")],
            true,
        ),
        (&[("forwarded", "for=192.0.2.1;host=a")], &[("forwarded", "for=192.0.2.1;host=b")], false),
        (&[("forwarded", "proto=https")], &[("forwarded", "proto=http")], false),
    ];
    for (original, fallback, is_used) in table {
        let mut rig = Rig::new().at("/cb");
        rig.headers = original;
        rig.fail(&saved(1, 0)).await;
        let mut rig = rig.restart().await;
        rig.headers = fallback;
        assert_eq!(rig.send(&TestCallback::job_done("j")).await, HANDLED);
        sleep(seconds(10)).await;
        assert_eq!(rig.entries().await.is_empty(), is_used, "{original:?} {fallback:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn bounds_retained_heads_by_bytes_and_retries_the_rest_with_fallback() {
    let (mut rig, marker) = (Rig::new().at("/cb"), Arc::new(()));
    rig.headers = vec![("cookie", &*"c".repeat(1 << 20).leak())].leak();
    for key in 0..100 {
        let (marker, clock) = (marker.clone(), rig.clone());
        let handler = async move |_| if clock.elapsed().is_zero() { Err(format!("{marker:?}").into()) } else { Ok(()) };
        rig.send_to(&TestCallback::saved(&key.to_string(), 1), handler).await.unwrap();
    }
    assert_eq!(Arc::strong_count(&marker) - 1, 48);
    sleep(seconds(10)).await;
    assert_eq!(rig.deliveries().len(), 100);
}

#[tokio::test(start_paused = true)]
async fn request_waits_for_replica_that_has_head_of_older_entry() {
    let first = Rig::new().at("/cb");
    let (second, clock) = (first.neighbour(), first.clone());
    let handler = async move |_| if clock.elapsed().is_zero() { Err("down".into()) } else { Ok(()) };
    first.send_to(&saved(1, 0), handler).await.unwrap();
    sleep(seconds(1) / 10).await;
    assert_eq!(second.send(&saved(2, 0)).await, HANDLED);
    assert_eq!(first.handled(), "saved 1, saved 2");
}
