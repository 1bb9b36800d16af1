// A GPU runtime on the host, for tests alone. Its streams are as lazy as the vendors' rules allow:
// work runs only when the host waits for it, or for something that waits for it. So a missing wait
// gives a wrong answer every time.
//
// HOST_GPU_FAIL=CALL:CODE[:N] makes each call of that name fail with that code, from the Nth on.
// HOST_GPU_FAIL=Arithmetic:1 makes matrix products slightly wrong.
// HOST_GPU_FAIL=Generation:N makes the GPU an older one, of that major number and without bfloat16.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

#include "tests/trainer/gpu/host/fibers.h"

namespace trainshed::host_gpu {

// The numbers that both vendors use.
enum Error : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidConfiguration = 9,
  kInsufficientDriver = 35,
  kInvalidDeviceFunction = 98,
  kNoDevice = 100,
  kNoKernelImage = 209,
  kEccUncorrectable = 214,
  kIllegalAddress = 700,
  kLaunchTimeout = 702,
  kLaunchFailure = 719,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
};

enum Direction { kHostToDevice = 1, kDeviceToHost = 2 };

struct Stream;
struct Event;
struct Graph;

struct Counts {
  int64_t device_allocations = 0;
  int64_t kernels_run = 0;
  int64_t graph_launches = 0;
  int64_t pinned_uploads = 0;
  // Streams, events, graphs and allocations that have not been given back.
  int64_t live_objects = 0;
};

Counts CountSoFar();

// The code that HOST_GPU_FAIL asks of this call, or 0.
int InjectedFailure(std::string_view call);

const char* ErrorName(Error error, bool hip);
const char* ErrorText(Error error);
Error GetLastError();

Error GetDeviceCount(int* count);
Error SetDevice(int device);
Error DriverGetVersion(int* version);
Error DeviceGetName(char* name, int size, int device);
Error DeviceComputeCapability(int* major, int* minor, int device);
Error DeviceGetPCIBusId(char* id, int size, int device);

Error MemGetInfo(size_t* free_bytes, size_t* total_bytes);
Error Malloc(void** memory, size_t bytes);
Error Free(void* memory);
Error HostAlloc(void** memory, size_t bytes, unsigned flags);
Error FreeHost(void* memory);

Error StreamCreateWithFlags(Stream** stream, unsigned flags);
Error StreamDestroy(Stream* stream);
Error StreamSynchronize(Stream* stream);
Error StreamWaitEvent(Stream* stream, Event* event, unsigned flags);
Error EventCreateWithFlags(Event** event, unsigned flags);
Error EventDestroy(Event* event);
Error EventRecord(Event* event, Stream* stream);
Error EventSynchronize(Event* event);

Error MemcpyAsync(void* to, const void* from, size_t bytes, Direction direction, Stream* stream);
Error MemsetAsync(void* memory, int value, size_t bytes, Stream* stream);
Error Launch(std::function<void()> thread, unsigned blocks, unsigned threads, Stream* stream);
// For libraries. An error that `work` returns is that of every later call.
Error Enqueue(Stream* stream, std::function<Error()> work);

Error StreamBeginCapture(Stream* stream, int mode);
Error StreamEndCapture(Stream* stream, Graph** graph);
Error GraphInstantiateWithFlags(Graph** runnable, Graph* graph, unsigned long long flags);
Error GraphDestroy(Graph* graph);
Error GraphLaunch(Graph* graph, Stream* stream);

}  // namespace trainshed::host_gpu
