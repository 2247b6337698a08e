#![no_main]

use podpick_fuzz::{JSON, api, read_request};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, cut, body @ ..] = input else { return };
    let prompt = read_request(api(&JSON, *choice), body, *cut);
    if let Ok(Value::Object(_)) = serde_json::from_slice(body) {
        assert!(prompt.is_some(), "a valid object was not read");
    }
});
