// Describes a folder's content as a trainshed.v1.Manifest.
#pragma once

#include <sys/stat.h>

#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/folder.h"
#include "trainshed/v1/blob_service.pb.h"

namespace trainshed {

inline constexpr int kMaxManifestEntries = 200'000;
inline constexpr Bytes kMaxManifestSize = MiB(128);
// The limits of one WriteBlobs or ReadBlobs call.
inline constexpr int kMaxBatchBlobs = 500;
inline constexpr Bytes kMaxBatchSize = MiB(3);

// Calls `visit` for everything below `root`, in sorted order, with its relative path and what
// lstat() says. A folder is entered if `visit` returns true. What cannot be listed goes to
// `unreadable`.
void WalkFolder(const Path& root,
                absl::FunctionRef<bool(const std::string& path, const struct stat&)> visit,
                absl::FunctionRef<void(const std::string& path, const absl::Status&)> unreadable);

// The entry for `root`/`path`, with an empty digest if it is a file. The error says why a manifest
// cannot hold it: it is unreadable, a socket or the like, or a link that leaves `root`. An absolute
// link to something below `root` becomes a relative one.
absl::StatusOr<v1::ManifestEntry> OutlineEntry(const Path& root, const std::string& path);
// The same with the file's digest.
absl::StatusOr<v1::ManifestEntry> DescribeEntry(const Path& root, const std::string& path);

// Gives each folder that holds one of `entries` the time of the newest file below it, since scripts
// pick their latest checkpoint by a folder's time too.
void DateFolders(const Folder& root, const std::vector<const v1::ManifestEntry*>& entries);

void SortManifest(v1::Manifest& manifest);

// INVALID_ARGUMENT unless the manifest keeps every rule in blob_service.proto.
absl::StatusOr<v1::Manifest> ParseManifest(std::string_view bytes);

Bytes TotalSize(const v1::Manifest& manifest);

}  // namespace trainshed
