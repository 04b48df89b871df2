//! Safe wrappers around `shim.cpp`, and around reading a tensor's memory.
#![allow(unsafe_code)]

pub mod cuda;
pub mod group;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;

use anyhow::{Context, Result, bail};
use tch::{Device, Kind, Tensor};
use torch_sys::C_tensor;

use crate::fingerprint::Dtype;
use crate::log::Settings;
use crate::record::{Followed, LiveTensor, Location, Observation, Reader, Reading, TensorView};

type Failure = *const c_char;
type Hook = Box<dyn Fn(&Tensor) -> Option<Tensor> + Send + Sync>;

unsafe extern "C" {
    fn samerun_set_variable(name: *const c_char, value: *const c_char) -> Failure;
    #[link_name = "samerun_keep_freed_memory"]
    pub safe fn keep_freed_memory();
    #[link_name = "samerun_warn_only_once"]
    pub safe fn warn_only_once();
    safe fn samerun_avoid_tuned_kernels() -> Failure;
    fn samerun_add(target: *const C_tensor, other: *const C_tensor, alpha: f64) -> Failure;
    safe fn samerun_make_strict() -> Failure;
    safe fn samerun_use_full_float32() -> Failure;
    safe fn samerun_read_flags(json: &mut *const c_char) -> Failure;
    fn samerun_generator_state(cuda_index: c_int, state: *mut C_tensor) -> Failure;
    fn samerun_on_gradient(
        tensor: *const C_tensor,
        closure: *mut c_void,
        call: unsafe extern "C" fn(*mut c_void, *mut C_tensor) -> *mut C_tensor,
        free: unsafe extern "C" fn(*mut c_void),
    ) -> Failure;
    fn samerun_clear_gradient(parameter: *const C_tensor) -> Failure;
    fn samerun_addcmul(
        target: *const C_tensor,
        left: *const C_tensor,
        right: *const C_tensor,
        value: f64,
    ) -> Failure;
    fn samerun_addcdiv(
        target: *const C_tensor,
        left: *const C_tensor,
        right: *const C_tensor,
        value: f64,
    ) -> Failure;
}

fn text(from_shim: *const c_char) -> String {
    // SAFETY: the shim's strings end in NUL and live until this thread calls it again.
    unsafe { CStr::from_ptr(from_shim) }.to_string_lossy().into_owned()
}

fn check(failure: Failure) -> Result<()> {
    if failure.is_null() { Ok(()) } else { bail!("libtorch failed: {}", text(failure)) }
}

/// Sets an environment variable. Call it before libtorch or anything else starts a thread.
pub fn set_variable(name: &str, value: &str) -> Result<()> {
    let (name, value) = (CString::new(name)?, CString::new(value)?);
    // SAFETY: both strings outlive the call, and no other thread reads the environment yet.
    check(unsafe { samerun_set_variable(name.as_ptr(), value.as_ptr()) })
}

pub fn make_strict() -> Result<()> {
    check(samerun_make_strict())
}

pub fn use_full_float32() -> Result<()> {
    check(samerun_use_full_float32())
}

pub fn avoid_tuned_kernels() -> Result<()> {
    check(samerun_avoid_tuned_kernels())
}

/// The version, instruction set, thread count and determinism flags, as libtorch has them now.
pub fn read_flags() -> Result<Settings> {
    let mut json = std::ptr::null();
    check(samerun_read_flags(&mut json))?;
    Ok(serde_json::from_str(&text(json))?)
}

pub fn generator_state(device: Device) -> Result<Tensor> {
    let index = if let Device::Cuda(index) = device { c_int::try_from(index)? } else { -1 };
    let mut state = Tensor::new();
    // SAFETY: the pointer is that of a live tensor, as are all that go to the shim below.
    check(unsafe { samerun_generator_state(index, state.as_mut_ptr()) })?;
    Ok(state)
}

/// Calls `hook` whenever autograd has produced the tensor's gradient.
///
/// A parameter's hook gets its accumulated gradient. Any other may return a replacement.
pub fn on_gradient(
    tensor: &Tensor,
    hook: impl Fn(&Tensor) -> Option<Tensor> + Send + Sync + 'static,
) -> Result<()> {
    unsafe extern "C" fn call(closure: *mut c_void, gradient: *mut C_tensor) -> *mut C_tensor {
        // SAFETY: `closure` is the box made below, and the shim keeps `gradient` for this call.
        let (hook, gradient) =
            unsafe { (&*closure.cast::<Hook>(), ManuallyDrop::new(Tensor::from_ptr(gradient))) };
        // The shim takes over the replacement.
        hook(&gradient)
            .map_or(std::ptr::null_mut(), |replacement| ManuallyDrop::new(replacement).as_mut_ptr())
    }
    unsafe extern "C" fn free(closure: *mut c_void) {
        // SAFETY: the shim calls this once, after the last call of the hook.
        drop(unsafe { Box::from_raw(closure.cast::<Hook>()) });
    }
    let closure = Box::into_raw(Box::new(Box::new(hook) as Hook));
    // SAFETY: the shim owns the closure from here on.
    check(unsafe { samerun_on_gradient(tensor.as_ptr(), closure.cast(), call, free) })
}

