use fastrand::Rng;
use serde_json::{Map, Value};

use super::generate::{damage, respell, value};
use super::*;
use crate::portable_test;
use crate::request::body::Windowed;

/// Builds the next value from the reader's own events, asking for chunks of random sizes.
fn rebuild(reader: &mut Reader, rng: &mut Rng) -> Result<Value, Unreadable> {
    Ok(match reader.kind()? {
        Kind::Object => {
            let mut members = Map::new();
            reader.object(|reader, key| {
                members.insert(String::from_utf8_lossy(key).into_owned(), rebuild(reader, rng)?);
                Ok(())
            })?;
            members.into()
        }
        Kind::Array => {
            let mut items = Vec::new();
            reader.array(|reader| rebuild(reader, rng).map(|item| items.push(item)))?;
            items.into()
        }
        Kind::String => {
            let (mut bytes, mut asked, mut ended) = (Vec::new(), rng.usize(1..=MAX_CHUNK), false);
            reader.text(asked, |chunk| {
                assert!(!ended && (1..=asked).contains(&chunk.len()), "only the last chunk may be short");
                ended = chunk.len() < asked;
                bytes.extend_from_slice(chunk);
                asked = if rng.bool() { rng.usize(1..20) } else { rng.usize(1..=MAX_CHUNK) };
                asked
            })?;
            String::from_utf8_lossy(&string::decode(&bytes).collect::<Vec<_>>()).into()
        }
        Kind::Scalar => serde_json::from_slice(reader.scalar()?.as_bytes()).map_err(|_| Unreadable)?,
    })
}

#[portable_test]
fn valid_json_reads_as_serde_json_reads_it_in_any_spelling_and_window() {
    for seed in 0..400 {
        let rng = &mut Rng::with_seed(seed);
        let document = value(rng, 3);
        let text = respell(rng, &document);
        let expected: Value = serde_json::from_str(&text).unwrap();
        for window in [1, 17, rng.usize(2..500), text.len()] {
            let body = Windowed(text.as_bytes(), window);
            assert_eq!(rebuild(&mut Reader::new(&body), rng).as_ref(), Ok(&expected), "seed {seed}");
            let mut reader = Reader::new(&body);
            assert_eq!((reader.skip(), reader.offset()), (Ok(()), text.trim_end().len()), "seed {seed}");
        }
    }
}

#[portable_test]
fn damaged_json_that_serde_json_still_accepts_is_skipped_whole() {
    let mut accepted = 0;
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let document = value(rng, 2);
        let bytes = damage(rng, document.to_string().as_bytes());
        let body = Windowed(&bytes, rng.usize(1..100));
        let _ = rebuild(&mut Reader::new(&body), rng);
        let mut reader = Reader::new(&body);
        let skipped = reader.skip();
        if serde_json::from_slice::<Value>(&bytes).is_ok() {
            assert_eq!((skipped, reader.offset()), (Ok(()), bytes.trim_ascii_end().len()), "seed {seed}");
            accepted += 1;
        }
    }
    assert!(accepted > 50);
}

#[portable_test]
fn broken_escapes_and_endings_are_unreadable() {
    for text in [r#""\x""#, r#""\u12""#, r#""\ud800\u""#, r#""\ud800\x""#, "\"abc", "[1", "]", ""] {
        assert_eq!(Reader::new(&text.as_bytes()).skip(), Err(Unreadable), "{text}");
    }
}

#[portable_test]
fn half_of_a_surrogate_pair_is_read_as_the_replacement_character() {
    for (spelt, expected) in [
        (r"\ud800", "\u{fffd}"),
        (r"\udc00\ud800\u0041", "\u{fffd}\u{fffd}A"),
        (r#"\ud800\ud83d\ude00\ud800\""#, "\u{fffd}😀\u{fffd}\""),
    ] {
        let (body, mut text) = (format!("\"{spelt}\""), Vec::new());
        Reader::new(&body.as_bytes()).decode(usize::MAX, |byte| text.push(byte)).unwrap();
        assert_eq!(text, expected.as_bytes());
    }
}

#[portable_test]
fn a_stop_is_found_at_every_place_in_a_long_run() {
    let prose = "a line\\n\\\"quoted\\\"\\t".repeat(20);
    for (spelt, standard) in [("\\\\", "\\\\"), ("\\/", "/"), ("\\u0022", "\\\""), ("\\u00e9", "é"), ("", "")]
    {
        for padding in (0..300).map(|length| "x".repeat(length)) {
            let (body, mut text) = (format!("\"{prose}{padding}{spelt}\",\"{prose}\""), Vec::new());
            let read = Reader::new(&body.as_bytes()).text(100, |chunk| (text.extend(chunk), 100).1);
            assert_eq!((read, text), (Ok(()), format!("{prose}{padding}{standard}").into_bytes()));
        }
    }
}
