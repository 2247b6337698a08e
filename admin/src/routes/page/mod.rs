//! The files of the admin page.

use axum::Router;
use axum::http::header;
use axum::routing::get;

const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Each by its path, with its type.
const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/page/main.js", SCRIPT, include_str!("main.js")),
    ("/page/dom.js", SCRIPT, include_str!("dom.js")),
    ("/page/format.js", SCRIPT, include_str!("format.js")),
    ("/page/history.js", SCRIPT, include_str!("history.js")),
    ("/page/pools.js", SCRIPT, include_str!("pools.js")),
    ("/page/traffic.js", SCRIPT, include_str!("traffic.js")),
];
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'";

pub fn routes() -> Router {
    let mut router = Router::new();
    for (path, content_type, text) in FILES {
        let headers = [(header::CONTENT_TYPE, content_type), (header::CONTENT_SECURITY_POLICY, POLICY)];
        router = router.route(path, get((headers, text)));
    }
    router
}
