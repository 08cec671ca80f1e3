//! Uploads and operator commands beside a busy document. Time is virtual.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{HandlerError, Selection, StoreError};
use tokio::time::sleep;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn runs_command_after_current_invocation_in_any_process() {
    for (is_inline, is_remote, is_upload) in (0..8).map(|bits| (bits & 1 > 0, bits & 2 > 0, bits & 4 > 0)) {
        let rig = Rig::new();
        let key = rig.receiver.documents().open("plan").await.unwrap();
        for save in (1..=80).map(|version| TestCallback::saved(&key, version)) {
            match is_inline {
                true => drop(rig.send_slow(&save, seconds(1)).await),
                false => rig.enqueue(&save).await,
            }
        }
        let handler = async |_| {
            sleep(seconds(1)).await;
            Ok(())
        };
        let worker = (!is_inline).then(|| tokio::spawn(rig.worker(handler).run(std::future::pending::<()>())));
        sleep(Duration::from_millis(2500)).await;

        let receiver = if is_remote { rig.neighbour().receiver } else { rig.receiver.clone() };
        let last_id = rig.entries().await.last().unwrap().id;
        match is_upload {
            true => receiver.documents().replace("plan", async |_| Ok::<_, StoreError>(())).await.unwrap(),
            false => assert!(receiver.inbox().discard(last_id).await.unwrap()),
        }
        let case = format!("inline={is_inline} remote={is_remote} upload={is_upload} at {:?}", rig.elapsed());
        assert!(
            rig.deliveries().len() == 3 && rig.elapsed() <= Duration::from_millis(3100),
            "{case}: {}",
            rig.handled()
        );
        worker.inspect(|worker| worker.abort());
    }
}

#[tokio::test(start_paused = true)]
async fn selection_by_key_reads_only_that_keys_entries() {
    let rig = Rig::new();
    for key in 0..1000 {
        rig.enqueue(&TestCallback::saved(&key.to_string(), 1)).await;
    }
    for version in 1..=300 {
        rig.send_to(&saved(version, 0), async |_| Err(HandlerError::permanent("gone"))).await.unwrap();
        rig.enqueue(&saved(1000 + version, 0)).await;
    }
    rig.enqueue(&TestCallback::job_done("k")).await;
    let mislabelled = TestCallback::raw("document.closed", saved(5000, 0).body());
    assert!(rig.at("/cb").receive(&mislabelled).await.is_err());

    rig.store.reads.store(0, SeqCst);
    let selected = rig.receiver.inbox().select(Selection::all().key("k")).await.unwrap();
    assert_eq!((selected.ids(), rig.store.reads.load(SeqCst)), (Vec::from_iter(1001..=1602), 602));
    assert_eq!(selected.discard(drop).await.unwrap().changed, 602);
    assert_eq!(rig.receiver.inbox().count().await.unwrap().ready, 1000);
}
