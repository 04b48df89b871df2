//! NumPy's arrays and scalars, as they stand in a pickle.

use super::pickle::{Id, Object, Pickle};
use super::{Stored, gather};
use crate::fingerprint::Dtype;
use crate::log::element_count;

/// The array or scalar that this call rebuilds. `None` for any other call, and for a dtype that tensors lack.
pub fn read(pickle: &Pickle, callee: Id, arguments: Id, state: Option<Id>) -> Option<Stored> {
    let function = pickle.name(callee).strip_prefix("numpy.")?.rsplit('.').next()?;
    let (dtype, shape, is_fortran, data) = match (function, pickle.sequence(arguments)) {
        ("scalar", &[dtype, data]) => (dtype, Vec::new(), false, data),
        ("_frombuffer", &[data, dtype, shape, order]) => {
            (dtype, pickle.sizes(shape)?, pickle.name(order) == "F", data)
        }
        ("_reconstruct", _) => {
            let &[_, shape, dtype, is_fortran, data] = pickle.sequence(state?) else { return None };
            (dtype, pickle.sizes(shape)?, pickle.size(is_fortran) == Some(1), data)
        }
        _ => return None,
    };
    let (dtype, is_big_endian) = dtype_of(pickle, dtype)?;
    let mut bytes = pickle.bytes(data)?;
    if element_count(&shape).checked_mul(dtype.size() as u64) != Some(bytes.len() as u64) {
        return None;
    }
    if is_big_endian {
        bytes.chunks_mut(dtype.real().size()).for_each(<[u8]>::reverse);
    }
    if is_fortran && !bytes.is_empty() {
        let strides = shape.iter().scan(1, |stride, &size| Some(std::mem::replace(stride, *stride * size)));
        bytes = gather(&bytes, dtype.size(), &shape, &strides.collect::<Vec<_>>()).ok()?;
    }
    Some(Stored::InMemory { dtype, shape, bytes, is_plain_number: function == "scalar" })
}

/// Also returns whether the values are big-endian.
fn dtype_of(pickle: &Pickle, id: Id) -> Option<(Dtype, bool)> {
    let Object::Instance { callee: Some((_, arguments)), state: Some(state), .. } = pickle.objects[id] else {
        return None;
    };
    let dtype = match pickle.name(*pickle.sequence(arguments).first()?) {
        "b1" => Dtype::Bool,
        "u1" => Dtype::Uint8,
        "i1" => Dtype::Int8,
        "u2" => Dtype::Uint16,
        "i2" => Dtype::Int16,
        "u4" => Dtype::Uint32,
        "i4" => Dtype::Int32,
        "u8" => Dtype::Uint64,
        "i8" => Dtype::Int64,
        "f2" => Dtype::Float16,
        "f4" => Dtype::Float32,
        "f8" => Dtype::Float64,
        "c8" => Dtype::Complex64,
        "c16" => Dtype::Complex128,
        _ => return None,
    };
    Some((dtype, pickle.name(*pickle.sequence(state).get(1)?) == ">"))
}

/// Whether this call makes a dtype of floats that [`read`] does not take, such as `longdouble`.
pub fn is_unknown_float(pickle: &Pickle, callee: Id, arguments: Id) -> bool {
    let code = pickle.sequence(arguments).first().map(|&code| pickle.name(code));
    pickle.name(callee) == "numpy.dtype" && matches!(code, Some("f12" | "f16" | "c24" | "c32"))
}
