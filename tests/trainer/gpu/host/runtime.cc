#include "tests/trainer/gpu/host/runtime.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tests/trainer/gpu/host/driver.h"
#include "tests/trainer/gpu/host/memory.h"

namespace trainshed::host_gpu {

using Work = std::function<Error()>;

struct Queue {
  std::deque<Work> pending;
  int64_t done = 0;
};

struct Stream {
  // Shared with the events that were recorded in it, which may outlive it.
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
  std::optional<std::vector<Work>> capture;
};

struct Event {
  std::shared_ptr<Queue> queue;
  int64_t position = 0;
};

struct Graph {
  std::shared_ptr<const std::vector<Work>> work;
};

namespace {

constexpr size_t kTotalBytes = size_t{8} << 30;

std::recursive_mutex mutex;
Counts counts;
// As on a GPU, a fault is the result of every call that follows it.
Error fault = kSuccess;
thread_local Error last_error = kSuccess;
// The stream that this thread is capturing, and whether it has since made a forbidden call.
thread_local Stream* capturing = nullptr;
thread_local bool capture_broken = false;
std::map<const char*, size_t> pinned;

template <class Body>
Error Call(std::string_view name, const Body& body) {
  const std::scoped_lock lock(mutex);
  Error error = fault != kSuccess ? fault : static_cast<Error>(InjectedFailure(name));
  if (error == kSuccess) error = body();
  if (error != kSuccess) last_error = error;
  return error;
}

// For the calls that wait or allocate, which a capture forbids.
template <class Body>
Error UncapturedCall(std::string_view name, const Body& body) {
  return Call(name, [&] {
    capture_broken |= capturing != nullptr;
    return capturing != nullptr ? kCaptureUnsupported : body();
  });
}

Event End(const Stream& stream) {
  const Queue& queue = *stream.queue;
  return {stream.queue, queue.done + static_cast<int64_t>(queue.pending.size())};
}

Error RunUpTo(const Event& event) {
  while (event.queue != nullptr && event.queue->done < event.position && fault == kSuccess) {
    const Work work = std::move(event.queue->pending.front());
    event.queue->pending.pop_front();
    ++event.queue->done;
    fault = work();
  }
  return fault;
}

Error Wait(const Event& event) {
  if (event.queue == nullptr || event.queue->done >= event.position) return kSuccess;
  const Error error = RunUpTo(event);
  CloseDevice();
  return error;
}

Error Add(Stream* stream, Work work) {
  // The default stream would wait for every other.
  if (stream == nullptr) return kInvalidValue;
  if (stream->capture) {
    stream->capture->push_back(std::move(work));
  } else {
    stream->queue->pending.push_back(std::move(work));
  }
  return kSuccess;
}

bool IsPinned(const void* memory, size_t bytes) {
  const char* first = static_cast<const char*>(memory);
  auto found = pinned.upper_bound(first);
  if (found == pinned.begin()) return false;
  --found;
  return static_cast<size_t>(first - found->first) + bytes <= found->second;
}

template <class Object>
Error Make(Object** made, Object object = {}) {
  ++counts.live_objects;
  *made = new Object(std::move(object));
  return kSuccess;
}

// Succeeds even after a fault, so that the leak checker stays quiet.
template <class Object>
Error Destroy(Object* object) {
  const std::scoped_lock lock(mutex);
  --counts.live_objects;
  delete object;
  return kSuccess;
}

}  // namespace

Counts CountSoFar() {
  const std::scoped_lock lock(mutex);
  return counts;
}

int InjectedFailure(std::string_view call) {
  static std::string counted_for;
  static long calls = 0;
  const std::scoped_lock lock(mutex);
  const char* wish = std::getenv("HOST_GPU_FAIL");
  if (wish == nullptr) counted_for.clear();
  if (wish == nullptr || !std::string_view(wish).starts_with(std::string(call) + ':')) return 0;
  if (std::exchange(counted_for, wish) != wish) calls = 0;
  char* rest = nullptr;
  const long code = std::strtol(wish + call.size() + 1, &rest, 10);
  const long first = *rest == ':' ? std::strtol(rest + 1, nullptr, 10) : 1;
  return ++calls >= first ? static_cast<int>(code) : 0;
}

Error GetLastError() { return std::exchange(last_error, kSuccess); }

Error GetDeviceCount(int* count) {
  *count = 1;
  return Call("GetDeviceCount", [] { return kSuccess; });
}

Error SetDevice(int device) {
  return Call("SetDevice", [&] { return device == 0 ? kSuccess : kInvalidValue; });
}

Error DriverGetVersion(int* version) {
  const int wished = InjectedFailure("DriverVersion");
  *version = wished != 0 ? wished : 13000;
  return Call("DriverGetVersion", [] { return kSuccess; });
}

Error DeviceGetName(char* name, int size, int /*device*/) {
  std::snprintf(name, size, "Host stand-in, not a GPU");
  return Call("DeviceGetName", [] { return kSuccess; });
}

Error DeviceComputeCapability(int* major, int* minor, int /*device*/) {
  const int wished = InjectedFailure("Generation");
  *major = wished != 0 ? wished : 9;
  *minor = 0;
  return kSuccess;
}

Error DeviceGetPCIBusId(char* id, int size, int /*device*/) {
  std::snprintf(id, size, "0000:00:00.0");
  return Call("DeviceGetPCIBusId", [] { return kSuccess; });
}

Error MemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return Call("MemGetInfo", [&] {
    *total_bytes = kTotalBytes;
    *free_bytes = kTotalBytes - DeviceBytesInUse();
    return kSuccess;
  });
}

