//! Finds where a tensor's elements lie. It runs for every tensor of every step, so it asks torch little.

use anyhow::Result;
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use samerun::Dtype;
use samerun::log::element_count;
use samerun::record::{Followed, LiveTensor, Location, Observation, Reader, Reading};
use smallvec::SmallVec;

use crate::tensor::{Part, Placed, from_name};
use crate::to_python;

/// No tensor is this large, so a higher address cannot be the mere offset of a view.
const MOST_BYTES: usize = 1 << 42;

type Numbers = SmallVec<[u64; 5]>;

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

struct Torch {
    /// Subclasses may keep their data elsewhere.
    plain_types: [Py<PyAny>; 2],
    dtypes: Vec<(Py<PyAny>, Dtype)>,
    /// From a GPU's index to the handle of this thread's current stream. Only a build for CUDA has it.
    current_stream: Option<Py<PyAny>>,
    gradient_of: Py<PyAny>,
    version_of: Py<PyAny>,
}

impl Torch {
    fn get(py: Python<'_>) -> PyResult<&Self> {
        TORCH.get_or_try_init(py, || {
            let (torch, own) = (py.import("torch")?, py.import("samerun.tensors.reading")?);
            let plain_types = [torch.getattr("Tensor")?, torch.getattr("nn")?.getattr("Parameter")?];
            let mut dtypes = Vec::new();
            for entry in own.getattr("DTYPES")?.call_method0("items")?.try_iter()? {
                let (dtype, name): (Py<PyAny>, String) = entry?.extract()?;
                dtypes.push((dtype, from_name(&name).map_err(to_python)?));
            }
            let compat = py.import("samerun.torch_compat")?;
            let current_stream = compat.getattr("current_cuda_stream")?.extract()?;
            Ok(Self {
                plain_types: plain_types.map(Bound::unbind),
                dtypes,
                current_stream,
                version_of: compat.getattr("version")?.unbind(),
                gradient_of: own.getattr("gradient_of")?.unbind(),
            })
        })
    }
}

pub fn is_plain(tensor: &Bound<PyAny>) -> PyResult<bool> {
    let own_type = tensor.get_type_ptr().cast();
    Ok(Torch::get(tensor.py())?.plain_types.iter().any(|plain| plain.as_ptr() == own_type))
}

/// How often the tensor has been written in place.
pub fn version_of<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    Torch::get(tensor.py())?.version_of.bind(tensor.py()).call1((tensor,))
}

/// A subclass may have code of its own for `.grad`, which must not run.
pub fn gradient_of<'py>(parameter: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = parameter.py();
    match is_plain(parameter)? {
        true => parameter.getattr(intern!(py, "grad")),
        false => Torch::get(py)?.gradient_of.bind(py).call1((parameter,)),
    }
}

/// A tensor whose memory holds its values as they are.
pub struct Found {
    /// It keeps the memory alive.
    _tensor: Py<PyAny>,
    dtype: Dtype,
    shape: Numbers,
    strides: Option<Numbers>,
    address: usize,
    location: Location,
    part: Option<Py<Part>>,
}

impl Found {
    /// `None` for a tensor that needs `_tensors.plain` or `_tensors.on_host` first.
    pub fn of(tensor: &Bound<PyAny>) -> PyResult<Option<Self>> {
        match Self::ask(tensor) {
            // Sparse, nested and other tensors without plain memory refuse one of the questions.
            Err(error) if error.is_instance_of::<PyRuntimeError>(tensor.py()) => Ok(None),
            found => found,
        }
    }

