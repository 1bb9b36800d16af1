#include "worker/tracer/preload/table.h"

#include <sys/mman.h>

#include <cstdlib>

#include "worker/tracer/preload/journal.h"
#include "worker/tracer/preload/paths.h"
#include "worker/tracer/preload/python.h"
#include "worker/tracer/preload/wrap.h"

namespace trainshed::tracer {
namespace {

Header* table = nullptr;
constinit Text table_path;

[[gnu::constructor]] void Start() {
  const KeepErrno keep;
  const char* path = std::getenv(kTableVariable);
  if (path == nullptr) return;
  table_path.Add(path);
  const RawFile file(AT_FDCWD, path, O_RDWR);
  struct stat info{};
  if (!RawStat(file.get(), "", info, AT_EMPTY_PATH) || info.st_size < int64_t{sizeof(Header)}) {
    return;
  }
  void* mapped = mmap(nullptr, info.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (mapped == MAP_FAILED || static_cast<Header*>(mapped)->magic != kMagic) return;
  table = static_cast<Header*>(mapped);
  on_exit([](int status, void*) { NoteExit(status); }, nullptr);
  WatchPython();
}

}  // namespace

Header* Table() { return table; }

const char* TablePath() { return table_path.c_str(); }

std::span<Pin> Pins() { return {reinterpret_cast<Pin*>(table + 1), table->pin_count}; }

std::span<EarlierFile> EarlierFiles() {
  return {reinterpret_cast<EarlierFile*>(Pins().data() + table->pin_count), table->earlier_count};
}

const char* CPathOf(const Pin& pin) {
  return reinterpret_cast<const char*>(table) + pin.path_offset;
}

std::string_view PathOf(const Pin& pin) { return {CPathOf(pin), pin.path_size}; }

std::string_view ContentOf(const Pin& pin) {
  return {reinterpret_cast<const char*>(table) + pin.path_offset + pin.path_size + 1,
          static_cast<size_t>(pin.size)};
}

// AddressSanitizer would refuse to start a program behind a preloaded library.
[[gnu::visibility("default")]] const char* SanitizerOptions() __asm__("__asan_default_options");
const char* SanitizerOptions() { return "verify_asan_link_order=0"; }

}  // namespace trainshed::tracer
