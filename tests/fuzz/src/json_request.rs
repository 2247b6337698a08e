#![no_main]

use podpick_core::request::body::decompress;
use podpick_core::request::parser::read_model;
use podpick_core::request::url::Url;
use podpick_fuzz::{JSON, api, read_request};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, cut, body @ ..] = input else { return };
    let prompt = read_request(api(&JSON, *choice), body, *cut);
    for content_type in ["multipart/form-data; boundary=b", "application/x-www-form-urlencoded"] {
        let place = read_model(&body, content_type).ok().and_then(|request| request.model_place);
        assert!(
            place.is_none_or(|place| body.get(place.edit("m").0).is_some()),
            "the model is outside the body"
        );
    }
    Url::new(body).with_model("m");
    let _ = decompress(&body, ["gzip", "deflate"][usize::from(choice % 2)], 1 << 20);
    if let Ok(Value::Object(_)) = serde_json::from_slice(body) {
        assert!(prompt.is_some(), "a valid object was not read");
    }
});
