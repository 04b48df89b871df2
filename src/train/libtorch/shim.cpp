// What tch lacks. A function that can fail returns null, or the message of the exception that it caught.

#define USE_C10D_GLOO

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <torch/version.h>

#include <cstdlib>
#include <iomanip>
#include <set>
#include <sstream>

#ifdef __GLIBC__
#include <malloc.h>
#endif

using at::Float32Backend;
using at::Float32Op;
using at::Tensor;

namespace {

template <typename Body> const char *guarded(Body body) noexcept {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const c10::Error &error) {
    message = error.what_without_backtrace();
  } catch (const std::exception &error) {
    message = error.what();
  } catch (...) {
    message = "unknown C++ exception";
  }
  return message.c_str();
}

const std::pair<const char *, Float32Backend> BACKENDS[] = {{"cuda", Float32Backend::CUDA},
                                                            {"mkldnn", Float32Backend::MKLDNN}};
const std::pair<const char *, Float32Op> OPERATORS[] = {
    {"matmul", Float32Op::MATMUL}, {"conv", Float32Op::CONV}, {"rnn", Float32Op::RNN}};

// A Rust closure that may return a new tensor, and the function that frees the closure.
using Call = Tensor *(*)(void *closure, Tensor *argument);
using Free = void (*)(void *closure);

struct Callback {
  std::shared_ptr<void> closure;
  Call call;

  Tensor operator()(Tensor argument) const {
    std::unique_ptr<Tensor> replacement(call(closure.get(), &argument));
    return replacement ? *replacement : Tensor();
  }
};

struct AfterAccumulation : torch::autograd::PostAccumulateGradHook {
  Callback callback;

  explicit AfterAccumulation(Callback callback) : callback(std::move(callback)) {}
  void operator()(const Tensor &parameter) override { callback(parameter.grad()); }
};

using Store = c10::intrusive_ptr<c10d::Store>;
using Backend = c10::intrusive_ptr<c10d::Backend>;

// group.rs has the same struct.
struct Joining {
  const char *host, *prefix;
  c10d::Backend *(*make_nccl)(const Store &, int rank, int count, std::chrono::milliseconds timeout);
  int port, listener, rank, count, timeout_seconds;
  bool serves_store;
};

// Messages always go by Gloo, which notices at once that a rank has died.
struct Group {
  Backend messages, tensors;
};

Backend make_gloo(const Store &store, int rank, int count, std::chrono::milliseconds timeout) {
  using Gloo = c10d::ProcessGroupGloo;
  auto options = Gloo::Options::create(timeout);
  const char *interfaces = getenv("GLOO_SOCKET_IFNAME");
  std::istringstream names(interfaces ? interfaces : "");
  for (std::string name; std::getline(names, name, ',');)
    options->devices.push_back(Gloo::createDeviceForInterface(name));
  if (options->devices.empty())
    options->devices.push_back(Gloo::createDefaultDevice());
  return c10::make_intrusive<Gloo>(store, rank, count, options);
}

} // namespace

extern "C" {

const char *samerun_set_variable(const char *name, const char *value) {
  return guarded([&] { TORCH_CHECK(setenv(name, value, 1) == 0, "cannot set ", name); });
}

// Every step allocates the same tensors again, and memory handed back must be faulted in anew.
void samerun_keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
}

const char *samerun_make_strict() {
  return guarded([] {
    auto &context = at::globalContext();
    context.setDeterministicAlgorithms(true, false);
    // Our models read no uninitialised memory, and filling it costs time.
    context.setDeterministicFillUninitializedMemory(false);
    context.setDeterministicCuDNN(true);
    context.setBenchmarkCuDNN(false);
    context.setDeterministicMkldnn(true);
    context.setAllowFP16ReductionCuBLAS(false, true);
    context.setAllowBF16ReductionCuBLAS(false, true);
    context.setAllowFP16AccumulationCuBLAS(false);
    context.setAllowFP16BF16ReductionMathSDP(false);
    context.setSDPUseMath(true);
    context.setSDPUseFlash(false);
    context.setSDPUseMemEfficient(false);
    context.setSDPUseCuDNN(false);
  });
}

const char *samerun_use_full_float32() {
  return guarded([] {
    auto &context = at::globalContext();
    for (auto [backend_name, backend] : BACKENDS)
      for (auto [operator_name, op] : OPERATORS)
        context.setFloat32Precision(backend, op, at::Float32Precision::IEEE);
  });
}

// These two libraries fit their loops to the processor's caches, and so add in another order on each.
const char *samerun_avoid_tuned_kernels() {
  return guarded([] {
    at::globalContext().setUserEnabledMkldnn(false);
    at::globalContext().setUserEnabledNNPACK(false);
  });
}

// cuDNN would warn about an LSTM's separate weights on every step.
void samerun_warn_only_once() {
  struct Handler : c10::WarningHandler {
    std::set<std::string> seen;
    void process(const c10::Warning &warning) override {
      if (seen.insert(warning.msg()).second)
        c10::WarningHandler::process(warning);
    }
  };
  c10::WarningUtils::set_warning_handler(new Handler);
}

