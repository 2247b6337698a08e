#![no_main]

use std::sync::LazyLock;

use podpick_engines::{Engines, Page};

static ENGINES: LazyLock<Engines> = LazyLock::new(|| Engines::new(Vec::new()));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [_, cut, text @ ..] = input else { return };
    let read = |size| {
        let mut page = Page::default();
        text.chunks(size).for_each(|chunk| page.feed(chunk, ENGINES.names()));
        ENGINES.read(&page, &Default::default(), &mut Default::default()).ok().map(|gauges| gauges.load)
    };
    let whole = read(usize::MAX);
    assert_eq!(whole, read(usize::from(*cut) + 1));
    assert!(whole.is_none_or(|load| (0.0..=1.0).contains(&load.kv_usage)));
});
