//! A server's own name and base path, which its requests need and its clients must not be sent to.

use podpick_wire::state::{Endpoint, Pool};

use super::intake::Intake;
use crate::directory::Directory;
use crate::host::Stream;

/// Puts the pool's base path before the request's own. A search in several pools has that of its `first` pod.
pub(super) fn add_to_request(
    directory: &Directory,
    pool: Option<&Pool>,
    intake: &Intake,
    first: Option<&String>,
    stream: &mut dyn Stream,
) {
    let pool = pool.or_else(|| Some(find(directory, "", first?)?.0));
    let Some(Pool { base_path, .. }) = pool.filter(|pool| !pool.base_path.is_empty()) else { return };
    let mut path = intake.rewritten_path.clone();
    stream.request_headers(&mut |name, value| {
        if name == ":path" {
            path.get_or_insert_with(|| String::from_utf8_lossy(value).into_owned());
        }
    });
    stream.set_request_header(":path", Some(&format!("{base_path}{}", path.unwrap_or_default())));
}

/// Makes a redirect to the pod at `address` one to the gateway. vLLM and SGLang send one for a path with a final slash.
pub(super) fn remove_from_redirect(
    directory: &Directory,
    pool_id: &str,
    address: &str,
    stream: &mut dyn Stream,
) {
    let location = stream.response_header("location").and_then(|value| String::from_utf8(value).ok());
    if let Some((location, (pool, endpoint))) = location.zip(find(directory, pool_id, address))
        && let Some(path) = path_on_gateway(&location, &endpoint.authority, &pool.base_path)
    {
        stream.set_response_header("location", Some(path));
    }
}

/// `None` if `location` is on another server.
fn path_on_gateway<'a>(location: &'a str, authority: &str, base_path: &str) -> Option<&'a str> {
    let path = match location.strip_prefix("http://").or(location.strip_prefix("https://")) {
        Some(rest) => rest.strip_prefix(authority)?,
        None => location,
    };
    // A server may not know of the path that a proxy has put it under.
    let path = path.strip_prefix(base_path).filter(|rest| rest.starts_with('/')).unwrap_or(path);
    (path.starts_with('/') && !path.starts_with("//")).then_some(path)
}

/// An empty `pool_id` stands for any pool.
fn find<'a>(directory: &'a Directory, pool_id: &str, address: &str) -> Option<(&'a Pool, &'a Endpoint)> {
    let mut pools = directory.pools().filter(|(id, _)| pool_id.is_empty() || *id == pool_id);
    pools.find_map(|(_, pool)| {
        Some((pool, pool.endpoints.iter().find(|endpoint| endpoint.address == address)?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::portable_test;

    #[portable_test]
    fn only_a_redirect_to_the_pod_itself_becomes_a_path() {
        for location in ["http://gpu:80/llm/v1/x?y", "https://gpu:80/v1/x?y", "/llm/v1/x?y"] {
            assert_eq!(path_on_gateway(location, "gpu:80", "/llm"), Some("/v1/x?y"));
        }
        for location in ["http://gpu:8000/v1/x", "http://login/v1/x", "http://gpu:80//login/x", "x"] {
            assert_eq!(path_on_gateway(location, "gpu:80", "/llm"), None, "{location}");
        }
    }
}