// A JSON object, valid until this thread's next call.
const char *samerun_read_flags(const char **json) {
  return guarded([&] {
    const auto &context = at::globalContext();
    const auto reduced = at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK;
    std::ostringstream out;
    out << std::boolalpha << "{\"torch\":\"" << TORCH_VERSION << '"';
    auto field = [&](const std::string &name, auto value) { out << ",\"" << name << "\":" << value; };
    field("cpu_capability", std::quoted(at::get_cpu_capability()));
    field("threads", at::get_num_threads());
    field("deterministic_algorithms",
          context.deterministicAlgorithms() && !context.deterministicAlgorithmsWarnOnly());
    field("cudnn_deterministic", context.deterministicCuDNN());
    field("cudnn_benchmark", context.benchmarkCuDNN());
    field("mkldnn_enabled", context.userEnabledMkldnn());
    field("mkldnn_deterministic", context.deterministicMkldnn());
    for (auto [backend_name, backend] : BACKENDS)
      for (auto [operator_name, op] : OPERATORS)
        field(std::string(backend_name) + "_" + operator_name + "_fp32_precision",
              std::quoted(at::precision2str(context.float32Precision(backend, op))));
    field("fp16_reduced_precision_reduction", context.allowFP16ReductionCuBLAS() == reduced);
    field("bf16_reduced_precision_reduction", context.allowBF16ReductionCuBLAS() == reduced);
    field("fp16_accumulation", context.allowFP16AccumulationCuBLAS());
    field("sdpa_math", context.userEnabledMathSDP());
    field("sdpa_flash", context.userEnabledFlashSDP());
    field("sdpa_memory_efficient", context.userEnabledMemEfficientSDP());
    field("sdpa_cudnn", context.userEnabledCuDNNSDP());
    thread_local std::string text;
    text = out.str() + "}";
    *json = text.c_str();
  });
}

// A negative index means the CPU's generator.
const char *samerun_generator_state(int cuda_index, Tensor *state) {
  return guarded([&] {
    auto device = cuda_index < 0 ? at::Device(at::kCPU) : at::Device(at::kCUDA, cuda_index);
    auto generator = at::globalContext().defaultGenerator(device);
    std::lock_guard<std::mutex> lock(generator.mutex());
    *state = generator.get_state();
  });
}

const char *samerun_on_gradient(const Tensor *tensor, void *closure, Call call, Free free) {
  return guarded([&] {
    Callback callback{std::shared_ptr<void>(closure, free), call};
    if (tensor->is_leaf())
      torch::autograd::impl::set_post_acc_grad_hooks(*tensor, std::make_unique<AfterAccumulation>(callback));
    else
      tensor->register_hook(callback);
  });
}

const char *samerun_clear_gradient(const Tensor *parameter) {
  return guarded([&] { parameter->mutable_grad().reset(); });
}

// tch leaves out these operators' scalar, and a separate multiplication would round differently.
const char *samerun_add(const Tensor *self, const Tensor *other, double alpha) {
  return guarded([&] { self->add_(*other, alpha); });
}

const char *samerun_addcmul(const Tensor *self, const Tensor *left, const Tensor *right, double value) {
  return guarded([&] { self->addcmul_(*left, *right, value); });
}

const char *samerun_addcdiv(const Tensor *self, const Tensor *left, const Tensor *right, double value) {
  return guarded([&] { self->addcdiv_(*left, *right, value); });
}

const char *samerun_join(const Joining *joining, Group **group) {
  return guarded([&] {
    const auto [host, prefix, make_nccl, port, listener, rank, count, timeout_seconds, serves_store] = *joining;
    c10d::TCPStoreOptions options;
    options.port = port;
    options.isServer = serves_store;
    options.waitWorkers = false;
    options.timeout = std::chrono::seconds(timeout_seconds);
    if (listener >= 0)
      options.masterListenFd = listener;
    Store store = c10::make_intrusive<c10d::TCPStore>(host, options);
    auto under = [&store, prefix = std::string(prefix)](const char *name) -> Store {
      return c10::make_intrusive<c10d::PrefixStore>(prefix + name, store);
    };
    auto gloo = make_gloo(under("/gloo"), rank, count, options.timeout);
    *group = new Group{gloo, make_nccl ? Backend::reclaim(make_nccl(under("/nccl"), rank, count, options.timeout)) : gloo};
  });
}

const char *samerun_leave(Group *group) {
  return guarded([&] { std::unique_ptr<Group>(group)->tensors->shutdown(); });
}

// A rank that gets nothing has no rows.
const char *samerun_gather(Group *group, const Tensor *own, const Tensor *rows, bool to_all) {
  return guarded([&] {
    std::vector<Tensor> inputs{*own};
    std::vector<std::vector<Tensor>> outputs;
    if (rows->size(0) > 0)
      outputs.push_back(rows->unbind());
    (to_all ? group->messages->allgather(outputs, inputs) : group->messages->gather(outputs, inputs))->wait();
  });
}

const char *samerun_sum(Group *group, const Tensor *tensor) {
  return guarded([&] {
    std::vector<Tensor> tensors{*tensor};
    group->tensors->allreduce(tensors)->wait();
  });
}

const char *samerun_broadcast(Group *group, const Tensor *tensor) {
  return guarded([&] {
    std::vector<Tensor> tensors{*tensor};
    group->tensors->broadcast(tensors)->wait();
  });
}
}
