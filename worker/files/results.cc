#include "worker/files/results.h"

#include <fcntl.h>

#include <algorithm>
#include <set>

#include "absl/time/clock.h"
#include "base/digest.h"
#include "base/file_copy.h"
#include "base/rpc/blob_client.h"
#include "base/rpc/job_files.h"
#include "base/rpc/manifest.h"
#include "base/status_macros.h"

namespace trainshed::worker {
namespace {

// A blob has no holes, so a file with more of them is not made into one.
constexpr Bytes kLargestHoles = MiB(64);
constexpr Bytes kPiece = KiB(256);
constexpr absl::Duration kRoomInterval = absl::Milliseconds(250);
constexpr char kStoring[] = "storing its results";

// The server is away, or no longer ours: nothing else would get through either.
bool IsFatal(const absl::Status& status) {
  return IsTransient(status) || absl::IsPermissionDenied(status);
}

class Sender {
 public:
  Sender(const Workspace& workspace, const BlobClient& blobs, absl::Duration wait_for_room,
         Chore& chore)
      : workspace_(workspace), blobs_(blobs), wait_for_room_(wait_for_room), chore_(chore) {}

  absl::StatusOr<v1::Results> Send(FoundFiles found) {
    results_.mutable_left_behind()->Assign(found.missing.begin(), found.missing.end());
    chore_.Begin("reading its results");
    std::vector<v1::ManifestEntry> entries;
    std::vector<std::string> digests;
    for (auto& [entry, uploaded_digest] : found.files) {
      const bool can_store =
          std::ssize(entries) < kMaxManifestEntries && (!entry.has_digest() || Hash(entry).ok());
      if (can_store && entry.has_digest() && entry.digest() == uploaded_digest) continue;
      results_.set_file_count(results_.file_count() + (entry.has_directory() ? 0 : 1));
      results_.set_total_bytes(results_.total_bytes() + entry.size_bytes());
      if (!can_store) {
        LeaveInFolder(1);
        continue;
      }
      if (entry.has_digest()) digests.push_back(entry.digest());
      entries.push_back(std::move(entry));
    }
    RETURN_IF_ERROR(Store(std::move(entries), std::move(digests)));
    return std::move(results_);
  }

 private:
  Path SourceOf(const v1::ManifestEntry& entry) const {
    return (entry.in_output() ? workspace_.folders.output() : workspace_.workdir) / entry.path();
  }

  absl::Status Hash(v1::ManifestEntry& entry) {
    ASSIGN_OR_RETURN(const Fd file, OpenFile(SourceOf(entry), O_RDONLY | O_NOFOLLOW | O_NONBLOCK));
    if (struct stat info{};
        fstat(file.get(), &info) != 0 || info.st_size - SizeOnDisk(info) > kLargestHoles) {
      return absl::FailedPreconditionError("it is sparse");
    }
    Hasher hasher;
    for (Bytes offset = 0; offset < entry.size_bytes(); offset += kPiece) {
      ASSIGN_OR_RETURN(const std::string piece,
                       ReadAt(file, offset, std::min(kPiece, entry.size_bytes() - offset)));
      RETURN_IF_ERROR(chore_.Step(std::ssize(piece)));
      hasher.Add(piece);
    }
    entry.set_digest(std::move(hasher).Finish());
    return absl::OkStatus();
  }

  absl::Status Store(std::vector<v1::ManifestEntry> entries, std::vector<std::string> digests) {
    chore_.Begin(kStoring);
    ASSIGN_OR_RETURN(const std::vector<std::string> lacking,
                     blobs_.FindMissing(std::move(digests)));
    std::set<std::string> missing(lacking.begin(), lacking.end());
    SendSmallFiles(entries, missing);
    v1::Manifest manifest;
    for (v1::ManifestEntry& entry : entries) {
      absl::Status sent = !missing.contains(entry.digest()) ? absl::OkStatus() : WithRoom([&] {
        return blobs_.SendFile(entry, SourceOf(entry),
                               [&](Bytes size) { return chore_.Step(size); });
      });
      if (IsFatal(sent) && !chore_.cancelled()) return sent;
      if (sent.ok()) *manifest.add_entries() = std::move(entry);
      if (!sent.ok()) LeaveInFolder(1);
    }
    if (manifest.entries().empty()) return absl::OkStatus();
    const absl::StatusOr<std::string> digest = blobs_.SendManifest(manifest);
    if (IsFatal(digest.status())) return digest.status();
    results_.set_manifest(digest.value_or(""));
    if (!digest.ok()) LeaveInFolder(manifest.entries_size());
    return absl::OkStatus();
  }

  // Takes what it has sent out of `missing`. After any error the rest go one by one, which tells
  // which of them cannot.
  void SendSmallFiles(const std::vector<v1::ManifestEntry>& entries,
                      std::set<std::string>& missing) {
    BlobClient::Entries lacking;
    for (const v1::ManifestEntry& entry : entries) {
      if (missing.contains(entry.digest())) lacking.push_back(&entry);
    }
    for (auto first = lacking.begin(); first != lacking.end() && chore_.Step(0).ok();) {
      const BlobClient::Entries some(
          first, first + std::min<ptrdiff_t>(kMaxBatchBlobs, lacking.end() - first));
      const absl::StatusOr<BlobClient::Entries> large = blobs_.SendSmallFiles(
          some, [&](const v1::ManifestEntry& entry) { return SourceOf(entry); });
      if (!large.ok()) return;
      for (const v1::ManifestEntry* entry : some) {
        if (std::ranges::count(*large, entry) == 0) missing.erase(entry->digest());
      }
      first += std::ssize(some);
    }
  }

  // Repeats `send` while the server's disk is full.
  absl::Status WithRoom(absl::FunctionRef<absl::Status()> send) {
    RETURN_IF_ERROR(chore_.Step(0));
    while (true) {
      absl::Status status = send();
      if (!absl::IsResourceExhausted(status) || wait_for_room_ <= absl::ZeroDuration()) {
        return status;
      }
      chore_.Begin("waiting to store its results, as the server's disk is full");
      absl::SleepFor(kRoomInterval);
      RETURN_IF_ERROR(chore_.Step(0));
      wait_for_room_ -= kRoomInterval;
      chore_.Begin(kStoring);
    }
  }

  void LeaveInFolder(int count) { results_.set_unstored_count(results_.unstored_count() + count); }

  const Workspace& workspace_;
  const BlobClient& blobs_;
  absl::Duration wait_for_room_;
  Chore& chore_;
  v1::Results results_;
};

}  // namespace

absl::StatusOr<v1::Results> SendResults(const Workspace& workspace, const v1::JobSpec& spec,
                                        const BlobClient& blobs, absl::Duration wait_for_room,
                                        Chore& chore) {
  return Sender(workspace, blobs, wait_for_room, chore).Send(FindResults(workspace.folders, spec));
}

}  // namespace trainshed::worker
