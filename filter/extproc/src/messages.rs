//! Makes and reads the messages of the ext_proc protocol.

use std::collections::HashMap;

use envoy_types::pb::envoy::config::core::v3::header_value_option::HeaderAppendAction;
use envoy_types::pb::envoy::config::core::v3::{HeaderMap, HeaderValue, HeaderValueOption, Metadata};
use envoy_types::pb::envoy::service::ext_proc::v3::body_mutation::Mutation;
use envoy_types::pb::envoy::service::ext_proc::v3::{
    BodyMutation, BodyResponse, CommonResponse, GrpcStatus, HeaderMutation, ImmediateResponse,
    StreamedBodyResponse,
};
use envoy_types::pb::envoy::r#type::v3::HttpStatus;
use envoy_types::pb::google::protobuf::value::Kind;
use envoy_types::pb::google::protobuf::{Struct, Value};
use podpick_core::refusal::Reply;

/// Some gateways take no message over 64 KiB.
const PIECE_BYTES: usize = 62_000;

/// The names and values of headers that a gateway has sent.
pub fn headers(map: &HeaderMap) -> impl Iterator<Item = (&str, &[u8])> {
    map.headers.iter().map(|header| {
        let value = if header.raw_value.is_empty() { header.value.as_bytes() } else { &header.raw_value };
        (header.key.as_str(), value)
    })
}

pub fn header(map: &HeaderMap, name: &str) -> Option<Vec<u8>> {
    headers(map).find(|(known, _)| *known == name).map(|(_, value)| value.to_vec())
}

/// Replaces every value of a header, or removes it.
pub fn change_header(changes: &mut HeaderMutation, name: &str, value: Option<&str>) {
    changes.set_headers.retain(|set| set.header.as_ref().is_none_or(|header| header.key != name));
    changes.remove_headers.retain(|removed| removed != name);
    match value {
        Some(value) => changes.set_headers.push(HeaderValueOption {
            header: Some(HeaderValue {
                key: name.to_owned(),
                raw_value: value.into(),
                ..HeaderValue::default()
            }),
            append_action: HeaderAppendAction::OverwriteIfExistsOrAdd.into(),
            ..HeaderValueOption::default()
        }),
        None => changes.remove_headers.push(name.to_owned()),
    }
}

pub fn immediate(reply: Reply) -> ImmediateResponse {
    let mut headers = HeaderMutation::default();
    for (name, value) in reply.headers {
        change_header(&mut headers, name, Some(&value));
    }
    ImmediateResponse {
        status: Some(HttpStatus { code: reply.status.into() }),
        headers: Some(headers),
        body: reply.body.into(),
        grpc_status: reply.grpc_code.map(|status| GrpcStatus { status }),
        details: "podpick".to_owned(),
    }
}

/// The answer to a body that the gateway has kept. `None` leaves that as it is.
pub fn kept_body(replacement: Option<Vec<u8>>, common: CommonResponse) -> BodyResponse {
    let body_mutation = replacement.map(|body| BodyMutation { mutation: Some(Mutation::Body(body)) });
    BodyResponse { response: Some(CommonResponse { body_mutation, ..common }) }
}

/// Gives `send` the answers that hand a body back, in full duplex.
pub fn stream_body(body: Vec<u8>, end: bool, mut send: impl FnMut(BodyResponse)) {
    let mut piece = |body, end_of_stream| {
        let streamed = StreamedBodyResponse { body, end_of_stream, ..StreamedBodyResponse::default() };
        let body_mutation = Some(BodyMutation { mutation: Some(Mutation::StreamedResponse(streamed)) });
        send(BodyResponse { response: Some(CommonResponse { body_mutation, ..CommonResponse::default() }) });
    };
    if body.len() <= PIECE_BYTES {
        return piece(body, end);
    }
    let last = body.len().div_ceil(PIECE_BYTES) - 1;
    for (number, bytes) in body.chunks(PIECE_BYTES).enumerate() {
        piece(bytes.to_vec(), end && number == last);
    }
}

/// Sets one text in dynamic metadata.
pub fn set_metadata(metadata: &mut Struct, namespace: &str, key: &str, text: &str) {
    let empty = || Value { kind: Some(Kind::StructValue(Struct::default())) };
    if let Some(Kind::StructValue(members)) =
        &mut metadata.fields.entry(namespace.to_owned()).or_insert_with(empty).kind
    {
        members.fields.insert(key.to_owned(), Value { kind: Some(Kind::StringValue(text.to_owned())) });
    }
}

/// The texts in one entry of the gateway's metadata, which is a text or a list of them.
pub fn metadata_texts(metadata: Option<&Metadata>, namespace: &str, key: &str) -> Option<Vec<String>> {
    let value = metadata?.filter_metadata.get(namespace)?.fields.get(key)?;
    Some(match &value.kind {
        Some(Kind::ListValue(list)) => list.values.iter().filter_map(text).collect(),
        _ => text(value).into_iter().collect(),
    })
}

/// One of the attributes that Envoy has been configured to send. They come under the name of its filter.
pub fn attribute<'a>(attributes: &'a HashMap<String, Struct>, name: &str) -> Option<&'a Value> {
    attributes.values().find_map(|members| members.fields.get(name))
}

pub fn text(value: &Value) -> Option<String> {
    if let Some(Kind::StringValue(text)) = &value.kind { Some(text.clone()) } else { None }
}

pub fn number(value: &Value) -> Option<u64> {
    if let Some(Kind::NumberValue(number)) = value.kind { Some(number as u64) } else { None }
}
