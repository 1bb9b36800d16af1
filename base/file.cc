#include "base/file.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed {
namespace {

absl::Status DescriptorError(std::string_view action, int fd) {
  const int saved = errno;
  std::error_code ignored;
  const Path path = std::filesystem::read_symlink(absl::StrCat("/proc/self/fd/", fd), ignored);
  errno = saved;
  return ErrnoError(action, path);
}

// By descriptors, so that a folder which is swapped for a link meanwhile leads nowhere. `path` is
// for messages. Someone else may be removing the tree too.
absl::Status RemoveAt(int parent, const char* name, const Path& path) {
  const auto failure = [&] {
    return errno == ENOENT ? absl::OkStatus() : ErrnoError("remove", path);
  };
  if (unlinkat(parent, name, 0) == 0) return absl::OkStatus();
  if (errno != EISDIR) return failure();
  if (path.native().size() > PATH_MAX) {  // This bounds the recursion.
    errno = ENAMETOOLONG;
    return failure();
  }
  const Fd folder(openat(parent, name, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (!folder) return failure();
  const Path opened = absl::StrCat("/proc/self/fd/", folder.get());
  chmod(opened.c_str(), 0700);
  // If it cannot be listed, removing it fails below.
  for (const std::string& child : ListFolder(opened).value_or(std::vector<std::string>())) {
    RETURN_IF_ERROR(RemoveAt(folder.get(), child.c_str(), path.native() + "/" + child));
  }
  return unlinkat(parent, name, AT_REMOVEDIR) == 0 ? absl::OkStatus() : failure();
}

}  // namespace

Fd& Fd::operator=(Fd&& other) noexcept {
  if (this != &other) {
    Close();
    fd_ = std::exchange(other.fd_, -1);
  }
  return *this;
}

void Fd::Close() {
  if (fd_ >= 0) close(std::exchange(fd_, -1));
}

absl::Status ErrnoError(std::string_view action, const Path& path) {
  const int error = errno;
  return absl::ErrnoToStatus(
      error, absl::StrCat("cannot ", action, path.empty() ? "" : " ", Printable(path.native())));
}

absl::StatusOr<Pipe> MakePipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return ErrnoError("make a pipe");
  return Pipe{Fd(ends[0]), Fd(ends[1])};
}

absl::StatusOr<Fd> OpenFile(const Path& path, int flags, mode_t mode) {
  Fd file(open(path.c_str(), flags | O_CLOEXEC, mode));
  if (!file) return ErrnoError("open", path);
  return file;
}

absl::StatusOr<Bytes> FileSize(const Fd& file) {
  struct stat info{};
  if (fstat(file.get(), &info) != 0) return DescriptorError("inspect", file.get());
  return info.st_size;
}

bool Exists(const Path& path) {
  struct stat info{};
  return lstat(path.c_str(), &info) == 0;
}

absl::StatusOr<std::string> ReadFile(const Path& path) {
  ASSIGN_OR_RETURN(const Fd file, OpenFile(path, O_RDONLY));
  return ReadAll(file);
}

absl::StatusOr<std::string> ReadAll(const Fd& file) {
  std::string content;
  std::array<char, 16384> buffer;  // NOLINT(*-member-init): filled by read.
  while (true) {
    const ssize_t count = read(file.get(), buffer.data(), buffer.size());
    if (count == 0) return content;
    if (count > 0) {
      content.append(buffer.data(), count);
    } else if (errno != EINTR) {
      return DescriptorError("read", file.get());
    }
  }
}

absl::StatusOr<std::string> ReadAt(const Fd& file, Bytes offset, Bytes size) {
  std::string content(size, '\0');
  Bytes filled = 0;
  while (filled < size) {
    const ssize_t count = pread(file.get(), &content[filled], size - filled, offset + filled);
    if (count == 0) break;
    if (count > 0) {
      filled += count;
    } else if (errno != EINTR) {
      return DescriptorError("read", file.get());
    }
  }
  content.resize(filled);
  return content;
}

absl::Status WriteAll(int fd, std::string_view data) {
  while (!data.empty()) {
    const ssize_t count = write(fd, data.data(), data.size());
    if (count >= 0) {
      data.remove_prefix(count);
    } else if (errno == EAGAIN) {
      pollfd writable{.fd = fd, .events = POLLOUT};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return DescriptorError("write", fd);
    }
  }
  return absl::OkStatus();
}

absl::Status WriteAt(const Fd& file, Bytes offset, std::string_view data) {
  while (!data.empty()) {
    const ssize_t count = pwrite(file.get(), data.data(), data.size(), offset);
    if (count >= 0) {
      data.remove_prefix(count);
      offset += count;
    } else if (errno != EINTR) {
      return DescriptorError("write", file.get());
    }
  }
  return absl::OkStatus();
}

absl::Status WriteFile(const Path& path, std::string_view data) {
  ASSIGN_OR_RETURN(const Fd file, OpenFile(path, O_WRONLY | O_CREAT | O_TRUNC));
  return WriteAll(file.get(), data);
}

absl::Status ReplaceFile(const Path& path, std::string_view data) {
  const Path temporary = path.native() + ".new";
  RETURN_IF_ERROR(WriteFile(temporary, data));
  RETURN_IF_ERROR(Sync(temporary));
  if (rename(temporary.c_str(), path.c_str()) != 0) return ErrnoError("replace", path);
  return Sync(path.has_parent_path() ? path.parent_path() : ".");
}

absl::Status Sync(const Path& path) {
  ASSIGN_OR_RETURN(const Fd file, OpenFile(path, O_RDONLY));
  return fsync(file.get()) == 0 ? absl::OkStatus() : ErrnoError("sync", path);
}

absl::Status SyncAll(const std::vector<Path>& files) {
  // Once all are being written, the first sync commits the journal for the others too.
  for (const Path& path : files) {
    ASSIGN_OR_RETURN(const Fd file, OpenFile(path, O_RDONLY));
    sync_file_range(file.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
  }
  for (const Path& path : files) RETURN_IF_ERROR(Sync(path));
  return absl::OkStatus();
}

absl::Status MakeFolders(const Path& path, mode_t mode) {
  if (mkdir(path.c_str(), mode) == 0) return absl::OkStatus();
  if (errno == ENOENT && path.has_parent_path()) {
    RETURN_IF_ERROR(MakeFolders(path.parent_path(), mode));
    if (mkdir(path.c_str(), mode) == 0) return absl::OkStatus();
  }
  if (errno == EEXIST) {
    std::error_code ignored;
    if (std::filesystem::is_directory(path, ignored)) return absl::OkStatus();
    errno = ENOTDIR;
  }
  return ErrnoError("make the folder", path);
}

absl::StatusOr<std::vector<std::string>> ListFolder(const Path& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename().native());
  }
  if (error) {
    errno = error.value();
    return ErrnoError("list", path);
  }
  std::ranges::sort(names);
  return names;
}

absl::Status RemoveTree(const Path& path) { return RemoveAt(AT_FDCWD, path.c_str(), path); }

void CloseDescriptorsFrom(int first) {
  constexpr int kCloseRange = 436;  // Linux 5.9, newer than our headers.
  if (syscall(kCloseRange, first, ~0U, 0) == 0) return;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const auto end = static_cast<int>(std::min<rlim_t>(limit.rlim_cur, 1 << 20));
  for (int fd = first; fd < end; ++fd) close(fd);
}

}  // namespace trainshed
