#include "base/rpc/manifest.h"

#include <fcntl.h>

#include <algorithm>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/digest.h"
#include "base/file_copy.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed {
namespace {

absl::Status BadEntry(const v1::ManifestEntry& entry, std::string_view problem) {
  return absl::InvalidArgumentError(
      absl::StrCat("the manifest's '", Printable(entry.path()), "' ", problem));
}

absl::Status CheckEntry(const v1::ManifestEntry& entry) {
  RETURN_IF_ERROR(CheckRelativePath(entry.path()));
  if (entry.size_bytes() < 0 || entry.size_bytes() > GiB(1 << 14)) {
    return BadEntry(entry, "has an impossible size");
  }
  if (entry.has_link_target()) {
    if (LinkStaysInside(entry.path(), entry.link_target())) return absl::OkStatus();
    return BadEntry(entry, "is a link that could leave its folder");
  }
  if (entry.has_directory() || IsDigest(entry.digest())) return absl::OkStatus();
  return BadEntry(entry, "has no valid digest");
}

}  // namespace

void WalkFolder(const Path& root,
                absl::FunctionRef<bool(const std::string&, const struct stat&)> visit,
                absl::FunctionRef<void(const std::string&, const absl::Status&)> unreadable) {
  const auto walk = [&](const auto& self, const std::string& folder) -> void {
    const absl::StatusOr<std::vector<std::string>> names = ListFolder(root / folder);
    if (!names.ok()) return unreadable(folder, names.status());
    for (const std::string& name : *names) {
      const std::string path = folder.empty() ? name : absl::StrCat(folder, "/", name);
      struct stat info{};
      if (lstat((root / path).c_str(), &info) != 0) {
        unreadable(path, ErrnoError("inspect", root / path));
      } else if (visit(path, info) && S_ISDIR(info.st_mode)) {
        self(self, path);
      }
    }
  };
  walk(walk, "");
}

absl::StatusOr<v1::ManifestEntry> OutlineEntry(const Path& root, const std::string& path) {
  const Path full = root / path;
  struct stat info{};
  if (lstat(full.c_str(), &info) != 0) return ErrnoError("inspect", full);
  v1::ManifestEntry entry;
  entry.set_path(path);
  if (S_ISDIR(info.st_mode)) {
    entry.set_directory(true);
  } else if (S_ISLNK(info.st_mode)) {
    std::error_code ignored;
    const Path target = std::filesystem::read_symlink(full, ignored);
    entry.set_link_target(
        (target.is_absolute() ? target.lexically_relative(full.parent_path()) : target).native());
    if (!LinkStaysInside(path, entry.link_target())) {
      return absl::FailedPreconditionError(absl::StrCat(
          "it is a link to ", Printable(target.native()), ", which could leave the folder"));
    }
  } else if (S_ISREG(info.st_mode)) {
    RETURN_IF_ERROR(OpenFile(full, O_RDONLY | O_NOFOLLOW | O_NONBLOCK).status());
    entry.set_digest("");
    entry.set_size_bytes(info.st_size);
    entry.set_executable((info.st_mode & S_IXUSR) != 0);
    entry.set_modify_time_ns(Nanoseconds(info.st_mtim));
  } else {
    return absl::FailedPreconditionError("it is not a file, a folder or a link");
  }
  return entry;
}

absl::StatusOr<v1::ManifestEntry> DescribeEntry(const Path& root, const std::string& path) {
  ASSIGN_OR_RETURN(v1::ManifestEntry entry, OutlineEntry(root, path));
  if (!entry.has_digest()) return entry;
  ASSIGN_OR_RETURN(const Fd file, OpenFile(root / path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK));
  Hasher hasher;
  ASSIGN_OR_RETURN(const Bytes size, hasher.AddFile(file));
  entry.set_digest(std::move(hasher).Finish());
  entry.set_size_bytes(size);
  return entry;
}

void DateFolders(const Folder& root, const std::vector<const v1::ManifestEntry*>& entries) {
  std::map<std::string_view, int64_t> times;
  for (const v1::ManifestEntry* entry : entries) {
    const std::string_view path = entry->path();
    for (size_t at = path.find('/'); at != std::string_view::npos; at = path.find('/', at + 1)) {
      int64_t& newest = times[path.substr(0, at)];
      newest = std::max(newest, entry->modify_time_ns());
    }
  }
  for (const auto& [path, time] : times) {
    const absl::StatusOr<Fd> folder = root.OpenBelow(path, O_RDONLY | O_DIRECTORY);
    if (folder.ok() && time != 0) SetModifyTime(*folder, time).IgnoreError();
  }
}

void SortManifest(v1::Manifest& manifest) {
  auto& entries = *manifest.mutable_entries();
  std::sort(entries.pointer_begin(), entries.pointer_end(),
            [](const auto* a, const auto* b) { return a->path() < b->path(); });
}

absl::StatusOr<v1::Manifest> ParseManifest(std::string_view bytes) {
  v1::Manifest manifest;
  if (!manifest.ParseFromString(bytes)) return absl::InvalidArgumentError("it is not a manifest");
  if (manifest.entries_size() > kMaxManifestEntries) {
    return absl::InvalidArgumentError(absl::StrCat("the manifest has ", manifest.entries_size(),
                                                   " entries; the limit is ", kMaxManifestEntries));
  }
  absl::flat_hash_set<std::string_view> leaves;
  std::string_view previous;
  for (const v1::ManifestEntry& entry : manifest.entries()) {
    RETURN_IF_ERROR(CheckEntry(entry));
    const std::string_view path = entry.path();
    if (path <= previous) return BadEntry(entry, "is repeated or out of order");
    for (size_t at = path.find('/'); at != std::string_view::npos; at = path.find('/', at + 1)) {
      if (leaves.contains(path.substr(0, at))) return BadEntry(entry, "is below a file or a link");
    }
    if (!entry.has_directory()) leaves.insert(path);
    previous = path;
  }
  return manifest;
}

Bytes TotalSize(const v1::Manifest& manifest) {
  Bytes total = 0;
  for (const v1::ManifestEntry& entry : manifest.entries()) total += entry.size_bytes();
  return total;
}

}  // namespace trainshed
