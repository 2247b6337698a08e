//! Deserializers for values as people and templates write them. Helm quotes numbers and booleans, and a protobuf
//! Struct turns all numbers into floats.

use serde::de::{DeserializeOwned, Deserializer, Error};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

/// For `#[serde(with)]`: a number from `MIN` to `MAX`. The schema gets its range from here too.
pub struct Bounded<const MIN: i64, const MAX: i64, const IS_WHOLE: bool>;
pub type Whole<const MIN: i64, const MAX: i64> = Bounded<MIN, MAX, true>;
pub type Decimal<const MAX: i64> = Bounded<0, MAX, false>;

impl<const MIN: i64, const MAX: i64, const IS_WHOLE: bool> Bounded<MIN, MAX, IS_WHOLE> {
    /// `T` is a type of number, or an `Option` of one.
    pub fn deserialize<'de, D: Deserializer<'de>, T: DeserializeOwned>(
        deserializer: D,
    ) -> Result<T, D::Error> {
        let written = Value::deserialize(deserializer)?;
        let number = written.as_f64().or_else(|| written.as_str()?.trim().parse().ok());
        let value = match number.filter(|number| (MIN as f64..=MAX as f64).contains(number)) {
            Some(number) if number.fract() == 0.0 => Value::from(number as i64),
            Some(number) if !IS_WHOLE => Value::from(number),
            _ => {
                let kind = if IS_WHOLE { "a whole number" } else { "a number" };
                return Err(invalid(&written, &format!("{kind} from {MIN} to {MAX}")));
            }
        };
        T::deserialize(value).map_err(Error::custom)
    }

    pub fn serialize<S: Serializer>(number: &impl Serialize, serializer: S) -> Result<S::Ok, S::Error> {
        number.serialize(serializer)
    }
}

#[cfg(feature = "schema")]
impl<const MIN: i64, const MAX: i64, const IS_WHOLE: bool> schemars::JsonSchema
    for Bounded<MIN, MAX, IS_WHOLE>
{
    fn schema_name() -> std::borrow::Cow<'static, str> {
        std::any::type_name::<Self>().into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": if IS_WHOLE { "integer" } else { "number" }, "minimum": MIN, "maximum": MAX})
    }
}

/// `T` is `bool`, or an `Option` of one.
pub fn boolean<'de, D: Deserializer<'de>, T: From<bool>>(deserializer: D) -> Result<T, D::Error> {
    let written = Value::deserialize(deserializer)?;
    let quoted = || written.as_str()?.trim().to_ascii_lowercase().parse().ok();
    written.as_bool().or_else(quoted).map(T::from).ok_or_else(|| invalid(&written, "true or false"))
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

fn invalid<E: Error>(written: &Value, expected: &str) -> E {
    E::custom(format!("invalid value {written}, expected {expected}"))
}
