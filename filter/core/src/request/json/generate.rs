//! Seeded random JSON for property tests. Values draw no `usize`, so a seed gives the same on wasm32.

use fastrand::Rng;
use serde_json::{Value, json};

pub fn text(rng: &mut Rng, longest: usize) -> String {
    const ODD: [char; 12] = ['"', '\\', '/', '\n', '\t', '\u{8}', '\0', 'u', 'é', '語', '😀', '\u{10ffff}'];
    let oddness = rng.u32(1..40);
    (0..rng.u32(..=longest as u32))
        .map(|_| {
            if rng.u32(..oddness) == 0 {
                ODD[rng.u32(..12) as usize]
            } else {
                char::from(rng.u8(b'a'..=b'z'))
            }
        })
        .collect()
}

pub fn value(rng: &mut Rng, depth: u32) -> Value {
    match rng.u32(..if depth == 0 { 6 } else { 9 }) {
        0 => [json!(null), json!(true), json!(false)][rng.u32(..3) as usize].clone(),
        1 => json!(rng.i32(..)),
        2 => json!(f64::from(rng.i16(..)) / 8.0),
        3 | 4 => json!(text(rng, 40)),
        5 => json!(text(rng, 3000)),
        6 => (0..rng.u32(..5)).map(|_| value(rng, depth - 1)).collect(),
        _ => (0..rng.u32(..5)).map(|_| (text(rng, 10), value(rng, depth - 1))).collect(),
    }
}

/// Writes `value` with a random key order, random whitespace and random escapes.
pub fn respell(rng: &mut Rng, value: &Value) -> String {
    let spelt = match value {
        Value::String(text) => respell_string(rng, text),
        Value::Array(items) => {
            format!("[{} ]", items.iter().map(|item| respell(rng, item)).collect::<Vec<_>>().join(","))
        }
        Value::Object(members) => {
            let mut members: Vec<_> = members
                .iter()
                .map(|(key, value)| format!("{}:{}", respell(rng, &json!(key)), respell(rng, value)))
                .collect();
            rng.shuffle(&mut members);
            format!("{{{}}}", members.join(","))
        }
        scalar => scalar.to_string(),
    };
    let mut space = || ["", "", " ", "\r\n\t"][rng.u32(..4) as usize];
    format!("{}{spelt}{}", space(), space())
}

fn respell_string(rng: &mut Rng, text: &str) -> String {
    let rarity = rng.u32(1..60);
    let mut spelt = String::from('"');
    for character in text.chars() {
        if rng.u32(..rarity) == 0 {
            for unit in character.encode_utf16(&mut [0; 2]) {
                spelt += &if rng.bool() { format!("\\u{unit:04x}") } else { format!("\\u{unit:04X}") };
            }
        } else if character == '/' && rng.bool() {
            spelt += "\\/";
        } else if character.is_alphanumeric() {
            spelt.push(character);
        } else {
            let quoted = json!(character).to_string();
            spelt += &quoted[1..quoted.len() - 1];
        }
    }
    spelt + "\""
}

/// Cuts, overwrites and repeats parts of `bytes`.
pub fn damage(rng: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..rng.u32(1..4) {
        let at = rng.usize(..=bytes.len());
        match rng.u32(..4) {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, b"{}[]\",:\\u\xff"[rng.usize(..10)]),
            2 if at < bytes.len() => bytes[at] = rng.u8(..),
            _ => bytes.extend_from_within(at..),
        }
    }
    bytes
}
