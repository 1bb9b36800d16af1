#include "base/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/digest.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed {
namespace {

// A file is written without a name where the file system allows, so that a killed writer leaves
// nothing. But only a name can replace another, so each path has one temporary name, and the next
// writer of the path clears what a killed one left there. A live writer holds a lock on its file.
std::string TemporaryName(const Path& path) {
  // The worker takes no ".tmp" file for progress.
  return absl::StrCat(".trainshed-", geteuid(), "-", Digest(path.filename().native()).substr(0, 16),
                      ".tmp");
}

std::string LinkTo(const Fd& file) { return absl::StrCat("/proc/self/fd/", file.get()); }

// Does nothing on a file system that has no locks.
void Lock(const Fd& file) {
  while (flock(file.get(), LOCK_EX) != 0 && errno == EINTR) continue;
}

bool IsNameOf(const Fd& file, int parent, const char* name) {
  struct stat opened{};
  struct stat named{};
  return fstat(file.get(), &opened) == 0 &&
         fstatat(parent, name, &named, AT_SYMLINK_NOFOLLOW) == 0 && opened.st_dev == named.st_dev &&
         opened.st_ino == named.st_ino;
}

// Waits for a live writer to finish with the temporary name, and removes a dead one's file.
bool Vacate(int parent, const char* name) {
  // NFS locks only what is open for writing.
  const Fd file(openat(parent, name, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  if (!file && errno == ENOENT) return true;
  if (file) {
    Lock(file);
    if (!IsNameOf(file, parent, name)) return true;
  }
  return unlinkat(parent, name, 0) == 0 || errno == ENOENT;
}

// Repeats `create`, which fails as a system call does, until it has the temporary name.
bool Occupy(int parent, const char* name, absl::FunctionRef<bool()> create) {
  while (!create()) {
    if (errno != EEXIST || !Vacate(parent, name)) return false;
  }
  return true;
}

// Locked. Empty where the file system has no such files, or they could not be named later.
Fd CreateNameless(int parent, mode_t mode) {
  Fd file(openat(parent, ".", O_RDWR | O_TMPFILE | O_CLOEXEC, mode));
  if (!file || !Exists(LinkTo(file))) return {};
  Lock(file);
  return file;
}

// Locked. Empty after an error, which is in errno.
Fd CreateNamed(int parent, const char* name, mode_t mode) {
  while (true) {
    Fd file;
    const auto create = [&] {
      file = Fd(openat(parent, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode));
      return static_cast<bool>(file);
    };
    if (!Occupy(parent, name, create)) return {};
    Lock(file);
    // Until now, another writer could take it for a dead one's.
    if (IsNameOf(file, parent, name)) return file;
  }
}

// Has an error name `path`, and not the file that was to become it.
absl::Status Blame(const Path& path, const Fd& file, absl::Status status) {
  std::error_code unknown;
  const std::string own = Printable(std::filesystem::read_symlink(LinkTo(file), unknown).native());
  if (unknown || !absl::StrContains(status.message(), own)) return status;
  return {status.code(), absl::StrReplaceAll(status.message(), {{own, Printable(path.native())}})};
}

}  // namespace

absl::Status CheckRelativePath(std::string_view path) {
  for (const std::string_view part : absl::StrSplit(path, '/')) {
    if (part.empty() || part == "." || part == ".." || absl::StrContains(part, '\0')) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the path '", Printable(path), "' could leave its folder: it must be relative, ",
          "with no empty, '.' or '..' part"));
    }
  }
  return absl::OkStatus();
}

bool LinkStaysInside(std::string_view path, std::string_view target) {
  if (target.empty() || target.front() == '/' || absl::StrContains(target, '\0')) return false;
  auto depth = std::ranges::count(path, '/');
  bool descended = false;
  for (const std::string_view part : absl::StrSplit(target, '/', absl::SkipEmpty())) {
    if (part == "..") {
      if (descended || --depth < 0) return false;
    } else if (part != ".") {
      descended = true;
    }
  }
  return true;
}

absl::StatusOr<Folder> Folder::Open(const Path& root) {
  RETURN_IF_ERROR(MakeFolders(root, 0777));
  return OpenExisting(root);
}

