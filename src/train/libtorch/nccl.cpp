// A library of its own, since it needs libtorch_cuda, which the binary loads only when it is asked for a GPU.

#define USE_C10D_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

// Only the shim calls this, and catches what it throws.
extern "C" __attribute__((visibility("default"))) c10d::Backend *
samerun_make_nccl(const c10::intrusive_ptr<c10d::Store> &store, int rank, int count, std::chrono::milliseconds timeout) {
  auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = timeout;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, count, options).release();
}