/// Sets a parameter's gradient to `None`, which an optimizer treats differently from zero.
pub fn clear_gradient(parameter: &Tensor) -> Result<()> {
    // SAFETY: a live tensor.
    check(unsafe { samerun_clear_gradient(parameter.as_ptr()) })
}

/// `target += alpha * other`
pub fn add(target: &mut Tensor, other: &Tensor, alpha: f64) -> Result<()> {
    // SAFETY: two live tensors.
    check(unsafe { samerun_add(target.as_ptr(), other.as_ptr(), alpha) })
}

/// `target += value * left * right`
pub fn addcmul(target: &mut Tensor, left: &Tensor, right: &Tensor, value: f64) -> Result<()> {
    // SAFETY: three live tensors.
    check(unsafe { samerun_addcmul(target.as_ptr(), left.as_ptr(), right.as_ptr(), value) })
}

/// `target += value * left / right`
pub fn addcdiv(target: &mut Tensor, left: &Tensor, right: &Tensor, value: f64) -> Result<()> {
    // SAFETY: three live tensors.
    check(unsafe { samerun_addcdiv(target.as_ptr(), left.as_ptr(), right.as_ptr(), value) })
}

/// Lends out a tensor's elements: in place if it is contiguous and on the CPU, else from a copy.
pub fn with_view<T>(tensor: &Tensor, read: impl FnOnce(TensorView) -> Result<T>) -> Result<T> {
    let on_host = tensor.f_detach()?.f_contiguous()?.f_to_device(Device::Cpu)?;
    // SAFETY: no operator runs during `read`, and the bytes are lent to no reader's launch.
    unsafe { with_live(&on_host, |live| read(live.view().context("a copy is not on the host")?)) }
}

/// Gives the tensor to the reader. If its launch is still to come, the tensor is added to `held`.
///
/// The caller keeps `held` until it has told the reader to launch, and writes to none of its tensors until then.
pub fn read(
    reader: &mut Reader,
    tensor: &Tensor,
    followed: Option<Followed>,
    held: &mut Vec<Tensor>,
) -> Result<Observation> {
    // SAFETY: `held` keeps the memory until the launch.
    match unsafe { with_live(tensor, |live| reader.read(live, followed)) }? {
        Reading::Started(observation) => {
            held.extend((!observation.has_arrived()).then(|| tensor.shallow_clone()));
            Ok(observation)
        }
        Reading::NeedsCopy => with_view(tensor, |view| reader.read_on_host(view, followed)),
        Reading::InCapture => bail!("a CUDA graph is being captured, which train never does"),
    }
}

/// # Safety
///
/// As for [`LiveTensor::new`].
unsafe fn with_live<T>(tensor: &Tensor, use_it: impl FnOnce(LiveTensor) -> Result<T>) -> Result<T> {
    let unsigned = |numbers: Vec<i64>| numbers.into_iter().map(i64::unsigned_abs).collect::<Vec<_>>();
    let (dtype, shape) = (dtype_of(tensor.f_kind()?)?, unsigned(tensor.size()));
    let strides = (!tensor.is_contiguous()).then(|| unsigned(tensor.stride()));
    let location = match tensor.device() {
        Device::Cpu => Location::Cpu,
        // `train` never leaves the default stream, whose handle is null.
        Device::Cuda(index) => Location::Cuda { index: index.try_into()?, stream: 0 },
        other => bail!("train does not support {other:?}"),
    };
    let address = tensor.data_ptr().expose_provenance();
    // SAFETY: libtorch has described its own tensor, and the caller answers for how long it stays.
    use_it(unsafe { LiveTensor::new(dtype, &shape, strides.as_deref(), address, location) })
}

const KINDS: [(Kind, Dtype); 10] = [
    (Kind::Float, Dtype::Float32),
    (Kind::BFloat16, Dtype::Bfloat16),
    (Kind::Half, Dtype::Float16),
    (Kind::Double, Dtype::Float64),
    (Kind::Int64, Dtype::Int64),
    (Kind::Int, Dtype::Int32),
    (Kind::Int16, Dtype::Int16),
    (Kind::Int8, Dtype::Int8),
    (Kind::Uint8, Dtype::Uint8),
    (Kind::Bool, Dtype::Bool),
];

fn dtype_of(kind: Kind) -> Result<Dtype> {
    let Some(&(_, dtype)) = KINDS.iter().find(|(known, _)| *known == kind) else {
        bail!("train does not support {kind:?}")
    };
    Ok(dtype)
}

/// A new CPU tensor with these elements.
pub fn from_view(view: TensorView) -> Result<Tensor> {
    let Some(&(kind, _)) = KINDS.iter().find(|(_, known)| *known == view.dtype) else {
        bail!("train does not support {}", view.dtype)
    };
    let shape: Vec<i64> = view.shape.iter().map(|&size| size as i64).collect();
    view.check()?;
    Ok(Tensor::f_from_data_size(view.bytes, &shape, kind)?)
}
