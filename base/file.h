// Files and descriptors. Every descriptor is close-on-exec, and every error names its path. A full
// disk is RESOURCE_EXHAUSTED.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/units.h"

namespace trainshed {

using Path = std::filesystem::path;

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept;
  ~Fd() { Close(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  void Close();

 private:
  int fd_ = -1;
};

struct Pipe {
  Fd reader;
  Fd writer;
};

// The error in errno, as "cannot ACTION PATH: reason".
absl::Status ErrnoError(std::string_view action, const Path& path = {});

absl::StatusOr<Pipe> MakePipe();
absl::StatusOr<Fd> OpenFile(const Path& path, int flags, mode_t mode = 0600);
absl::StatusOr<Bytes> FileSize(const Fd& file);
bool Exists(const Path& path);

// Reads to the end, so it suits files under /proc too.
absl::StatusOr<std::string> ReadFile(const Path& path);
absl::StatusOr<std::string> ReadAll(const Fd& file);
// Returns fewer than `size` bytes only at the end of the file.
absl::StatusOr<std::string> ReadAt(const Fd& file, Bytes offset, Bytes size);

// Waits for room if `fd` does not block. After an error, part of `data` may have been written.
absl::Status WriteAll(int fd, std::string_view data);
absl::Status WriteAt(const Fd& file, Bytes offset, std::string_view data);
absl::Status WriteFile(const Path& path, std::string_view data);
// Readers see the old content or the new, and the new survives a loss of power.
absl::Status ReplaceFile(const Path& path, std::string_view data);
// Syncs a file, or the list of names in a folder.
absl::Status Sync(const Path& path);
// The same for many files, which then share most of the waiting.
absl::Status SyncAll(const std::vector<Path>& files);

// Makes the folder and its missing parents, with `mode` less the umask.
absl::Status MakeFolders(const Path& path, mode_t mode = 0700);
// The names in a folder, sorted.
absl::StatusOr<std::vector<std::string>> ListFolder(const Path& path);
// Removes a tree, read-only folders included, following no link. A missing one is no error.
absl::Status RemoveTree(const Path& path);

// Closes every descriptor from `first` up. Safe between fork and exec.
void CloseDescriptorsFrom(int first);

}  // namespace trainshed
