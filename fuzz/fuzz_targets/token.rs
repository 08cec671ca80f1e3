//! The token checker accepts exactly the signed tokens that keep O3O's rules.
//!
//! The input is tried as a token, and its two lines are signed as a header and a payload.
#![no_main]

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use hmac::{Hmac, KeyInit, Mac};
use o3o_webhook_core::Timestamp;
use o3o_webhook_core::auth::{DocBuilderTokens, EmbedTokens};
use o3o_webhook_core::testing::JWT_SECRET;
use serde_json::Value;

const NOW: f64 = 1_800_000_000.0;
const DAY: f64 = 86_400.0;

fn accepts(token: &str) -> (bool, bool) {
    let now = Timestamp::constant(NOW as i64, 0);
    let docbuilder = DocBuilderTokens::new(JWT_SECRET).is_ok_and(|tokens| tokens.check(token, now).is_ok());
    (docbuilder, EmbedTokens::new(JWT_SECRET).is_ok_and(|tokens| tokens.check(token, now).is_ok()))
}

libfuzzer_sys::fuzz_target!(|input: &str| {
    assert_eq!(accepts(input), (false, false), "nobody signed this");
    let Some((header, payload)) = input.split_once('\n') else { return };
    let signed = format!("{}.{}", BASE64.encode(header), BASE64.encode(payload));
    let mac = Hmac::<sha2::Sha256>::new_from_slice(JWT_SECRET.as_bytes()).expect("any key will do");
    let token = format!("{signed}.{}", BASE64.encode(mac.chain_update(&signed).finalize().into_bytes()));

    let [header, claims] = [header, payload].map(|json| serde_json::from_str::<Value>(json).unwrap_or_default());
    let time = |name, absent| claims.get(name).map_or(Some(absent), Value::as_f64).unwrap_or(f64::NAN);
    let (expires, issued) = (time("exp", f64::NAN), time("iat", NOW));
    let has_begun = time("nbf", NOW) <= NOW + 60.0 && issued <= NOW + 60.0;
    let is_text = |name| claims.get(name).is_none_or(Value::is_string);
    let is_plain = is_text("sub") && is_text("jti") && claims.get("aud").is_none();
    let is_live = header["alg"] == "HS256" && expires >= NOW - 60.0 && has_begun && is_plain;
    let has_config = claims["document"].is_object() && claims["editor"].is_object();
    let embed = is_live && has_config && expires - issued <= DAY;
    assert_eq!(accepts(&token), (is_live && expires <= NOW + DAY, embed));

    let mut changed = token.into_bytes();
    let index = input.len() * 31 % changed.len();
    changed[index] ^= 1;
    assert_eq!(accepts(&String::from_utf8_lossy(&changed)), (false, false), "one other bit");
});