Error Malloc(void** memory, size_t bytes) {
  return UncapturedCall("Malloc", [&] {
    *memory = bytes <= kTotalBytes - DeviceBytesInUse() ? AllocateDevice(bytes) : nullptr;
    if (*memory == nullptr) return kOutOfMemory;
    if (!ChargeDriver(*memory, bytes)) {
      FreeDevice(*memory);
      return kOutOfMemory;
    }
    ++counts.device_allocations;
    ++counts.live_objects;
    return kSuccess;
  });
}

Error Free(void* memory) {
  const std::scoped_lock lock(mutex);
  --counts.live_objects;
  RefundDriver(memory);
  return FreeDevice(memory) ? kSuccess : kInvalidValue;
}

Error HostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  return UncapturedCall("HostAlloc", [&] {
    if (posix_memalign(memory, 256, bytes) != 0) return kOutOfMemory;
    pinned[static_cast<const char*>(*memory)] = bytes;
    ++counts.live_objects;
    return kSuccess;
  });
}

Error FreeHost(void* memory) {
  const std::scoped_lock lock(mutex);
  if (pinned.erase(static_cast<const char*>(memory)) == 0) return kInvalidValue;
  --counts.live_objects;
  std::free(memory);
  return kSuccess;
}

Error StreamCreateWithFlags(Stream** stream, unsigned /*flags*/) {
  return Call("StreamCreateWithFlags", [&] { return Make(stream); });
}

Error StreamDestroy(Stream* stream) {
  const std::scoped_lock lock(mutex);
  stream->queue->done = End(*stream).position;
  stream->queue->pending.clear();
  return Destroy(stream);
}

Error StreamSynchronize(Stream* stream) {
  return UncapturedCall("StreamSynchronize", [&] { return Wait(End(*stream)); });
}

Error StreamWaitEvent(Stream* stream, Event* event, unsigned /*flags*/) {
  return UncapturedCall("StreamWaitEvent", [&] {
    // It waits for the latest record before this call, not for a later one.
    return Add(stream, [recorded = *event] { return RunUpTo(recorded); });
  });
}

Error EventCreateWithFlags(Event** event, unsigned /*flags*/) {
  return Call("EventCreateWithFlags", [&] { return Make(event); });
}

Error EventDestroy(Event* event) { return Destroy(event); }

Error EventRecord(Event* event, Stream* stream) {
  return UncapturedCall("EventRecord", [&] {
    *event = End(*stream);
    return kSuccess;
  });
}

Error EventSynchronize(Event* event) {
  return UncapturedCall("EventSynchronize", [&] { return Wait(*event); });
}

Error MemcpyAsync(void* to, const void* from, size_t bytes, Direction direction, Stream* stream) {
  return Call("MemcpyAsync", [&] {
    const bool upload = direction == kHostToDevice;
    if (!OnDevice(upload ? to : from, bytes) || OnDevice(upload ? from : to, 1)) {
      return kInvalidValue;
    }
    if (upload && IsPinned(from, bytes)) ++counts.pinned_uploads;
    return Add(stream, [=] {
      OpenDevice(upload ? to : from, bytes);
      std::memcpy(to, from, bytes);
      return kSuccess;
    });
  });
}

Error MemsetAsync(void* memory, int value, size_t bytes, Stream* stream) {
  return Call("MemsetAsync", [&] {
    if (!OnDevice(memory, bytes)) return kInvalidValue;
    return Add(stream, [=] {
      OpenDevice(memory, bytes);
      std::memset(memory, value, bytes);
      return kSuccess;
    });
  });
}

Error Launch(std::function<void()> thread, unsigned blocks, unsigned threads, Stream* stream) {
  return Call("LaunchKernel", [&] {
    // HIP's limit is on the grid's threads, and CUDA's on its blocks.
    if (blocks == 0 || threads == 0 || threads > 1024 || uint64_t{blocks} * threads >> 31 != 0) {
      return kInvalidConfiguration;
    }
    return Add(stream, [=, thread = std::move(thread)] {
      ++counts.kernels_run;
      if (const int code = InjectedFailure("Kernel")) return static_cast<Error>(code);
      OpenWholeDevice();
      return RunGrid(blocks, threads, thread) ? kSuccess : kLaunchFailure;
    });
  });
}

Error Enqueue(Stream* stream, std::function<Error()> work) {
  return Call(capturing != nullptr ? "CapturedEnqueue" : "Enqueue",
              [&] { return Add(stream, std::move(work)); });
}

Error StreamBeginCapture(Stream* stream, int /*mode*/) {
  return UncapturedCall("StreamBeginCapture", [&] {
    stream->capture.emplace();
    capturing = stream;
    capture_broken = false;
    return kSuccess;
  });
}

Error StreamEndCapture(Stream* stream, Graph** graph) {
  const std::scoped_lock lock(mutex);
  std::optional<std::vector<Work>> work = std::exchange(stream->capture, std::nullopt);
  capturing = nullptr;
  return Call("StreamEndCapture", [&] {
    if (!work) return kInvalidValue;
    if (capture_broken) return kCaptureInvalidated;
    return Make(graph, {std::make_shared<const std::vector<Work>>(*std::move(work))});
  });
}

Error GraphInstantiateWithFlags(Graph** runnable, Graph* graph, unsigned long long /*flags*/) {
  return Call("GraphInstantiateWithFlags", [&] { return Make(runnable, *graph); });
}

Error GraphDestroy(Graph* graph) { return Destroy(graph); }

Error GraphLaunch(Graph* graph, Stream* stream) {
  return Call("GraphLaunch", [&] {
    ++counts.graph_launches;
    return Add(stream, [steps = graph->work] {
      for (const Work& step : *steps) {
        if (const Error error = step(); error != kSuccess) return error;
      }
      return kSuccess;
    });
  });
}

}  // namespace trainshed::host_gpu