absl::StatusOr<Folder> Folder::OpenExisting(const Path& root) {
  ASSIGN_OR_RETURN(Fd fd, OpenFile(root, O_PATH | O_DIRECTORY));
  return Folder(root, std::move(fd));
}

absl::Status Folder::MakeFolder(std::string_view path) const {
  RETURN_IF_ERROR(CheckRelativePath(path));
  return Descend(path).status();
}

absl::Status Folder::MakeLink(std::string_view path, const std::string& target) const {
  return Place(path, [&](int parent, const char* name) {
    return Occupy(parent, name, [&] { return symlinkat(target.c_str(), parent, name) == 0; })
               ? absl::OkStatus()
               : ErrnoError("create", root_ / path);
  });
}

absl::Status Folder::MakeFile(std::string_view path, mode_t mode,
                              absl::FunctionRef<absl::Status(const Fd&)> fill) const {
  Fd file;  // Its lock must last until it is in place.
  return Place(path, [&](int parent, const char* name) {
    file = CreateNameless(parent, mode);
    const bool nameless = static_cast<bool>(file);
    if (!nameless) file = CreateNamed(parent, name, mode);
    if (!file) return ErrnoError("create", root_ / path);
    if (absl::Status status = fill(file); !status.ok()) {
      status = Blame(root_ / path, file, std::move(status));
      if (!nameless) unlinkat(parent, name, 0);
      return status;
    }
    const std::string link = LinkTo(file);
    const auto give_name = [&] {
      return linkat(AT_FDCWD, link.c_str(), parent, name, AT_SYMLINK_FOLLOW) == 0;
    };
    return !nameless || Occupy(parent, name, give_name) ? absl::OkStatus()
                                                        : ErrnoError("create", root_ / path);
  });
}

absl::StatusOr<Fd> Folder::OpenBelow(std::string_view path, int flags) const {
  RETURN_IF_ERROR(CheckRelativePath(path));
  const Path relative(path);
  ASSIGN_OR_RETURN(const Fd parent, Descend(relative.parent_path(), /*make=*/false));
  Fd file(openat(parent.get(), relative.filename().c_str(), flags | O_NOFOLLOW | O_CLOEXEC));
  if (!file) return ErrnoError("open", root_ / relative);
  return file;
}

std::optional<struct stat> Folder::Inspect(std::string_view path) const {
  const absl::StatusOr<Fd> file = OpenBelow(path, O_PATH);
  struct stat info{};
  return file.ok() && fstat(file->get(), &info) == 0 ? std::optional(info) : std::nullopt;
}

absl::StatusOr<Fd> Folder::Descend(const Path& relative, bool make) const {
  constexpr int kFlags = O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
  Fd current(openat(fd_.get(), ".", kFlags));
  if (!current) return ErrnoError("open", root_);
  Path reached = root_;
  for (const Path& part : relative) {
    reached /= part;
    if (make && mkdirat(current.get(), part.c_str(), 0777) != 0 && errno != EEXIST) {
      return ErrnoError("make the folder", reached);
    }
    Fd next(openat(current.get(), part.c_str(), kFlags));
    if (!next && errno == ENOTDIR) {
      return absl::FailedPreconditionError(absl::StrCat("cannot ", make ? "write" : "read",
                                                        " below ", Printable(reached.native()),
                                                        ": it is a link or a file"));
    }
    if (!next) return ErrnoError("open", reached);
    current = std::move(next);
  }
  return current;
}

absl::Status Folder::Place(std::string_view path,
                           absl::FunctionRef<absl::Status(int, const char*)> create) const {
  RETURN_IF_ERROR(CheckRelativePath(path));
  const Path relative(path);
  ASSIGN_OR_RETURN(const Fd parent, Descend(relative.parent_path()));
  const std::string temporary = TemporaryName(relative);
  RETURN_IF_ERROR(create(parent.get(), temporary.c_str()));
  if (renameat(parent.get(), temporary.c_str(), parent.get(), relative.filename().c_str()) == 0) {
    return absl::OkStatus();
  }
  absl::Status status = ErrnoError("replace", root_ / relative);
  unlinkat(parent.get(), temporary.c_str(), 0);
  return status;
}

}  // namespace trainshed
