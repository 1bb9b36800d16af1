#include "worker/tracer/preload/paths.h"

#include <linux/memfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <ctime>

#include "worker/tracer/preload/table.h"

namespace trainshed::tracer {

Text& Text::Add(std::string_view text) {
  const size_t size = std::min(text.size(), buffer_.size() - 1 - size_);
  std::memmove(&buffer_[size_], text.data(), size);
  Cut(size_ + size);
  return *this;
}

Text& Text::AddNumber(int64_t number) {
  if (number >= 10) AddNumber(number / 10);
  const auto digit = static_cast<char>('0' + number % 10);
  return Add({&digit, 1});
}

void Text::Cut(size_t size) {
  size_ = size;
  buffer_[size_] = '\0';
}

bool Text::SetToPathOf(int descriptor) {
  Cut(0);
  Add("/proc/thread-self/fd/").AddNumber(descriptor);
  // The kernel has taken its copy of the name before it writes over it.
  const int64_t size = syscall(SYS_readlink, c_str(), buffer_.data(), buffer_.size() - 1);
  Cut(std::max<int64_t>(size, 0));
  const std::string_view mirror = Table()->mirror.data();
  if (view().starts_with(mirror) && buffer_[mirror.size()] == '/') {
    const std::string_view rest(&buffer_[mirror.size()], size_ - mirror.size());
    std::memmove(buffer_.data(), rest.data(), rest.size());
    Cut(rest.size());
  }
  return buffer_[0] == '/';
}

bool Text::SetToResolved(int folder, std::string_view path) {
  // The longest start of the path that is a folder. A submitted one may have gone since.
  std::string_view start = BeforeLastPart(path);
  while (true) {
    Cut(0);
    const RawFile opened(folder, Add(start.empty() ? "." : start).c_str(), O_PATH | O_DIRECTORY);
    if (opened) {
      if (!SetToPathOf(opened.get())) return false;
      break;
    }
    if (LastPart(start).empty()) return false;
    start = BeforeLastPart(start);
  }
  if (size_ == 1) Cut(0);
  for (path.remove_prefix(start.size()); !path.empty();) {
    const std::string_view part = Prefix(path, path.find('/'));
    path.remove_prefix(std::min(part.size() + 1, path.size()));
    if (part == "..") {
      Cut(std::max<size_t>(BeforeLastPart(view()).size(), 1) - 1);
    } else if (!part.empty() && part != ".") {
      Add("/").Add(part);
    }
  }
  return true;
}

RawFile::RawFile(int folder, const char* path, int flags, mode_t mode)
    : descriptor_(static_cast<int>(syscall(SYS_openat, folder, path, flags | O_CLOEXEC, mode))) {}

RawFile::~RawFile() {
  const int saved = errno;
  if (descriptor_ >= 0) syscall(SYS_close, descriptor_);
  errno = saved;
}

void RawFile::MakeInMemory() {
  descriptor_ = static_cast<int>(syscall(SYS_memfd_create, "trainshed", MFD_CLOEXEC));
}

bool RawFile::Write(std::string_view data) const {
  while (descriptor_ >= 0 && !data.empty()) {
    const int64_t written = syscall(SYS_write, descriptor_, data.data(), data.size());
    if (written < 0 && errno != EINTR) return false;
    data.remove_prefix(std::max<int64_t>(written, 0));
  }
  return descriptor_ >= 0;
}

std::string_view RawFile::Read(int64_t offset, PathBuffer& buffer) const {
  const int64_t size = syscall(SYS_pread64, descriptor_, buffer.data(), buffer.size(), offset);
  return {buffer.data(), static_cast<size_t>(std::max<int64_t>(size, 0))};
}

bool RawStat(int folder, const char* path, struct stat& info, int flags) {
  return syscall(SYS_newfstatat, folder, path, &info, flags) == 0;
}

void RawMakeFolders(std::string_view path, bool parents_only) {
  Text parent;
  for (size_t end = 1; end <= path.size(); ++end) {
    if (end == path.size() ? parents_only : path[end] != '/') continue;
    parent.Cut(0);
    syscall(SYS_mkdirat, AT_FDCWD, parent.Add(Prefix(path, end)).c_str(), 0700);
  }
}

std::string_view LastPart(std::string_view path) {
  while (path.ends_with('/')) path.remove_suffix(1);
  path.remove_prefix(path.rfind('/') + 1);
  return path;
}

std::string_view BeforeLastPart(std::string_view path) {
  return Prefix(path, static_cast<size_t>(LastPart(path).begin() - path.begin()));
}

int64_t FileClockNow() {
  timespec now{};
  clock_gettime(CLOCK_REALTIME_COARSE, &now);
  return Nanoseconds(now);
}

}  // namespace trainshed::tracer
