//! Reading bodies.

use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Checksum, Code, Event, Refusal, Timestamp, Verifier};
use serde_json::{Value, json};

use crate::rig::{saved, time};

fn parse(event: &str, body: impl Into<bytes::Bytes>) -> Result<Event, Refusal> {
    let callback = TestCallback::raw(event, body);
    let (request, body) = (callback.request("/"), callback.body());
    let verified = Verifier::new(testing::secrets()).verify(request.headers(), &body, Timestamp::now())?;
    Ok(verified.parse()?.event().clone())
}

#[test]
fn a_save_has_every_documented_field() {
    let callback =
        saved(3, 0).content("abc").field("autosave", true).field("modifiedByUser", false).field("final", true);
    let delivery =
        callback.field("users", json!([{ "id": "u-1", "name": "Ánh" }, { "id": 42, "name": "陈" }])).delivery();
    let Event::Saved(doc) = delivery.event() else { panic!("{delivery:?}") };
    assert_eq!((doc.key.as_str(), doc.version, doc.timestamp), ("k", 3, time(0)));
    assert_eq!((doc.file_type.as_str(), doc.title.as_str()), ("docx", "Kế hoạch quý.docx"));
    assert_eq!((doc.autosave, doc.is_final, doc.modified_by_user), (true, true, false));
    assert_eq!(
        doc.users.iter().map(|user| format!("{} {}", user.id, user.name)).collect::<Vec<_>>(),
        ["u-1 Ánh", "42 陈"]
    );
    assert_eq!(doc.saved_by.as_ref().unwrap().name, "Đỗ Minh Châu");
    assert_eq!(doc.file().url.expose(), "http://o3o.invalid/o3o/embed/files/doc_1?v=3&exp=1&sig=5ec2e7");
    assert_eq!(doc.file().size, 3);
    assert_eq!(doc.file().sha256.to_string(), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

#[test]
fn a_job_has_every_documented_field() {
    let stamp = |second| time(second).to_string();
    let done =
        TestCallback::job_done("job_1").content("pdf").file_field("expires_at", stamp(5)).file_field("pages", 12);
    let done =
        done.field("created_at", stamp(1)).field("started_at", stamp(2)).at(time(3)).field("expires_at", stamp(4));
    let Event::JobDone(job) = done.delivery().event().clone() else { panic!() };
    assert_eq!([job.id, job.kind, job.status], ["job_1", "convert", "done"]);
    assert_eq!(
        [job.created_at, job.started_at, job.finished_at, job.expires_at],
        [1, 2, 3, 4].map(|it| Some(time(it)))
    );
    let output = &job.outputs[0];
    let names = [&output.file_id, &output.filename, &output.format, &output.content_type];
    assert_eq!(names, ["file_1", "kết quả.pdf", "pdf", "application/pdf"]);
    assert_eq!((output.pages, output.expires_at, job.error), (Some(12), Some(time(5)), None));
    assert_eq!(output.file().map(|file| (file.size, file.sha256)), Some((3, Checksum::of("pdf"))));

    for (error, code) in [(json!({ "code": "c", "message": "m" }), "c"), (json!("m"), "")] {
        let Event::JobFailed(job) = TestCallback::job_failed("j").field("error", error).delivery().event().clone()
        else {
            panic!()
        };
        assert_eq!(job.error.map(|error| (error.code, error.message)), Some((code.to_owned(), "m".to_owned())));
    }
}

#[test]
fn only_what_correctness_needs_is_required() {
    let full: serde_json::Map<String, Value> = serde_json::from_slice(&saved(1, 0).body()).unwrap();
    let required = ["status", "key", "version", "timestamp", "url", "size", "sha256"];
    for name in full.keys() {
        for replacement in [None, Some(Value::Null), Some(json!([-1.5]))] {
            let mut body = full.clone();
            body.remove(name);
            body.extend(replacement.map(|value| (name.clone(), value)));
            match parse("document.saved", Value::from(body).to_string()) {
                Ok(event) => assert!(!required.contains(&name.as_str()) && matches!(event, Event::Saved(_)), "{name}"),
                Err(refusal) => {
                    assert_eq!(
                        (refusal.code(), required.contains(&name.as_str())),
                        (Code::BodyUnreadable, true),
                        "{name}"
                    );
                    assert!(refusal.to_string().contains(&format!("`{name}`")), "{refusal}");
                }
            }
        }
    }
}

#[test]
fn what_is_not_an_event_is_refused_with_its_cause() {
    let cases: [(&str, bytes::Bytes, &str); 8] = [
        ("document.saved", "".into(), "not a JSON object"),
        ("document.saved", r#"["saved"]"#.into(), "not a JSON object"),
        ("document.saved", "{".into(), "not valid JSON"),
        ("document.saved", b"{\"title\":\"\xff\"}"[..].into(), "not UTF-8"),
        ("document.saved", saved(0, 0).body(), "saves count from 1"),
        ("document.saved", saved(1, 0).field("sha256", "abc").body(), "64 hex digits"),
        ("job.done", r#"{"event":"job.done"}"#.into(), "`job`"),
        ("job.done", r#"{"event":"job.done","job":{}}"#.into(), "`job.id`"),
    ];
    for (event, body, cause) in cases {
        let refusal = parse(event, body).unwrap_err();
        assert!(refusal.code() == Code::BodyUnreadable && refusal.to_string().contains(cause), "{cause}: {refusal}");
    }
}

#[test]
fn escapes_are_read_and_an_odd_user_is_skipped() {
    let delivery = saved(1, 0).field("title", "a\"b\\\n").field("users", json!([7, { "id": "u" }])).delivery();
    let document = delivery.event().document().unwrap();
    assert_eq!((document.title.as_str(), document.users.len(), document.users[0].id.as_str()), ("a\"b\\\n", 1, "u"));
}

#[test]
fn a_jobs_error_hides_a_quoted_query_when_formatted() {
    let failed = TestCallback::job_failed("j").field("error", "cannot fetch https://app.example/1?sig=9").delivery();
    assert!(format!("{failed:?}").contains(r#"cannot fetch https://app.example/1?…""#));
}

#[test]
fn times_may_be_spelled_in_any_iso_8601_way() {
    for text in
        ["2027-01-15T08:00:00Z", "2027-01-15T08:00:00.000+00:00", "2027-01-15T15:00:00+07:00", "2027-01-15T08:00:00"]
    {
        assert_eq!(
            saved(1, 9).field("timestamp", text).delivery().event().document().unwrap().timestamp,
            time(0),
            "{text}"
        );
    }
}

#[test]
fn a_title_cut_in_the_middle_of_a_character_does_not_cost_the_save() {
    let body = String::from_utf8(saved(1, 0).field("title", "@").body().into()).unwrap().replace('@', r"\ud83d");
    assert_eq!(parse("document.saved", body).unwrap().document().unwrap().title, "");
}

#[test]
fn new_fields_statuses_and_kinds_come_through() {
    assert_eq!(
        saved(1, 0).field("review", json!({ "open": 2 })).delivery().json::<Value>().unwrap()["review"]["open"],
        2
    );
    let renamed = parse("document.renamed", r#"{"status":"renamed","key":"k","version":"any"}"#).unwrap();
    assert!(matches!(renamed, Event::Unknown(_)) && renamed.subject() == Some("k"));
    let progress = parse("job.progress", r#"{"event":"job.progress","job":{"id":"j"}}"#).unwrap();
    assert_eq!((progress.name(), progress.subject()), ("job.progress", Some("j")));
    assert_eq!(parse("batch.done", r#"{"event":"batch.done"}"#).unwrap().subject(), None);
    let merge = TestCallback::job_done("j").field("kind", "merge").delivery();
    assert!(matches!(merge.event(), Event::JobDone(job) if job.kind == "merge"));
}
