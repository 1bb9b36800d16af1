// Paths and files for the tracer's own use. It may run in a signal handler or after a vfork, so
// nothing here takes memory from the heap, and nothing goes through the functions that it wraps.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdint>
#include <string_view>

#include "worker/tracer/layout.h"

namespace trainshed::tracer {

// A path under construction. What does not fit is dropped.
class Text {
 public:
  // The buffer is not cleared, as every wrapped call has one.
  constexpr Text() {  // NOLINT(*-member-init)
    if (__builtin_is_constant_evaluated()) buffer_ = {};
    buffer_[0] = '\0';
  }

  Text& Add(std::string_view text);
  Text& AddNumber(int64_t number);
  void Cut(size_t size);

  std::string_view view() const { return {buffer_.data(), size_}; }
  const char* c_str() const { return buffer_.data(); }

  // Becomes the absolute path of an open file. False if it has none.
  bool SetToPathOf(int descriptor);
  // Becomes the absolute form of `path`, with every link but its last part followed. It need not
  // exist. A path in the mirror becomes the one that it stands for.
  bool SetToResolved(int folder, std::string_view path);

 private:
  PathBuffer buffer_;
  size_t size_ = 0;
};

class RawFile {
 public:
  RawFile() = default;
  RawFile(int folder, const char* path, int flags, mode_t mode = 0600);
  RawFile(const RawFile&) = delete;
  RawFile& operator=(const RawFile&) = delete;
  ~RawFile();

  // Becomes a new file that lies in memory. It must not be open yet.
  void MakeInMemory();

  int get() const { return descriptor_; }
  explicit operator bool() const { return descriptor_ >= 0; }
  bool Write(std::string_view data) const;
  // Returns what it put into `buffer`.
  std::string_view Read(int64_t offset, PathBuffer& buffer) const;

 private:
  int descriptor_ = -1;
};

bool RawStat(int folder, const char* path, struct stat& info, int flags = 0);
// Makes `path` and its parents, or with `parents_only` just those.
void RawMakeFolders(std::string_view path, bool parents_only);

// The last part of a path, whatever slashes follow it, and all that comes before that part.
std::string_view LastPart(std::string_view path);
std::string_view BeforeLastPart(std::string_view path);

// At most `size` characters. substr() would need the C++ runtime, to throw.
inline std::string_view Prefix(std::string_view text, size_t size) {
  if (size < text.size()) text.remove_suffix(text.size() - size);
  return text;
}

inline int64_t Nanoseconds(const timespec& time) {
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}
// The time on the clock that stamps files.
int64_t FileClockNow();

}  // namespace trainshed::tracer
