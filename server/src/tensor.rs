//! Tensors as the Open Inference Protocol lays them out: row-major, little-endian and unpadded.

use std::{fmt, str::FromStr};

use bytes::Bytes;
use half::f16;

use crate::failure::{Failure, Result, require};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DataType {
    Bool,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Int8,
    Int16,
    Int32,
    Int64,
    Fp16,
    Fp32,
    Fp64,
    /// Each element is a four-byte length and then its content.
    Bytes,
}

/// Evaluates `$fixed` with `$T` as the element's Rust type, or `$bytes` for `BYTES`.
macro_rules! with_element {
    ($datatype:expr, $T:ident => $fixed:expr, bytes => $bytes:expr) => {
        with_element!(@arms $datatype, $T, $fixed, $bytes, Bool bool, Uint8 u8, Uint16 u16, Uint32 u32, Uint64 u64,
            Int8 i8, Int16 i16, Int32 i32, Int64 i64, Fp16 half::f16, Fp32 f32, Fp64 f64)
    };
    (@arms $datatype:expr, $T:ident, $fixed:expr, $bytes:expr, $($variant:ident $type:ty),*) => {
        match $datatype {
            $($crate::tensor::DataType::$variant => {
                type $T = $type;
                $fixed
            })*
            $crate::tensor::DataType::Bytes => $bytes,
        }
    };
}
pub(crate) use with_element;

impl DataType {
    pub const ALL: [Self; 13] = {
        use DataType::*;
        [Bool, Uint8, Uint16, Uint32, Uint64, Int8, Int16, Int32, Int64, Fp16, Fp32, Fp64, Bytes]
    };
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

impl FromStr for DataType {
    type Err = Failure;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|datatype| datatype.to_string() == name);
        known.ok_or_else(|| Failure::bad_input(format!("{name:.32?} is not a datatype, as FP32, INT64 and BYTES are")))
    }
}

/// Converts a tensor element of fixed size to and from bytes.
pub trait Element: Copy {
    /// Reads an element from a slice of exactly its size.
    fn read(bytes: &[u8]) -> Self;
    fn write(self, out: &mut Vec<u8>);
}

