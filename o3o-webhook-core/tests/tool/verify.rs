use std::time::Duration;

use o3o_webhook_core::Timestamp;
use o3o_webhook_core::testing::{DOCBUILDER_SECRET, GATE_SECRET, TestCallback};

use crate::tool_with;

const BODY: &str =
    "{\n  \"status\": \"closed\", \"key\": \"Hợp đồng\",\n  \"version\": 0, \"timestamp\": \"2027-01-02T00:00:00Z\"\n}";

fn capture(callback: &TestCallback, line_end: &str) -> String {
    let head: String = callback.headers().iter().map(|(name, value)| format!("{name}: {value}{line_end}")).collect();
    format!("POST /o3o/callback HTTP/1.1{line_end}{head}{line_end}{BODY}")
}

fn callback() -> TestCallback {
    TestCallback::raw("document.closed", BODY)
}

#[tokio::test]
async fn a_capture_is_valid_however_its_head_was_saved() {
    let plain = capture(&callback(), "\n");
    let headers_only = plain.split_once('\n').unwrap().1.to_owned();
    for text in
        [capture(&callback(), "\r\n"), format!("\u{FEFF}\n{plain}"), format!("{plain}\r\n"), headers_only, plain]
    {
        assert!(tool_with(&["verify"], &text, &[]).await.ok().ends_with("valid: document.closed Hợp đồng\n"));
    }
}

#[tokio::test]
async fn an_invalid_capture_gets_its_likely_cause() {
    let (plain, gate) = (capture(&callback(), "\n"), "O3O_EMBED_CALLBACK_SECRET");
    let newline_secret = format!("{GATE_SECRET}\n");
    let cases: [(String, &[_], &str); 7] = [
        (plain.replace('\n', "\r\n"), &[], "line ends were changed to CRLF"),
        (plain.replace("content-length", "x-length") + "\n", &[], "gained a trailing newline"),
        (plain.clone(), &[(gate, newline_secret.as_str())], "secret O3O_EMBED_CALLBACK_SECRET has a trailing newline"),
        (
            plain.clone(),
            &[(gate, DOCBUILDER_SECRET), ("O3O_DOCBUILDER_CALLBACK_SECRET", GATE_SECRET)],
            "other sender's secret",
        ),
        (plain.clone(), &[(gate, ""), ("O3O_DOCBUILDER_CALLBACK_SECRET", "\r")], "no callback secret is set"),
        (plain.replace("x-o3o-signature", "x-other"), &[], "signature_missing"),
        (BODY.to_owned(), &[], "not an HTTP request"),
    ];
    for (text, variables, cause) in cases {
        tool_with(&["verify"], &text, variables).await.fails_with(cause);
    }
}

#[tokio::test]
async fn an_old_capture_fails_on_the_clock_unless_its_arrival_is_given() {
    let then = Timestamp::now() - Duration::from_secs(5000);
    let text = capture(&callback().signed_at(then), "\r\n");
    tool_with(&["verify"], &text, &[]).await.fails_with("the clocks are 50");
    tool_with(&["verify", "--at", &then.as_second().to_string()], &text, &[]).await.ok();
    tool_with(&["verify", "--at", &then.to_string()], &text, &[]).await.ok();
}
