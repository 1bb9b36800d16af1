#pragma once

#include <memory>
#include <optional>
#include <set>
#include <shared_mutex>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "base/digest.h"
#include "base/file.h"
#include "trainshed/v1/blob_service.pb.h"

namespace trainshed::server {

struct BlobId {
  std::string owner;
  // Must satisfy IsDigest.
  std::string digest;

  bool operator==(const BlobId&) const = default;
  template <typename H>
  friend H AbslHashValue(H hash, const BlobId& id) {
    return H::combine(std::move(hash), id.owner, id.digest);
  }
};

// Files named by their content, apart for each owner. A file's modification time is when it was
// last written or asked about. Thread-safe.
class BlobStore {
 public:
  // Writes one blob. Destroying it before Finish keeps what has arrived, for a later writer.
  class Writer {
   public:
    absl::Status Write(std::string_view data);
    // DATA_LOSS, and the content is dropped, unless it has the digest.
    absl::Status Finish() &&;

    Bytes size() const { return size_; }

   private:
    friend class BlobStore;

    Writer(Path path, Fd file) : path_(std::move(path)), file_(std::move(file)) {}

    Path path_;
    Fd file_;
    Hasher hasher_;
    Bytes size_ = 0;
  };

  explicit BlobStore(Path root) : root_(std::move(root)) {}

  // Nothing if the blob is whole. Otherwise how much of it has arrived.
  std::optional<Bytes> FindMissing(const BlobId& id) const;
  // ABORTED if another writer has the blob, or `offset` is neither 0 nor what has arrived.
  absl::StatusOr<Writer> StartWriting(const BlobId& id, Bytes offset) const;
  // Stores content that the server has made itself, and returns its digest.
  absl::StatusOr<std::string> Put(const std::string& owner, std::string_view content) const;
  // Stores many small blobs, whose syncs it shares.
  absl::Status PutAll(const std::string& owner,
                      const std::vector<std::string_view>& contents) const;

  absl::StatusOr<Fd> Open(const BlobId& id) const;
  // Where a whole blob lies, for another process to read.
  Path FileOf(const BlobId& id) const;

  absl::StatusOr<v1::Manifest> ReadManifest(const BlobId& id) const;
  // The same, but FAILED_PRECONDITION unless every file that it lists is here, with its size.
  absl::StatusOr<v1::Manifest> ReadWholeManifest(const BlobId& id) const;

  // Keeps sweeps away. Hold it from checking that blobs exist until a record refers to them.
  [[nodiscard]] std::shared_lock<std::shared_mutex> Pin() const {
    return std::shared_lock(sweeping_);
  }

  // When the unused blobs of an owner go. They may be the start of a long upload, so a recent one
  // among them protects the others for a while.
  struct Expiry {
    // All go if all were last touched before this.
    absl::Time all;
    // Each goes if it was last touched before this.
    absl::Time each;
  };
  using BlobSet = absl::flat_hash_set<BlobId>;
  // Blobs of removed jobs, which go at once unless they were touched after their time.
  using Releases = absl::flat_hash_map<BlobId, absl::Time>;

  // Removes the blobs that are not in use, and have expired or been released. Only the releases of
  // those in use stay in `released`. Removes nothing if `find_in_use` fails.
  absl::Status Sweep(absl::FunctionRef<absl::StatusOr<BlobSet>()> find_in_use, Expiry expiry,
                     Releases& released) const;

 private:
  absl::Status SweepOwner(const std::string& owner, const BlobSet& in_use, Expiry expiry,
                          const Releases& released) const;
  // Whether the file is there.
  bool Touch(const Path& path) const;
  // When the file was last touched, if it is still there.
  absl::StatusOr<std::optional<absl::Time>> RemoveIfOlder(const Path& path, absl::Time limit) const;

  Path root_;
  mutable std::shared_mutex sweeping_;
  // Keeps a touch from falling between a sweep's look at a file and its removal.
  mutable absl::Mutex removing_;
};

}  // namespace trainshed::server
