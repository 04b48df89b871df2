"""Every private name of torch that samerun uses, and every difference between its versions.

They are looked up on import, so a torch that lacks one cannot be recorded at all.
"""

import functools
import sys
from collections.abc import Callable
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree
from torch.utils.data import dataloader

Function = TypeVar("Function", bound=Callable[..., Any])
_C: Any = torch._C

# The targets of patches, and other names that are looked up later.
ENGINE = "torch.autograd:Variable._execution_engine"
TOTAL_NORM = "torch.nn.utils.clip_grad:_get_total_norm"
CHECKPOINT_HOOKS = [f"torch.utils.checkpoint:_{kind}_hook" for kind in ("checkpoint", "recomputation")]
RUN_BACKWARD = "_engine_run_backward"
REBUILD_TENSOR = "torch._utils:_rebuild_tensor"
OPTIMIZER_WARM_UP, PIPELINE_STAGE, LAST_RATES = "_init_optim_state", "_PipelineStageBase", "_last_lr"

# Modules. A script may override `parameters` and `modules`, and its code must not run.
CHILDREN, IS_REPLICA = "_modules", "_is_replica"
compiled_call, COMPILED_MODULE = attrgetter("_compiled_call_impl"), "_orig_mod"
WRAPPED_MODULES = (COMPILED_MODULE, "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
children, own_parameters, own_buffers = map(attrgetter, (CHILDREN, "_parameters", "_buffers"))
transient_buffers = attrgetter("_non_persistent_buffers_set")
Convolution, BatchNorm = nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase
MODULE_CALL, LOADER_START = nn.Module._call_impl.__code__, dataloader._BaseDataLoaderIter.__init__.__code__

# Tensors and storages.
TensorBase, FakeTensor, DisableTorchFunction = (
    _C.TensorBase,
    torch._subclasses.FakeTensor,
    _C.DisableTorchFunction,
)
GRADIENT_HOOKS = "_post_accumulate_grad_hooks"
FLAT_SHARD_MARKS = ("_fsdp_flattened", "_is_flat_param")
version, base, address_of_storage = map(attrgetter, ("_version", "_base", "_cdata"))
is_zero_tensor, has_storage = TensorBase._is_zerotensor, _C._has_storage
is_transformed, parse_to = _C._functorch.is_functorch_wrapped_tensor, _C._nn._parse_to
# ROCm's tensors call themselves CUDA's too, and are copied to the host.
current_cuda_stream = _C._cuda_getCurrentRawStream if torch.version.cuda else None
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only

# Autograd.
Engine, running_node, has_forward_gradients = (
    _C._ImperativeEngine,
    _C._current_autograd_node,
    _C._is_fwd_grad_enabled,
)
next_node_number = _C._autograd._get_sequence_nr
saved_by_nll_loss = attrgetter("_saved_target", "_saved_ignore_index", "_saved_reduction")

# The dispatcher.
Operator, HigherOrderOperator, schema = (
    torch._ops.OpOverload,
    torch._ops.HigherOrderOperator,
    attrgetter("_schema"),
)
DisableDispatchModes, dispatch_key_for_device = _C._DisableTorchDispatch, _C._dispatch_key_for_device
push_mode, pop_mode = _python_dispatch._push_mode, _python_dispatch._pop_mode
dispatch_modes, count_dispatch_modes = (
    _python_dispatch._get_current_dispatch_mode_stack,
    _C._len_torch_dispatch_stack,
)
function_modes, has_function_mode = (
    torch.overrides._get_current_function_mode_stack,
    _C._is_torch_function_mode_enabled,
)
operators_with_kernel = _C._dispatch_get_registrations_for_dispatch_key
# The public function also imports the compiler, and changes its settings.
set_deterministic = _C._set_deterministic_algorithms
tracing_state, has_transform = _C._get_tracing_state, _C._are_functorch_transforms_active
_TRACING_MODES = [getattr(_C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL")]

# The C side of the compiler, which unlike `torch._dynamo` costs nothing to import.
_frames = _C._dynamo.eval_frame
set_eval_frame = _frames.set_eval_frame
COMPILES_UNDER_MODES = hasattr(_python_dispatch.TorchDispatchMode, "ignore_compile_internals")
"""Before torch 2.9, a compiled function that is called under a dispatch mode runs eagerly from then on."""
is_compiler_off = False
"""Whether what the script has compiled runs eagerly all the same, as it does when widened."""


class DispatchMode(_python_dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would run eagerly under it, with other bits."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """To wrap the handler, torch would import its compiler."""
        return False


def never_compile(function: Function) -> Function:
    """The compiler may inline `function`, but does not take its frame for one to compile."""
    if hasattr(_frames, "set_code_exec_strategy"):
        action = _frames._FrameAction
        _frames.set_code_exec_strategy(
            function.__code__, _frames._FrameExecStrategy(action.SKIP, action.DEFAULT)
        )
    else:
        _frames.skip_code(function.__code__)
    return function


@never_compile
def frame_callback() -> object:
    """True between the graph breaks of a compiled function.

    `get_eval_frame_callback` would do, but in torch 2.6 and 2.7 it frees what it returns.
    """
    callback = set_eval_frame(None)
    set_eval_frame(callback)
    return callback


def run_eagerly(function: Function) -> Function:
    """As `torch.compiler.disable`. Only for places where the compiler breaks its graph anyway."""

    @functools.wraps(function)
    def eager(*args: Any) -> Any:
        callback = set_eval_frame(None)
        try:
            return function(*args)
        finally:
            set_eval_frame(callback)

    eager._torchdynamo_disable = True  # type: ignore[attr-defined]
    return cast(Function, never_compile(eager))


def flat_layout(unit: Any) -> SimpleNamespace | None:
    """How one of FSDP1's modules has cut its parameters, if it has any."""
    if unit._handle is None:
        return None
    flat = unit._handle.flat_param
    return SimpleNamespace(
        flat=flat,
        shard_shape=flat._sharded_size,
        paths=flat._fqns,
        shapes=flat._shapes,
        places=flat._shard_param_infos,
        originals=flat._params or [None] * len(flat._fqns),
        replicas=getattr(unit, "_inter_node_pg", None),
    )


def weight_for_float8(tensor: Any) -> Tensor | None:
    """What torchao's wrapper holds beside a scale that is computed from it."""
    return tensor._tensor if "_precomputed_scale" in vars(tensor) else None


def run_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs torch's own formula of an operator that is made of others."""
    return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def destroy_library(library: torch.library.Library) -> None:
    library._destroy()


def is_tracing() -> bool:
    """Under a tracer, a fake mode or a `torch.func` transform, tensors are not what they seem."""
    if tracing_state() or _C._functorch.peek_interpreter_stack() is not None:
        return True
    if has_function_mode() and torch._ops._len_torch_dispatch_stack_pre_dispatch():
        return True
    has_mode = count_dispatch_modes() > 0
    return has_mode and any(_C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)


def has_compiled() -> bool:
    """Whether `torch.compile` has made a graph in this process."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return bool(counters.get("stats", {}).get("unique_graphs"))


def is_compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules


def has_called_compile() -> bool:
    """For a torch that does not compile under modes. `torch.compiler.disable` leaves None among these."""
    return is_compiler_imported() and any(torch._dynamo.eval_frame.cached_backends.values())


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def scale_without_waiting(scaler: torch.amp.GradScaler) -> Tensor | None:
    return scaler._get_scale_async()


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def root_mesh(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return torch.distributed.device_mesh._mesh_resources.get_root_mesh(mesh)


def has_effects(operator: Any) -> bool:
    from torch._higher_order_ops import effects

    takes_call = effects.has_effects.__code__.co_argcount > 1
    return bool(effects.has_effects(operator, *(((), {}) if takes_call else ())))


def precision_switches() -> dict[str, Any]:
    """The float32 precision of each backend and operator. Empty before torch 2.9."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return {}
    cuda = {
        "cuda_matmul": backends.cuda.matmul,
        "cuda_conv": backends.cudnn.conv,
        "cuda_rnn": backends.cudnn.rnn,
    }
    return cuda | {f"mkldnn_{name}": getattr(backends.mkldnn, name) for name in ("matmul", "conv", "rnn")}
