//! Deserializers for values as people and templates write them. Helm quotes numbers and booleans, and a protobuf
//! Struct turns all numbers into floats.

use serde::Deserialize;
use serde::de::{Deserializer, Error};
use serde_json::Value;

/// A whole number from `MIN` to `MAX`.
pub fn number<'de, D, T, const MIN: i64, const MAX: i64>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: TryFrom<i64>,
{
    let written = Value::deserialize(deserializer)?;
    as_number(&written)
        .filter(|number| number.fract() == 0.0 && (MIN..=MAX).contains(&(*number as i64)))
        .and_then(|number| T::try_from(number as i64).ok())
        .ok_or_else(|| invalid(&written, &format!("a whole number from {MIN} to {MAX}")))
}

/// [`number`] for a field that may be left out.
pub fn some_number<'de, D, T, const MIN: i64, const MAX: i64>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: TryFrom<i64>,
{
    number::<D, T, MIN, MAX>(deserializer).map(Some)
}

/// A number from 0 to `MAX` that need not be whole.
pub fn decimal<'de, D: Deserializer<'de>, const MAX: u32>(deserializer: D) -> Result<f64, D::Error> {
    let written = Value::deserialize(deserializer)?;
    as_number(&written)
        .filter(|number| (0.0..=MAX.into()).contains(number))
        .ok_or_else(|| invalid(&written, &format!("a number from 0 to {MAX}")))
}

pub fn boolean<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    let written = Value::deserialize(deserializer)?;
    let quoted = || written.as_str()?.trim().to_ascii_lowercase().parse().ok();
    written.as_bool().or_else(quoted).ok_or_else(|| invalid(&written, "true or false"))
}

/// [`boolean`] for a field that may be left out.
pub fn some_boolean<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<bool>, D::Error> {
    boolean(deserializer).map(Some)
}

/// Text that can go into a header as it is.
pub fn header_value<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let text = String::deserialize(deserializer)?;
    if text.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) {
        Ok(text)
    } else {
        Err(invalid(&text.into(), "printable ASCII"))
    }
}

fn as_number(written: &Value) -> Option<f64> {
    written.as_f64().or_else(|| written.as_str()?.trim().parse().ok())
}

fn invalid<E: Error>(written: &Value, expected: &str) -> E {
    E::custom(format!("invalid value {written}, expected {expected}"))
}
