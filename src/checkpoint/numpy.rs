//! NumPy's arrays and scalars, as they stand in a pickle.

use super::pickle::{Id, Object, Pickle};
use super::{Stored, gather};
use crate::fingerprint::Dtype;
use crate::log::element_count;

/// The array or scalar that this call rebuilds. `None` for any other call, and for a dtype that tensors lack.
pub fn read(pickle: &Pickle, callee: Id, arguments: Id, state: Option<Id>) -> Option<Stored> {
    let function = function_of(pickle, callee)?;
    let (dtype, mut shape, is_fortran, data, axes) = match (function, pickle.sequence(arguments)) {
        ("scalar", &[dtype, data]) => (dtype, Vec::new(), false, data, None),
        ("_frombuffer", &[data, dtype, shape, order, ref axes @ ..]) => {
            let axes = axes.first().filter(|_| pickle.name(order) == "K");
            (dtype, pickle.sizes(shape)?, pickle.name(order) == "F", data, axes.copied())
        }
        ("_reconstruct" | "_mareconstruct", _) => {
            let &[_, shape, dtype, is_fortran, data, ..] = pickle.sequence(state?) else { return None };
            (dtype, pickle.sizes(shape)?, pickle.size(is_fortran) == Some(1), data, None)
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
    let stride = |axis: usize| element_count(if is_fortran { &shape[..axis] } else { &shape[axis + 1..] });
    let mut strides: Vec<_> = (0..shape.len()).map(stride).collect();
    if let Some(axes) = axes {
        let axes = pickle.sizes(axes)?;
        if axes.len() != shape.len() || !(0..shape.len() as u64).all(|axis| axes.contains(&axis)) {
            return None;
        }
        (shape, strides) = axes.iter().map(|&axis| (shape[axis as usize], strides[axis as usize])).unzip();
    }
    if (is_fortran || axes.is_some()) && !bytes.is_empty() {
        bytes = gather(&bytes, dtype.size(), &shape, &strides).ok()?;
    }
    Some(Stored::InMemory { dtype, shape, bytes, is_plain_number: function == "scalar" })
}

/// The mask of a masked array, which follows its data.
pub fn mask(pickle: &Pickle, callee: Id, state: Option<Id>) -> Option<Id> {
    pickle.sequence(state?).get(5).copied().filter(|_| function_of(pickle, callee) == Some("_mareconstruct"))
}

fn function_of(pickle: &Pickle, callee: Id) -> Option<&str> {
    pickle.name(callee).strip_prefix("numpy.")?.rsplit('.').next()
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

/// Whether this call, in a value that [`read`] does not take, shows that the value's bytes may hold floats.
pub fn hides_floats(pickle: &Pickle, callee: Id, arguments: Id) -> bool {
    let code = pickle.sequence(arguments).first().map_or("", |&code| pickle.name(code));
    match pickle.name(callee) {
        "numpy.dtype" => code.starts_with(['f', 'c', 'V']),
        "array._array_reconstructor" => true,
        _ => false,
    }
}
