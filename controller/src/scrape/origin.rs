//! Where one port of a pod is, and under which name and path it answers.

use std::net::SocketAddr;

use http::{Response, Uri, header};

pub struct Origin {
    pub address: SocketAddr,
    /// The `host` header, if that is not the address.
    pub authority: Option<String>,
    /// It comes before each path.
    pub base_path: String,
}

impl Origin {
    /// The path that a response redirects to, if that is on the same pod. Its token must reach no other.
    pub fn redirect_of<T>(&self, response: &Response<T>) -> Option<String> {
        let location =
            response.headers().get(header::LOCATION).filter(|_| response.status().is_redirection())?;
        let target = Uri::try_from(location.as_bytes()).ok()?;
        let own_name = self.authority.clone().unwrap_or_else(|| self.address.to_string());
        let is_same_pod = target.authority().is_none_or(|name| name.as_str().eq_ignore_ascii_case(&own_name));
        let path = target.path_and_query()?.as_str();
        (is_same_pod && path.starts_with('/') && !path.starts_with("//")).then(|| path.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_redirect_to_the_same_name_and_port_is_followed() {
        let address = ([10, 0, 0, 1], 8000).into();
        let origin = Origin { address, authority: Some("gpu:8000".into()), base_path: String::new() };
        let follow = |location| {
            let response = Response::builder().status(307).header(header::LOCATION, location);
            origin.redirect_of(&response.body(()).unwrap())
        };
        for location in ["/metrics/", "http://GPU:8000/metrics/"] {
            assert_eq!(follow(location).as_deref(), Some("/metrics/"));
        }
        for location in ["http://gpu:9000/metrics/", "http://other:8000/", "//other/metrics", "metrics", ""] {
            assert_eq!(follow(location), None, "{location}");
        }
    }
}
