//! Finds the Parquet type that holds every one of some JSON values exactly.

use arrow_schema::{DataType, Field};

use crate::batch::json;

/// A field with this key in its metadata holds the JSON of values that share no type.
pub const JSON_TEXT: &str = "gleaner:json";
/// Objects with more names than this are maps, and are kept as JSON, as are values nested more deeply than `MAX_DEPTH`.
const MAX_NAMES: usize = 256;
const MAX_DEPTH: usize = 24;
const DECIMAL_DIGITS: u8 = 38;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Shape {
    #[default]
    Null,
    Boolean,
    Number(Fits),
    Text,
    List(Box<Shape>),
    Object(Vec<(String, Shape)>),
    Json,
}

/// Says which types hold all of some numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fits {
    signed: bool,
    unsigned: bool,
    decimal: bool,
    double: bool,
}

impl Shape {
    /// Returns the shape of a value, or an error if it has a string that is not valid text.
    pub fn of(json: &str) -> serde_json::Result<Self> {
        Self::at_depth(json, 0)
    }

    fn at_depth(json: &str, depth: usize) -> serde_json::Result<Self> {
        Ok(match json.as_bytes()[0] {
            b'n' => Self::Null,
            b't' | b'f' => Self::Boolean,
            b'"' => serde_json::from_str::<String>(json).map(|_| Self::Text)?,
            b'[' | b'{' if depth == MAX_DEPTH => Self::Json,
            b'[' => {
                let mut shape = Self::Null;
                for element in json::elements(json)? {
                    shape.widen(Self::at_depth(element, depth + 1)?);
                }
                Self::List(shape.into())
            }
            b'{' => {
                let mut fields = Vec::<(String, Self)>::new();
                for (name, value) in json::members(json)? {
                    if fields.len() == MAX_NAMES || fields.iter().any(|(known, _)| *known == name) {
                        return Ok(Self::Json);
                    }
                    fields.push((name, Self::at_depth(value, depth + 1)?));
                }
                Self::Object(fields)
            }
            _ => Self::Number(Fits::of(json)),
        })
    }

    /// Makes this shape hold the values of another as well.
    pub fn widen(&mut self, other: Self) {
        match (&mut *self, other) {
            (_, Self::Null) | (Self::Boolean, Self::Boolean) | (Self::Text, Self::Text) => {}
            (Self::Null, other) => *self = other,
            (Self::Number(fits), Self::Number(other)) => *fits = fits.and(other),
            (Self::List(items), Self::List(other)) => items.widen(*other),
            (Self::Object(fields), Self::Object(others)) => {
                for (name, other) in others {
                    match fields.iter_mut().find(|(known, _)| *known == name) {
                        Some((_, shape)) => shape.widen(other),
                        None => fields.push((name, other)),
                    }
                }
                if fields.len() > MAX_NAMES {
                    *self = Self::Json;
                }
            }
            _ => *self = Self::Json,
        }
    }

    pub fn field(&self, name: &str) -> Field {
        let datatype = match self {
            Self::Null | Self::Text => DataType::Utf8,
            Self::Boolean => DataType::Boolean,
            Self::Number(Fits { signed: true, .. }) => DataType::Int64,
            Self::Number(Fits { unsigned: true, .. }) => DataType::UInt64,
            Self::Number(Fits { decimal: true, .. }) => DataType::Decimal128(DECIMAL_DIGITS, 0),
            Self::Number(Fits { double: true, .. }) => DataType::Float64,
            Self::List(items) => DataType::List(items.field("item").into()),
            // Parquet has no type for an object without fields.
            Self::Object(fields) if !fields.is_empty() => {
                DataType::Struct(fields.iter().map(|(name, shape)| shape.field(name)).collect())
            }
            _ => {
                let mut field = Field::new(name, DataType::Utf8, true);
                field.metadata_mut().insert(JSON_TEXT, "true");
                return field;
            }
        };
        Field::new(name, datatype, true)
    }
}

impl Fits {
    fn of(number: &str) -> Self {
        let is_integer = number.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
        let integer = number.parse::<i128>().ok();
        Self {
            signed: integer.is_some_and(|it| i64::try_from(it).is_ok()),
            unsigned: integer.is_some_and(|it| u64::try_from(it).is_ok()),
            decimal: integer.is_some_and(|it| it.unsigned_abs() < 10_u128.pow(DECIMAL_DIGITS.into())),
            double: if is_integer { integer.is_some_and(|it| it.unsigned_abs() <= 1 << 53) } else { is_double(number) },
        }
    }

    fn and(self, other: Self) -> Self {
        Self {
            signed: self.signed && other.signed,
            unsigned: self.unsigned && other.unsigned,
            decimal: self.decimal && other.decimal,
            double: self.double && other.double,
        }
    }
}

/// Returns true if the nearest double gives back every digit of a number.
fn is_double(number: &str) -> bool {
    let digits = |number: &str| {
        let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
        mantissa.chars().filter(char::is_ascii_digit).collect::<String>().trim_matches('0').to_owned()
    };
    let Ok(double) = number.parse::<f64>() else { return false };
    let written = digits(number);
    let precision = written.len().clamp(1, 800) - 1;
    written == digits(&format!("{double:e}")) || written == digits(&format!("{double:.precision$e}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_get_the_first_type_that_holds_them_all() {
        let cases = [
            ("[1, null, -9223372036854775808]", DataType::Int64),
            ("[1, 18446744073709551615]", DataType::UInt64),
            ("[-1, 18446744073709551615]", DataType::Decimal128(38, 0)),
            ("[1, 0.1, 0.10000000000000001, 5e-324, -0.0, 1.50E+3, NaN, -Infinity]", DataType::Float64),
            ("[9007199254740993, 2.5]", DataType::Utf8),
            ("[0.12345678901234567890123]", DataType::Utf8),
            ("[1e400]", DataType::Utf8),
            ("[1e-400]", DataType::Utf8),
            ("[1, true]", DataType::Utf8),
        ];
        for (json, expected) in cases {
            let Shape::List(items) = Shape::of(json).unwrap() else { panic!("{json} is a list") };
            assert_eq!(*items.field("n").data_type(), expected, "{json}");
        }
    }
}
