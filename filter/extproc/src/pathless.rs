//! NGINX Gateway Fabric tells neither a request's method nor its path, so those are made up from its body.

use envoy_types::pb::envoy::config::core::v3::HeaderValue;
use envoy_types::pb::envoy::service::ext_proc::v3::ProcessingRequest;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_request::Request as Part;
use podpick_core::request::parser::guess_path;

/// Whether this message has headers without a path, from a gateway that sends the body unasked.
pub fn lacks_path(message: &ProcessingRequest) -> bool {
    let Some(Part::RequestHeaders(part)) = &message.request else { return false };
    let mut headers = part.headers.iter().flat_map(|map| &map.headers);
    message.protocol_config.is_none() && headers.all(|header| header.key != ":path")
}

pub fn has_body(message: &ProcessingRequest) -> bool {
    matches!(&message.request, Some(Part::RequestHeaders(part)) if !part.end_of_stream)
}

/// Gives the headers in `first` a method and a path, by the message that came `next`.
pub fn complete(first: &mut ProcessingRequest, next: Option<&ProcessingRequest>) {
    let Some(Part::RequestHeaders(part)) = &mut first.request else { return };
    let (method, path) = match next.and_then(|message| message.request.as_ref()) {
        Some(Part::RequestBody(start)) => ("POST", guess_path(&start.body.as_slice())),
        _ => ("GET", "/"),
    };
    let headers = &mut part.headers.get_or_insert_default().headers;
    for header in headers.iter_mut() {
        header.key.make_ascii_lowercase();
    }
    for (key, value) in [(":method", method), (":path", path)] {
        headers.push(HeaderValue { key: key.to_owned(), raw_value: value.into(), ..HeaderValue::default() });
    }
}
