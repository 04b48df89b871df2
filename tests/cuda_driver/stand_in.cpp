// Stands in for NVIDIA's driver, with the declarations of its own header. It holds each caller to the rules of the
// real one, runs the kernel on the host, and does no work before somebody waits for it.
#include <cuda.h>

#include <cstring>
#include <functional>
#include <map>
#include <vector>

#include "kernel.cu"

enum Fault { NONE, WRONG_BIT, LOST_LAUNCH, ILLEGAL_ADDRESS, OUT_OF_MEMORY, CAPTURE, NEARLY_FULL };

struct CUctx_st {};
struct CUevent_st {
  size_t after_commands = 0;
};

static CUctx_st contexts[2];
static std::vector<CUcontext> current;
static CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
// All that has been handed out and not given back, with the context that it belongs to.
static std::map<const void *, CUcontext> owners;
static std::vector<std::function<void()>> commands;
static size_t commands_done;
static Fault fault;
static int waits;

#define REQUIRE(condition, error) \
  if (!(condition))               \
  return CUDA_ERROR_##error
#define IN_CONTEXT                            \
  REQUIRE(!current.empty(), INVALID_CONTEXT); \
  REQUIRE(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED, STREAM_CAPTURE_UNSUPPORTED)
#define OWN(handle) \
  IN_CONTEXT;       \
  REQUIRE(owners.count((void *)(handle)) && owners[(void *)(handle)] == current.back(), INVALID_HANDLE)

template <class Handle> static CUresult hand_out(Handle *handle, size_t bytes) {
  IN_CONTEXT;
  // Memory holds anything at first.
  *handle = (Handle)memset(aligned_alloc(256, (bytes + 255) / 256 * 256), bytes == sizeof(CUevent_st) ? 0 : 0xa5, bytes);
  owners[(void *)*handle] = current.back();
  return CUDA_SUCCESS;
}

static CUresult take_back(void *handle) {
  OWN(handle);
  REQUIRE(commands_done == commands.size(), NOT_PERMITTED);
  owners.erase(handle);
  free(handle);
  return CUDA_SUCCESS;
}

static CUresult wait_for(size_t count) {
  waits++;
  for (; commands_done < count; commands_done++)
    commands[commands_done]();
  return fault == ILLEGAL_ADDRESS ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

static CUresult enqueue(std::function<void()> command) {
  commands.push_back(command);
  return CUDA_SUCCESS;
}

extern "C" {

void set_fault(Fault next) { fault = next; }
int count_waits() { return waits; }
int count_handles() { return owners.size(); }
bool is_thread_as_it_was() { return current.empty() && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access" : "another error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
  REQUIRE(index < 2, INVALID_DEVICE);
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  current.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  *context = current.back();
  current.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  REQUIRE(memcmp(image, "\177ELF", 4) == 0, INVALID_IMAGE);
  return hand_out(module, 1);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  OWN(module);
  REQUIRE(strcmp(name, "samerun_fingerprint") == 0, NOT_FOUND);
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  REQUIRE(flags == CU_STREAM_NON_BLOCKING, INVALID_VALUE);
  return hand_out(stream, 1);
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  *total = size_t{1} << 30;
  *free = fault == NEARLY_FULL ? 1 << 10 : *total;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  REQUIRE(fault != OUT_OF_MEMORY, OUT_OF_MEMORY);
  REQUIRE(bytes > 0, INVALID_VALUE);
  return hand_out(address, bytes);
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned) { return hand_out(address, bytes); }
CUresult cuEventCreate(CUevent *event, unsigned) { return hand_out(event, sizeof(CUevent_st)); }
CUresult cuModuleUnload(CUmodule module) { return take_back(module); }
CUresult cuStreamDestroy(CUstream stream) { return take_back(stream); }
CUresult cuMemFree(CUdeviceptr address) { return take_back((void *)address); }
CUresult cuMemFreeHost(void *address) { return take_back(address); }

CUresult cuEventDestroy(CUevent event) {
  OWN(event);
  owners.erase(event);
  free(event);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus *status) {
  IN_CONTEXT;
  *status = fault == CAPTURE ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned, CUstream, void **arguments, void **) {
  OWN(function);
  Table table = *static_cast<Table *>(arguments[0]);
  OWN(table.tile_records);
  REQUIRE(fault != CAPTURE, STREAM_CAPTURE_INVALIDATED);
  REQUIRE(blocks == table.tile_count && threads == THREADS, INVALID_VALUE);
  REQUIRE(blocks_y * blocks_z * threads_y * threads_z == 1, INVALID_VALUE);
  return enqueue([table] {
    if (fault != LOST_LAUNCH)
      samerun_fingerprint(&table, false);
    table.pieces[0].record[WEIGHTED] ^= fault == WRONG_BIT;
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  OWN(stream);
  OWN(to);
  return enqueue([=] { memcpy((void *)to, from, bytes); });
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  OWN(stream);
  return enqueue([=] { memcpy(to, (void *)from, bytes); });
}

CUresult cuEventRecord(CUevent event, CUstream) {
  OWN(event);
  event->after_commands = commands.size();
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream, CUevent event, unsigned) {
  OWN(event);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  OWN(event);
  return commands_done >= event->after_commands ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  OWN(event);
  return wait_for(event->after_commands);
}

CUresult cuStreamSynchronize(CUstream stream) {
  OWN(stream);
  return wait_for(commands.size());
}
}
