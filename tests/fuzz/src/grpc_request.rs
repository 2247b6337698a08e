#![no_main]

use podpick_fuzz::{GRPC, api, read_request};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, cut, body @ ..] = input else { return };
    read_request(api(&GRPC, *choice), body, *cut);
    // With a length that is right, so that the fuzzer gets past the frame.
    read_request(api(&GRPC, *choice), &[&[0], &(body.len() as u32).to_be_bytes()[..], body].concat(), *cut);
});
