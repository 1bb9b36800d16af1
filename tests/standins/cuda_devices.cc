// The stand-in libcuda's devices, contexts and streams.

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <string>

#include "tests/standins/cuda_api.h"

namespace trainshed::standins {
namespace {

thread_local std::array<Context*, 16> context_stack;
thread_local size_t context_depth = 0;

Context* Unwrap(CUcontext context) { return reinterpret_cast<Context*>(context); }
CUcontext Wrap(Context* context) { return reinterpret_cast<CUcontext>(context); }
Context* Current() { return context_depth == 0 ? nullptr : context_stack[context_depth - 1]; }

struct ErrorText {
  CUresult code;
  const char* name;
  const char* text;
};

constexpr ErrorText kErrors[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    {CUDA_ERROR_INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {CUDA_ERROR_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {CUDA_ERROR_NOT_INITIALIZED, "CUDA_ERROR_NOT_INITIALIZED", "initialization error"},
    {CUDA_ERROR_NO_DEVICE, "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"},
    {CUDA_ERROR_INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"},
    {CUDA_ERROR_INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT", "invalid device context"},
    {CUDA_ERROR_NOT_FOUND, "CUDA_ERROR_NOT_FOUND", "named symbol not found"},
    {CUDA_ERROR_ILLEGAL_STATE, "CUDA_ERROR_ILLEGAL_STATE", "not in the present state"},
    {CUDA_ERROR_NOT_READY, "CUDA_ERROR_NOT_READY", "device not ready"},
    {CUDA_ERROR_NOT_SUPPORTED, "CUDA_ERROR_NOT_SUPPORTED", "operation not supported"},
};

CUresult Describe(CUresult code, const char* ErrorText::* part, const char** text) {
  const ErrorText* found = std::ranges::find(kErrors, code, &ErrorText::code);
  *text = found == std::end(kErrors) ? nullptr : found->*part;
  return *text == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

}  // namespace

CUresult FindContext(CUstream stream, Context*& context) {
  if (!Cuda().initialized()) return CUDA_ERROR_NOT_INITIALIZED;
  const bool implicit = reinterpret_cast<uintptr_t>(stream) <= 2;
  context = implicit ? Current() : reinterpret_cast<Stream*>(stream)->context;
  return context == nullptr || context->references == 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the vendor's names are not
// ours.
extern "C" {

CUresult cuInit(unsigned flags) { return Result(flags == 0 ? Cuda().Init() : kInvalidValue); }

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult code, const char** text) {
  return Describe(code, &ErrorText::name, text);
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  return Describe(code, &ErrorText::text, text);
}

CUresult cuDeviceGetCount(int* count) {
  *count = Cuda().DeviceCount();
  return Result(Cuda().CheckDevice(0));
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  RETURN_IF_FAILED(Cuda().CheckDevice(ordinal));
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  RETURN_IF_FAILED(Cuda().CheckDevice(device));
  snprintf(name, size, "%s", Cuda().SettingsOf(device).model.data());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  RETURN_IF_FAILED(Cuda().CheckDevice(device));
  std::string digits = Cuda().SettingsOf(device).id.data() + 4;
  std::erase(digits, '-');
  for (size_t i = 0; i < sizeof uuid->bytes; ++i) {
    uint8_t byte = 0;
    std::from_chars(&digits[2 * i], &digits[2 * i + 2], byte, 16);
    uuid->bytes[i] = static_cast<char>(byte);
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) { return cuDeviceGetUuid_v2(uuid, device); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  RETURN_IF_FAILED(Cuda().CheckDevice(device));
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      *value = 8;
      break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      *value = 108;
      break;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
      *value = static_cast<int>(Cuda().SettingsOf(device).pci_bus);
      break;
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      *value = 1;
      break;
    default:
      *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  RETURN_IF_FAILED(Cuda().CheckDevice(device));
  RETURN_IF_FAILED(Cuda().Retain(Cuda().PrimaryContext(device)));
  *context = Wrap(Cuda().PrimaryContext(device));
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  RETURN_IF_FAILED(Cuda().CheckDevice(device));
  return Result(Cuda().Release(Cuda().PrimaryContext(device)));
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return cuDevicePrimaryCtxRelease_v2(device); }

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
  RETURN_IF_FAILED(Cuda().CheckDevice(device));
  return Result(Cuda().Release(Cuda().PrimaryContext(device), /*every_reference=*/true));
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) { return cuDevicePrimaryCtxReset_v2(device); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  RETURN_IF_FAILED(Cuda().CheckDevice(device));
  *flags = 0;
  *active = Cuda().PrimaryContext(device)->references > 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext* context, unsigned /*flags*/, CUdevice device) {
  RETURN_IF_FAILED(Cuda().CheckDevice(device));
  auto* made = new Context{.device = device};
  RETURN_IF_FAILED(Cuda().Retain(made));
  *context = Wrap(made);
  return cuCtxPushCurrent_v2(*context);
}

CUresult cuCtxCreate_v3(CUcontext* context, CUexecAffinityParam* /*affinities*/, int /*count*/,
                        unsigned flags, CUdevice device) {
  return cuCtxCreate_v2(context, flags, device);
}

CUresult cuCtxCreate_v4(CUcontext* context, CUctxCreateParams* /*parameters*/, unsigned flags,
                        CUdevice device) {
  return cuCtxCreate_v2(context, flags, device);
}

CUresult cuCtxDestroy_v2(CUcontext context) {
  if (context == nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (Current() == Unwrap(context)) --context_depth;
  return Result(Cuda().Release(Unwrap(context)));
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  if (context == nullptr || context_depth == context_stack.size()) return CUDA_ERROR_INVALID_VALUE;
  context_stack[context_depth++] = Unwrap(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext* context) {
  if (context_depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (context != nullptr) *context = Wrap(Current());
  --context_depth;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (context_depth > 0) --context_depth;
  return context == nullptr ? CUDA_SUCCESS : cuCtxPushCurrent_v2(context);
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = Wrap(Current());
  return Result(Cuda().CheckDevice(0));
}

CUresult cuCtxGetDevice(CUdevice* device) { return cuStreamGetDevice(nullptr, device); }

CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext context) {
  if (context == nullptr) return cuCtxGetDevice(device);
  *device = Unwrap(context)->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
  if (limit != CU_LIMIT_STACK_SIZE) return CUDA_ERROR_UNSUPPORTED_LIMIT;
  return Result(Cuda().GrowStacks(Current(), value));
}

CUresult cuCtxSynchronize() { return cuStreamSynchronize(nullptr); }
CUresult cuCtxSynchronize_v2(CUcontext /*context*/) { return cuCtxSynchronize(); }

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  Context* context = nullptr;
  RETURN_IF_FAILED(FindContext(nullptr, context));
  *stream = reinterpret_cast<CUstream>(new Stream{context});
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  delete reinterpret_cast<Stream*>(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  Context* context = nullptr;
  RETURN_IF_FAILED(FindContext(stream, context));
  Cuda().Synchronize();
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  Context* context = nullptr;
  RETURN_IF_FAILED(FindContext(stream, context));
  Cuda().Launch(context->device);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  Context* found = nullptr;
  RETURN_IF_FAILED(FindContext(stream, found));
  *context = Wrap(found);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetDevice(CUstream stream, CUdevice* device) {
  Context* context = nullptr;
  RETURN_IF_FAILED(FindContext(stream, context));
  *device = context->device;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream /*stream*/, CUstreamCaptureStatus* status) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize_ptsz(CUstream stream) { return cuStreamSynchronize(stream); }

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace trainshed::standins
