use actix_web::HttpResponse;
use actix_web::http::StatusCode;
use o3o_webhook_core::Code;

/// What a handler may return in its `Ok`. A status outside 2xx counts as a failure.
pub trait Answer {
    /// The response for O3O.
    fn into_response(self) -> HttpResponse;
}

/// Answers 204.
impl Answer for () {
    fn into_response(self) -> HttpResponse {
        StatusCode::NO_CONTENT.into_response()
    }
}

impl Answer for StatusCode {
    fn into_response(self) -> HttpResponse {
        HttpResponse::new(self)
    }
}

impl Answer for HttpResponse {
    fn into_response(self) -> HttpResponse {
        self
    }
}

/// Copies the core's answer across, as actix has its own version of the `http` types.
pub(crate) fn refuse(code: Code) -> HttpResponse {
    let (parts, body) = code.response().into_parts();
    let mut response = HttpResponse::build(StatusCode::from_u16(parts.status.as_u16()).expect("a valid status"));
    for (name, value) in &parts.headers {
        response.insert_header((name.as_str(), value.as_bytes()));
    }
    response.body(body)
}
