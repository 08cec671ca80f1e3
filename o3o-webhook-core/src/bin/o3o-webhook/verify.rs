//! `verify`: judges a captured request.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use o3o_webhook_core::{Headers, Secrets, Timestamp, Verifier};

use crate::Result;
use crate::terminal::{read_text, say};

#[derive(Args)]
pub struct Verify {
    /// The raw request: headers, an empty line, then the body. `-` is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// When it arrived, in Unix seconds or as 2027-01-02T03:04:05Z [default: now]
    #[arg(long, value_name = "TIME", value_parser = time)]
    at: Option<Timestamp>,
}

fn time(text: &str) -> std::result::Result<Timestamp, jiff::Error> {
    text.parse().map_or_else(|_| text.parse(), Timestamp::from_second)
}

impl Verify {
    pub fn run(self) -> Result {
        let (verifier, capture) = (Verifier::new(Secrets::from_env()?), read_text(&self.file)?);
        let mut slots = [httparse::EMPTY_HEADER; 200];
        let (fields, mut body) = split(capture.trim_start(), &mut slots)?;
        let headers: Headers = fields.iter().map(|field| (field.name, field.value)).collect();
        let field = |name| fields.iter().find(|field| field.name.eq_ignore_ascii_case(name)).map(|field| field.value);
        let now = self.at.unwrap_or_else(Timestamp::now);

        // A capture is usually old, and its age must not hide a second fault.
        let timeless = verifier.clone().tolerance(Duration::MAX);
        let length = field("content-length").and_then(|value| str::from_utf8(value).ok()?.parse().ok());
        if let Some((declared, rest)) = length.and_then(|length| body.split_at_checked(length))
            && !rest.is_empty()
            && timeless.verify(headers, declared, now).is_ok()
        {
            eprintln!("ignoring what follows the body, such as an editor's trailing newline");
            body = declared;
        }
        let delivery = match timeless.diagnose(headers, body, now).and_then(|verified| verified.parse()) {
            Ok(delivery) => delivery,
            Err(_) if field("transfer-encoding").is_some() && !body.starts_with(b"{") => {
                return Err("the body is still chunked: capture it after the chunks are joined".into());
            }
            Err(refusal) => return Err(format!("invalid: {refusal}").into()),
        };
        if let Err(refusal) = verifier.verify(headers, body, now) {
            return Err(format!("invalid: {refusal}. The signature is right; --at sets the time of arrival").into());
        }
        say(format!("valid: {} {}", delivery.event().name(), delivery.event().subject().unwrap_or_default()))
    }
}

fn split<'a>(
    capture: &'a str,
    slots: &'a mut [httparse::Header<'a>],
) -> Result<(&'a [httparse::Header<'a>], &'a [u8])> {
    let is_request_line = |line: &str| line.split(' ').next().is_some_and(|word| !word.contains(':'));
    let head = capture.split_once('\n').filter(|(line, _)| is_request_line(line)).map_or(capture, |(_, rest)| rest);
    match httparse::parse_headers(head.as_bytes(), slots) {
        Ok(httparse::Status::Complete((length, fields))) => Ok((fields, &head.as_bytes()[length..])),
        Ok(httparse::Status::Partial) => Err("not an HTTP request: no empty line ends the headers".into()),
        Err(error) => {
            Err(format!("not an HTTP request (headers, an empty line, the body; lines end in LF or CRLF): {error}")
                .into())
        }
    }
}
