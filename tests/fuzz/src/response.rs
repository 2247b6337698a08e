#![no_main]

use podpick_core::response::Reader;
use podpick_fuzz::{GRPC, JSON, api};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, cut, body @ ..] = input else { return };
    let format = api(&[&JSON[..], &GRPC].concat(), choice / 2).response();
    let model = (choice % 2 == 1).then_some("the client's");
    let read = |size| {
        let mut reader = Reader::new(format, model);
        let output: Vec<_> =
            body.chunks(size).flat_map(|chunk| reader.feed(chunk).unwrap_or(chunk.to_vec())).collect();
        (output, reader.usage(), reader.take_id(), reader.has_token(), reader.outcome_at_end())
    };
    let whole = read(usize::MAX);
    assert_eq!(whole, read(usize::from(*cut) + 1));
    assert!(model.is_some() || whole.0 == body);
});
