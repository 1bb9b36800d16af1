#pragma once

#include <sys/stat.h>

#include <optional>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/file.h"

namespace trainshed {

// INVALID_ARGUMENT unless `path` is relative and has no empty, "." or ".." part.
absl::Status CheckRelativePath(std::string_view path);

// Whether a link at the relative `path` leads inside the folder, whatever other such links the
// folder holds. That is so when all the target's ".." parts come first and stop short of the top.
bool LinkStaysInside(std::string_view path, std::string_view target);

// Writes below one folder and nowhere else: paths are checked, and no link below the folder is
// followed. Missing parents are made, and modes follow the umask.
class Folder {
 public:
  // Makes the folder if it is missing.
  static absl::StatusOr<Folder> Open(const Path& root);
  static absl::StatusOr<Folder> OpenExisting(const Path& root);

  const Path& root() const { return root_; }

  absl::Status MakeFolder(std::string_view path) const;
  // Replaces any file or link at `path`. The target is the caller's to check.
  absl::Status MakeLink(std::string_view path, const std::string& target) const;
  // Replaces any file or link at `path` with what `fill` writes. After an error the old one stands.
  absl::Status MakeFile(std::string_view path, mode_t mode,
                        absl::FunctionRef<absl::Status(const Fd&)> fill) const;

  // Opens what is at `path`, through no link.
  absl::StatusOr<Fd> OpenBelow(std::string_view path, int flags) const;
  // Nothing if it is missing, or below a link. A link itself is not followed.
  std::optional<struct stat> Inspect(std::string_view path) const;

 private:
  Folder(Path root, Fd fd) : root_(std::move(root)), fd_(std::move(fd)) {}

  absl::StatusOr<Fd> Descend(const Path& relative, bool make = true) const;
  // Has `create` make an entry under a temporary name, then moves it to `path`.
  absl::Status Place(std::string_view path,
                     absl::FunctionRef<absl::Status(int parent, const char* name)> create) const;

  Path root_;
  Fd fd_;
};

}  // namespace trainshed
