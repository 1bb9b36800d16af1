// A GPU plug-in, whole. nvcc and hipcc each compile this one file, as does g++ for the tests.
#include <cstdint>
#include <cstring>

#include "worker/trainer/gpu/abi.h"
#include "worker/trainer/gpu/plugin/blas.h"
#include "worker/trainer/gpu/plugin/errors.h"
#include "worker/trainer/gpu/plugin/vendor.h"
// After the vendor's header, which declares the device's mathematics.
#include "worker/trainer/gpu/kernels/list.h"

namespace trainshed::trainer::gpu {

__device__ int Block::thread() const { return static_cast<int>(threadIdx.x); }
__device__ void Block::Sync() const { plugin::Barrier(); }

namespace plugin {
namespace {

// Any grid covers all of a kernel's work, since each thread or block strides over it.
template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads) Run(const Kernel kernel) {
  if constexpr (Cooperative<Kernel>) {
    __shared__ SharedMemory shared;
    const Block block(shared);
    for (int64_t task = blockIdx.x; task < kernel.tasks; task += gridDim.x) kernel(block, task);
  } else {
    const int64_t stride = int64_t{gridDim.x} * kBlockThreads;
    for (int64_t index = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; index < kernel.count;
         index += stride) {
      kernel(index);
    }
  }
}

VENDOR(Stream_t) Own(GpuStream* stream) { return reinterpret_cast<VENDOR(Stream_t)>(stream); }
VENDOR(Event_t) Own(GpuEvent* event) { return reinterpret_cast<VENDOR(Event_t)>(event); }
VENDOR(GraphExec_t) Own(GpuGraph* graph) { return reinterpret_cast<VENDOR(GraphExec_t)>(graph); }

template <class Kernel>
Error LaunchOne(GpuStream* stream, uint32_t blocks, const void* argument) {
  Kernel kernel;
  std::memcpy(&kernel, argument, sizeof kernel);
  return LaunchKernel<Kernel>(Run<Kernel>, dim3(blocks), dim3(kBlockThreads), Own(stream), kernel);
}

template <class... Kernels>
Error LaunchAmong(KernelList<Kernels...>, GpuStream* stream, uint32_t kernel, uint32_t blocks,
                  const void* argument) {
  static constexpr Error (*kLaunchers[])(GpuStream*, uint32_t,
                                         const void*) = {LaunchOne<Kernels>...};
  if (kernel >= sizeof...(Kernels)) return VENDOR(ErrorInvalidDeviceFunction);
  return kLaunchers[kernel](stream, blocks, argument);
}

GpuResult Launch(GpuStream* stream, uint32_t kernel, uint32_t blocks, const void* argument) {
  return Check(VENDOR_PREFIX "LaunchKernel",
               LaunchAmong(AllKernels{}, stream, kernel, blocks, argument));
}

GpuResult Open(GpuIdentity* identity) {
  int count = 0;
  RETURN_IF_FAILED(CHECKED(GetDeviceCount, &count));
  if (count == 0) return Check(VENDOR_PREFIX "GetDeviceCount", VENDOR(ErrorNoDevice));
  RETURN_IF_FAILED(CHECKED(DriverGetVersion, &identity->driver_version));
  RETURN_IF_FAILED(LoadBlas(*identity));
  RETURN_IF_FAILED(CHECKED(SetDevice, 0));
  RETURN_IF_FAILED(Check("the GPU's description", DescribeDevice(*identity)));
  if (mixed_gemm == nullptr) identity->has_bfloat16 = 0;
  return CHECKED(DeviceGetPCIBusId, identity->bus_id, sizeof identity->bus_id, 0);
}

GpuResult CreateStream(GpuStream** made) {
  VENDOR(Stream_t) stream = nullptr;
  RETURN_IF_FAILED(CHECKED(StreamCreateWithFlags, &stream, VENDOR(StreamNonBlocking)));
  *made = reinterpret_cast<GpuStream*>(stream);
  return kGpuOk;
}

GpuResult CreateEvent(GpuEvent** made) {
  VENDOR(Event_t) event = nullptr;
  RETURN_IF_FAILED(CHECKED(EventCreateWithFlags, &event, VENDOR(EventDisableTiming)));
  *made = reinterpret_cast<GpuEvent*>(event);
  return kGpuOk;
}

GpuResult EndGraph(GpuStream* stream, GpuGraph** made) {
  VENDOR(Graph_t) description = nullptr;
  RETURN_IF_FAILED(CHECKED(StreamEndCapture, Own(stream), &description));
  VENDOR(GraphExec_t) graph = nullptr;
  const GpuResult result = CHECKED(GraphInstantiateWithFlags, &graph, description, 0);
  if (result == kGpuOk) *made = reinterpret_cast<GpuGraph*>(graph);
  const GpuResult destroyed = CHECKED(GraphDestroy, description);
  return result != kGpuOk ? result : destroyed;
}

GpuApi MakeApi() {
  return {
      .abi_version = kGpuAbiVersion,
      .kernels_fingerprint = AllKernels::Fingerprint(),
      .last_error = []() -> const char* { return last_error; },
      .open = Open,
      .memory_info = [](size_t* unused, size_t* all) { return CHECKED(MemGetInfo, unused, all); },
      .allocate = [](size_t bytes, void** memory) { return CHECKED(Malloc, memory, bytes); },
      .free = [](void* memory) { return CHECKED(Free, memory); },
      .allocate_pinned =
          [](size_t bytes, void** memory) {
            return Check(kAllocatePinnedName, AllocatePinned(memory, bytes));
          },
      .free_pinned = [](void* memory) { return Check("freeing host memory", FreePinned(memory)); },
      .create_stream = CreateStream,
      .destroy_stream = [](GpuStream* stream) { return CHECKED(StreamDestroy, Own(stream)); },
      .finish_stream = [](GpuStream* stream) { return CHECKED(StreamSynchronize, Own(stream)); },
      .create_event = CreateEvent,
      .destroy_event = [](GpuEvent* event) { return CHECKED(EventDestroy, Own(event)); },
      .record_event = [](GpuStream* stream,
                         GpuEvent* event) { return CHECKED(EventRecord, Own(event), Own(stream)); },
      .stream_waits_for =
          [](GpuStream* stream, GpuEvent* event) {
            return CHECKED(StreamWaitEvent, Own(stream), Own(event), 0);
          },
      .host_waits_for = [](GpuEvent* event) { return CHECKED(EventSynchronize, Own(event)); },
      .upload =
          [](GpuStream* stream, void* to, const void* from, size_t bytes) {
            return CHECKED(MemcpyAsync, to, from, bytes, VENDOR(MemcpyHostToDevice), Own(stream));
          },
      .download =
          [](GpuStream* stream, void* to, const void* from, size_t bytes) {
            return CHECKED(MemcpyAsync, to, from, bytes, VENDOR(MemcpyDeviceToHost), Own(stream));
          },
      .zero = [](GpuStream* stream, void* memory,
                 size_t bytes) { return CHECKED(MemsetAsync, memory, 0, bytes, Own(stream)); },
      .launch = Launch,
      .create_blas = CreateBlas,
      .destroy_blas = DestroyBlas,
      .gemm = Gemm,
      .begin_graph =
          [](GpuStream* stream) {
            // Other threads may go on waiting for events.
            return CHECKED(StreamBeginCapture, Own(stream), VENDOR(StreamCaptureModeThreadLocal));
          },
      .end_graph = EndGraph,
      .launch_graph = [](GpuStream* stream,
                         GpuGraph* graph) { return CHECKED(GraphLaunch, Own(graph), Own(stream)); },
      .destroy_graph = [](GpuGraph* graph) { return CHECKED(GraphExecDestroy, Own(graph)); },
  };
}

}  // namespace
}  // namespace plugin
}  // namespace trainshed::trainer::gpu

const GpuApi* TrainshedGpuApi() {
  static const GpuApi api = trainshed::trainer::gpu::plugin::MakeApi();
  return &api;
}
