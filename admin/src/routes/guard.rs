//! Who may call the admin routes.
//!
//! A web page can point its own host name at this port, and then read the answers through its visitor's browser. Its
//! requests still have its name in `Host`.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use podpick_wire::names::TOKEN_HEADER;

use crate::Admin;

/// For the routes that show pools and pods, or that change things.
pub async fn private(State(admin): State<Arc<Admin>>, request: Request, next: Next) -> Response {
    let access = &admin.controller.access;
    if !access.allows(request.headers()) {
        let has_sent_one =
            ["authorization", TOKEN_HEADER].iter().any(|&name| request.headers().contains_key(name));
        let advice = if has_sent_one {
            "the token that was sent is not the controller's: check PODPICK_TOKEN or --token-file\n"
        } else {
            "this needs the controller's token: set PODPICK_TOKEN or pass --token-file, or send it as a bearer token\n"
        };
        return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], advice).into_response();
    }
    if access.token.is_none() {
        if !has_own_host(&request) {
            return foreign_host();
        }
        // Any page may send a POST to any host, although it cannot read the answer.
        if request.method() != Method::GET && request.headers().contains_key(header::ORIGIN) {
            return (StatusCode::FORBIDDEN, "a web page may not do this\n").into_response();
        }
    }
    next.run(request).await
}

/// For the routes of probes and Prometheus, which have no token and may know this port by any name.
pub async fn for_monitors(State(admin): State<Arc<Admin>>, request: Request, next: Next) -> Response {
    let access = &admin.controller.access;
    // A browser adds this to every request, and a page can change its value but cannot remove it.
    let is_from_browser = request.headers().contains_key(header::ACCEPT_LANGUAGE);
    let has_token = access.token.is_some() && access.allows(request.headers());
    if is_from_browser && !has_token && !has_own_host(&request) {
        return foreign_host();
    }
    next.run(request).await
}

fn foreign_host() -> Response {
    let advice = "the Host of this request is not this port's own. Use its IP address, localhost or its machine's \
                  name, or give the controller a token and send that\n";
    (StatusCode::FORBIDDEN, advice).into_response()
}

fn has_own_host(request: &Request) -> bool {
    let authority = match request.headers().get(header::HOST) {
        Some(host) => Authority::try_from(host.as_bytes()).ok(),
        // HTTP/2 has it in the URI. No browser leaves it out.
        None if request.uri().authority().is_none() => return true,
        None => request.uri().authority().cloned(),
    };
    authority.is_some_and(|authority| is_own_name(authority.host()))
}

fn is_own_name(host: &str) -> bool {
    host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || host.eq_ignore_ascii_case("localhost")
        || nix::unistd::gethostname().is_ok_and(|own| own.eq_ignore_ascii_case(host))
}
