#include "server/store/blob_store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <mutex>
#include <set>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/rpc/manifest.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

Path PartialOf(const Path& blob) { return blob.native() + ".part"; }

std::optional<struct stat> Inspect(const Path& path) {
  struct stat info{};
  return stat(path.c_str(), &info) == 0 ? std::optional(info) : std::nullopt;
}

absl::Status MakeOwnersFolder(const Path& folder) {
  if (Exists(folder)) return absl::OkStatus();
  RETURN_IF_ERROR(MakeFolders(folder));
  return Sync(folder.parent_path());
}

}  // namespace

absl::Status BlobStore::Writer::Write(std::string_view data) {
  RETURN_IF_ERROR(WriteAt(file_, size_, data));
  hasher_.Add(data);
  size_ += std::ssize(data);
  return absl::OkStatus();
}

absl::Status BlobStore::Writer::Finish() && {
  const Path partial = PartialOf(path_);
  if (std::move(hasher_).Finish() != path_.filename().native()) {
    unlink(partial.c_str());
    return absl::DataLossError("the content does not have the digest that was given for it");
  }
  if (fdatasync(file_.get()) != 0) return ErrnoError("sync", partial);
  if (rename(partial.c_str(), path_.c_str()) != 0) return ErrnoError("rename", partial);
  return Sync(path_.parent_path());
}

std::optional<Bytes> BlobStore::FindMissing(const BlobId& id) const {
  const Path path = FileOf(id);
  if (Touch(path)) return std::nullopt;
  if (!Touch(PartialOf(path))) return 0;
  const std::optional<struct stat> partial = Inspect(PartialOf(path));
  return partial ? partial->st_size : 0;
}

absl::StatusOr<BlobStore::Writer> BlobStore::StartWriting(const BlobId& id, Bytes offset) const {
  const Path path = FileOf(id);
  RETURN_IF_ERROR(MakeOwnersFolder(path.parent_path()));
  const Path partial = PartialOf(path);
  ASSIGN_OR_RETURN(Fd file, OpenFile(partial, O_RDWR | O_CREAT));
  // The writer before may have renamed or removed the file between the open and the lock.
  struct stat opened{};
  const bool locked = flock(file.get(), LOCK_EX | LOCK_NB) == 0 && fstat(file.get(), &opened) == 0;
  const std::optional<struct stat> named = Inspect(partial);
  if (!locked || !named || named->st_ino != opened.st_ino) {
    return absl::AbortedError("another write of this blob is under way");
  }
  if (offset == 0 && ftruncate(file.get(), 0) != 0) return ErrnoError("empty", partial);
  Writer writer(path, std::move(file));
  ASSIGN_OR_RETURN(writer.size_, writer.hasher_.AddFile(writer.file_));
  if (writer.size_ != offset) {
    return absl::AbortedError(absl::StrCat("the write must start at offset ", writer.size_));
  }
  return writer;
}

absl::StatusOr<std::string> BlobStore::Put(const std::string& owner,
                                           std::string_view content) const {
  const BlobId id{owner, Digest(content)};
  while (FindMissing(id)) {
    absl::StatusOr<Writer> writer = StartWriting(id, 0);
    if (absl::IsAborted(writer.status())) {
      absl::SleepFor(absl::Milliseconds(1));  // Another submit brings the same content.
      continue;
    }
    RETURN_IF_ERROR(writer.status());
    RETURN_IF_ERROR(writer->Write(content));
    RETURN_IF_ERROR(std::move(*writer).Finish());
  }
  return id.digest;
}

absl::Status BlobStore::PutAll(const std::string& owner,
                               const std::vector<std::string_view>& contents) const {
  const Path folder = FileOf({owner, "any"}).parent_path();
  RETURN_IF_ERROR(MakeOwnersFolder(folder));
  // Under names of their own, so that no other writer of the same content is in the way.
  const std::string suffix = "." + RandomToken();
  std::vector<Path> written;
  const absl::Cleanup remove_unplaced = [&] {
    for (const Path& path : written) unlink(path.c_str());
  };
  std::set<std::string> seen;
  for (const std::string_view content : contents) {
    const std::string digest = Digest(content);
    if (!seen.insert(digest).second || Touch(folder / digest)) continue;
    RETURN_IF_ERROR(WriteFile(written.emplace_back(folder / (digest + suffix)), content));
  }
  RETURN_IF_ERROR(SyncAll(written));
  for (; !written.empty(); written.pop_back()) {
    const Path& path = written.back();
    if (rename(path.c_str(), (folder / path.stem()).c_str()) != 0)
      return ErrnoError("rename", path);
  }
  return Sync(folder);
}

