//! Finds the bytes of a contiguous CPU tensor. It runs for every tensor of every step, so it asks torch little.

use anyhow::Result;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use samerun::Dtype;
use samerun::log::element_count;
use samerun::record::TensorView;

use crate::tensor::from_name;
use crate::to_python;

/// Fewer bytes are read sooner than the GIL may come back.
const WORTH_DETACHING: usize = 1 << 16;

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

struct Torch {
    /// Subclasses may keep their data elsewhere.
    plain_types: [Py<PyAny>; 2],
    dtypes: Vec<(Py<PyAny>, Dtype)>,
}

impl Torch {
    fn import(py: Python) -> PyResult<Self> {
        let torch = py.import("torch")?;
        let plain_types = [torch.getattr("Tensor")?, torch.getattr("nn")?.getattr("Parameter")?];
        let mut dtypes = Vec::new();
        for entry in py.import("samerun._tensors")?.getattr("DTYPES")?.call_method0("items")?.try_iter()? {
            let (dtype, name): (Py<PyAny>, String) = entry?.extract()?;
            dtypes.push((dtype, from_name(&name).map_err(to_python)?));
        }
        Ok(Self { plain_types: plain_types.map(Bound::unbind), dtypes })
    }
}

/// Gives `read` the tensor's own bytes. `None` for a tensor that needs `_tensors.on_host` first.
#[allow(unsafe_code)]
pub fn in_place<T: Send>(
    tensor: &Bound<PyAny>,
    read: impl FnOnce(TensorView) -> Result<T> + Send,
) -> PyResult<Option<T>> {
    let py = tensor.py();
    let torch = TORCH.get_or_try_init(py, || Torch::import(py))?;
    let (dtype, shape, address) = match locate(torch, tensor) {
        Ok(Some(found)) => found,
        // Sparse, nested and other tensors without plain memory refuse one of the questions.
        Err(error) if !error.is_instance_of::<pyo3::exceptions::PyRuntimeError>(py) => return Err(error),
        _ => return Ok(None),
    };
    let bytes = match element_count(&shape) as usize * dtype.size() {
        0 => &[][..],
        // SAFETY: the caller holds the tensor, which is contiguous, on the CPU and not freed. That its storage
        // is large enough is taken on trust, as by torch's own operators: a reference to the storage can
        // keep autograd from adding gradients in place.
        length => unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), length) },
    };
    let view = TensorView { dtype, shape: &shape, bytes };
    if bytes.len() < WORTH_DETACHING { read(view) } else { py.detach(|| read(view)) }
        .map(Some)
        .map_err(to_python)
}

fn locate(torch: &Torch, tensor: &Bound<PyAny>) -> PyResult<Option<(Dtype, Vec<u64>, usize)>> {
    let py = tensor.py();
    let own_type = tensor.get_type();
    if !torch.plain_types.iter().any(|plain| plain.is(&own_type))
        || !tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
    {
        return Ok(None);
    }
    let own_dtype = tensor.getattr(intern!(py, "dtype"))?;
    let Some(&(_, dtype)) = torch.dtypes.iter().find(|(known, _)| known.is(&own_dtype)) else {
        return Ok(None);
    };
    let is_complex = matches!(dtype, Dtype::Complex32 | Dtype::Complex64 | Dtype::Complex128);
    if !tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?
        || tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
        || (is_complex && tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?)
    {
        return Ok(None);
    }
    let sizes = tensor.getattr(intern!(py, "shape"))?;
    let shape = sizes
        .cast::<PyTuple>()?
        .iter_borrowed()
        .map(|size| size.extract())
        .collect::<PyResult<Vec<u64>>>()?;
    let address: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
    // The address of a view whose storage was freed is just its offset.
    let has_memory = address > offset * dtype.size() || shape.contains(&0);
    Ok(has_memory.then_some((dtype, shape, address)))
}