macro_rules! numeric_elements {
    ($($type:ty),*) => {$(
        impl Element for $type {
            fn read(bytes: &[u8]) -> Self {
                Self::from_le_bytes(bytes.try_into().expect("callers pass one element"))
            }

            fn write(self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}
numeric_elements!(u8, u16, u32, u64, i8, i16, i32, i64, f16, f32, f64);

impl Element for bool {
    fn read(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }

    fn write(self, out: &mut Vec<u8>) {
        out.push(self.into());
    }
}

pub fn write_string(string: &[u8], out: &mut Vec<u8>) {
    out.extend((string.len() as u32).to_le_bytes());
    out.extend(string);
}

/// Describes a tensor that a model takes or gives. -1 is a dimension of any size.
#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    pub name: String,
    pub datatype: DataType,
    pub shape: Vec<i64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub name: String,
    pub datatype: DataType,
    pub shape: Vec<i64>,
    pub data: Bytes,
}

impl Tensor {
    /// Builds a tensor from untrusted data, which must hold exactly what its shape says.
    pub fn checked(name: String, datatype: DataType, shape: Vec<i64>, data: Bytes) -> Result<Self> {
        require!(shape.len() <= 32, "input {name:?} has {} dimensions, and the limit is 32", shape.len());
        let sizes = shape.iter().map(|size| u32::try_from(*size).ok());
        let wanted = sizes.into_iter().try_fold(1usize, |count, size| count.checked_mul(size? as usize));
        let wanted =
            wanted.ok_or_else(|| Failure::bad_input(format!("input {name:?} has the impossible shape {shape:?}")))?;
        let tensor = Self { name, datatype, shape, data };
        let size = tensor.data.len();
        let (found, rest) = with_element!(datatype,
            T => (size / size_of::<T>(), size % size_of::<T>()),
            bytes => tensor.strings().fold((0, size), |(found, rest), string| (found + 1, rest - 4 - string.len()))
        );
        let Self { name, shape, .. } = &tensor;
        require!(rest == 0, "the data of input {name:?} ends in the middle of a {datatype} element");
        require!(found == wanted, "input {name:?} has {found} elements, but its shape {shape:?} needs {wanted}");
        Ok(tensor)
    }

    pub fn of<T: Element>(
        name: &str,
        datatype: DataType,
        shape: Vec<i64>,
        values: impl IntoIterator<Item = T>,
    ) -> Self {
        let values = values.into_iter();
        let mut data = Vec::with_capacity(values.size_hint().0 * size_of::<T>());
        values.for_each(|value| value.write(&mut data));
        Self { name: name.into(), datatype, shape, data: data.into() }
    }

    pub fn of_strings(name: &str, shape: Vec<i64>, strings: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mut data = Vec::new();
        strings.into_iter().for_each(|string| write_string(string.as_ref(), &mut data));
        Self { name: name.into(), datatype: DataType::Bytes, shape, data: data.into() }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product::<i64>() as usize
    }

    pub fn values<T: Element>(&self) -> impl Iterator<Item = T> {
        self.data.chunks_exact(size_of::<T>()).map(T::read)
    }

    pub fn is_finite(&self) -> bool {
        match self.datatype {
            DataType::Fp16 => self.values().all(f16::is_finite),
            DataType::Fp32 => self.values().all(f32::is_finite),
            DataType::Fp64 => self.values().all(f64::is_finite),
            _ => true,
        }
    }

    /// Returns the complete elements of a `BYTES` tensor.
    pub fn strings(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.data[..];
        std::iter::from_fn(move || {
            let (length, after) = rest.split_first_chunk::<4>()?;
            let (string, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            rest = after;
            Some(string)
        })
    }

    pub fn texts(&self) -> Result<Vec<&str>> {
        let texts = self.strings().map(std::str::from_utf8).collect::<std::result::Result<_, _>>();
        texts.map_err(|_| Failure::bad_input(format!("input {:?} is not UTF-8 text", self.name)))
    }
}

/// Puts the tensors in the signatures' order, and checks their names and types.
pub fn match_up(mut tensors: Vec<Tensor>, signatures: &[Signature]) -> Result<Vec<Tensor>> {
    let names = || signatures.iter().map(|signature| &signature.name).collect::<Vec<_>>();
    for Tensor { name, .. } in &tensors {
        require!(names().contains(&name), "the model has no input {name:.64?}; its inputs are {:?}", names());
    }
    let mut ordered = Vec::new();
    for Signature { name, datatype, .. } in signatures {
        let mut named: Vec<_> = tensors.extract_if(.., |tensor| tensor.name == *name).collect();
        require!(named.len() == 1, "input {name:?} must be given once, not {} times", named.len());
        require!(named[0].datatype == *datatype, "input {name:?} must be {datatype}, not {}", named[0].datatype);
        ordered.append(&mut named);
    }
    Ok(ordered)
}

impl Signature {
    pub fn new(name: &str, datatype: DataType, shape: &[i64]) -> Self {
        Self { name: name.into(), datatype, shape: shape.into() }
    }

    /// Checks a shape against the signature. ONNX Runtime reports a scalar and an unknown rank alike, so an empty
    /// signature admits any shape.
    pub fn check_shape(&self, shape: &[i64]) -> Result<()> {
        let fits = shape.len() == self.shape.len()
            && self.shape.iter().zip(shape).all(|(wanted, size)| *wanted < 0 || wanted == size);
        require!(
            fits || self.shape.is_empty(),
            "input {:?} has the shape {shape:?}, and the model takes {:?}",
            self.name,
            self.shape
        );
        Ok(())
    }
}