absl::StatusOr<Fd> BlobStore::Open(const BlobId& id) const {
  absl::StatusOr<Fd> file = OpenFile(FileOf(id), O_RDONLY);
  if (absl::IsNotFound(file.status())) return absl::NotFoundError("there is no blob " + id.digest);
  return file;
}

absl::StatusOr<v1::Manifest> BlobStore::ReadManifest(const BlobId& id) const {
  ASSIGN_OR_RETURN(const Fd file, Open(id));
  ASSIGN_OR_RETURN(const Bytes size, FileSize(file));
  if (size > kMaxManifestSize) return absl::InvalidArgumentError("the manifest is too large");
  ASSIGN_OR_RETURN(const std::string bytes, ReadAll(file));
  return ParseManifest(bytes);
}

absl::StatusOr<v1::Manifest> BlobStore::ReadWholeManifest(const BlobId& id) const {
  if (FindMissing(id)) {
    return absl::FailedPreconditionError("the manifest " + id.digest + " has not been sent");
  }
  ASSIGN_OR_RETURN(v1::Manifest manifest, ReadManifest(id));
  for (const v1::ManifestEntry& entry : manifest.entries()) {
    if (!entry.has_digest()) continue;
    const std::optional<struct stat> info = Inspect(FileOf({id.owner, entry.digest()}));
    if (!info || info->st_size != entry.size_bytes()) {
      return absl::FailedPreconditionError(
          absl::StrCat("the content of '", Printable(entry.path()), "' ",
                       info ? "does not have the size in the manifest" : "has not been sent"));
    }
  }
  return manifest;
}

absl::Status BlobStore::Sweep(absl::FunctionRef<absl::StatusOr<BlobSet>()> find_in_use,
                              Expiry expiry, Releases& released) const {
  ASSIGN_OR_RETURN(const std::vector<std::string> folders, ListFolder(root_));
  const std::unique_lock lock(sweeping_);
  ASSIGN_OR_RETURN(const BlobSet in_use, find_in_use());
  for (const std::string& folder : folders) {
    std::string owner;
    if (!absl::HexStringToBytes(folder, &owner)) continue;
    RETURN_IF_ERROR(SweepOwner(owner, in_use, expiry, released));
  }
  absl::erase_if(released, [&](const auto& release) { return !in_use.contains(release.first); });
  return absl::OkStatus();
}

absl::Status BlobStore::SweepOwner(const std::string& owner, const BlobSet& in_use, Expiry expiry,
                                   const Releases& released) const {
  ASSIGN_OR_RETURN(const std::vector<std::string> names,
                   ListFolder(root_ / absl::BytesToHexString(owner)));
  std::vector<Path> spared;
  absl::Time newest = absl::InfinitePast();
  for (const std::string& name : names) {
    const BlobId id{owner, name};
    if (in_use.contains(id)) continue;
    const auto own = released.find(id);
    const absl::Time limit =
        own == released.end() ? expiry.each : std::max(expiry.each, own->second);
    ASSIGN_OR_RETURN(const std::optional<absl::Time> touched, RemoveIfOlder(FileOf(id), limit));
    if (!touched) continue;
    spared.push_back(FileOf(id));
    newest = std::max(newest, *touched);
  }
  if (newest >= expiry.all) return absl::OkStatus();
  for (const Path& path : spared) RETURN_IF_ERROR(RemoveIfOlder(path, expiry.all).status());
  return absl::OkStatus();
}

bool BlobStore::Touch(const Path& path) const {
  const absl::ReaderMutexLock lock(removing_);
  // The kernel's own "now" for files is up to a tick behind the times in jobs' records.
  const timespec now = absl::ToTimespec(absl::Now());
  const std::array times = {now, now};
  return utimensat(AT_FDCWD, path.c_str(), times.data(), 0) == 0 ||
         // Only its owner may choose a file's time, and a network volume may name another.
         (errno == EPERM && utimensat(AT_FDCWD, path.c_str(), nullptr, 0) == 0);
}

absl::StatusOr<std::optional<absl::Time>> BlobStore::RemoveIfOlder(const Path& path,
                                                                   absl::Time limit) const {
  const absl::MutexLock lock(removing_);
  const std::optional<struct stat> info = Inspect(path);
  if (!info) return std::nullopt;
  const absl::Time touched = absl::TimeFromTimespec(info->st_mtim);
  if (touched >= limit) return touched;
  RETURN_IF_ERROR(RemoveTree(path));
  return std::nullopt;
}

Path BlobStore::FileOf(const BlobId& id) const {
  return root_ / absl::BytesToHexString(id.owner) / id.digest;
}

}  // namespace trainshed::server