    fn ask(tensor: &Bound<PyAny>) -> PyResult<Option<Self>> {
        let py = tensor.py();
        let torch = Torch::get(py)?;
        if !is_plain(tensor)? {
            let Ok(placed) = tensor.cast_exact::<Placed>().map(Bound::get) else { return Ok(None) };
            let found = Self::ask(placed.tensor.bind(py))?;
            return Ok(found.map(|found| Self { part: Some(placed.part.clone_ref(py)), ..found }));
        }
        let location = match &torch.current_stream {
            _ if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? => Location::Cpu,
            Some(current_stream) if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? => {
                let index = tensor.call_method0(intern!(py, "get_device"))?.extract()?;
                Location::Cuda { index, stream: current_stream.bind(py).call1((index,))?.extract()? }
            }
            _ => return Ok(None),
        };
        let own_dtype = tensor.getattr(intern!(py, "dtype"))?;
        let Some(&(_, dtype)) = torch.dtypes.iter().find(|(known, _)| known.is(&own_dtype)) else {
            return Ok(None);
        };
        let is_complex = matches!(dtype, Dtype::Complex32 | Dtype::Complex64 | Dtype::Complex128);
        if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
            || (is_complex && tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?)
        {
            return Ok(None);
        }
        let shape = numbers(&tensor.getattr(intern!(py, "shape"))?)?;
        let strides = match tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()? {
            true => None,
            false => Some(numbers(&tensor.call_method0(intern!(py, "stride"))?)?),
        };
        let address: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let offset = || tensor.call_method0(intern!(py, "storage_offset"))?.extract::<usize>();
        // The address of a view whose storage was freed is just its offset.
        let has_memory = address > MOST_BYTES || address > offset()? * dtype.size() || shape.contains(&0);
        Ok(has_memory.then(|| Self {
            _tensor: tensor.clone().unbind(),
            dtype,
            shape,
            strides,
            address,
            location,
            part: None,
        }))
    }

    /// Its parts along the first dimension.
    pub fn rows(&self, py: Python) -> Vec<Option<Self>> {
        let Some((&count, shape)) = self.shape.split_first() else { return Vec::new() };
        let stride = self.strides.as_ref().map_or(element_count(shape), |strides| strides[0]) as usize;
        let row = |index: usize| Self {
            _tensor: self._tensor.clone_ref(py),
            shape: shape.into(),
            strides: self.strides.as_ref().map(|strides| strides[1..].into()),
            address: self.address + index * stride * self.dtype.size(),
            part: None,
            ..*self
        };
        (0..count as usize).map(row).map(Some).collect()
    }

    /// Whether it is read sooner than the GIL may come back. A launch can block while a GPU's queue is full.
    pub fn is_quick(&self) -> bool {
        self.location == Location::Cpu && element_count(&self.shape) * self.dtype.size() as u64 <= 1 << 20
    }

    /// Reads a contiguous CPU tensor at once, and no other.
    pub fn read_in_place(&self) -> Result<Option<Observation>> {
        self.live().view().map(Observation::of).transpose()
    }

    /// Only for the two functions that read, since each has done with the tensor before it returns.
    #[allow(unsafe_code)]
    fn live(&self) -> LiveTensor<'_> {
        // SAFETY: torch has described its own tensor, which `self` keeps alive. That its storage is large enough
        // is taken on trust, as by torch's own operators: a reference to the storage can keep autograd from
        // adding gradients in place.
        let live = unsafe {
            LiveTensor::new(self.dtype, &self.shape, self.strides.as_deref(), self.address, self.location)
        };
        live.as_part(self.part.as_ref().map(|part| &part.get().0))
    }
}

/// Fills in the observation of each tensor that can be read. Those on a GPU share their launches.
pub fn read_all<'a>(
    reader: &mut Reader,
    requests: impl IntoIterator<Item = (&'a Found, Option<Followed<'a>>, &'a mut Option<Observation>)>,
) -> Result<()> {
    let outcome = requests.into_iter().try_for_each(|(found, followed, observation)| {
        if let Reading::Started(started) = reader.read(found.live(), followed)? {
            *observation = Some(started);
        }
        Ok(())
    });
    // Also after an error, since the tensors may be freed once this returns.
    reader.launch().and(outcome)
}

fn numbers(tuple: &Bound<PyAny>) -> PyResult<Numbers> {
    tuple.cast::<PyTuple>()?.iter_borrowed().map(|number| number.extract()).collect()
}
