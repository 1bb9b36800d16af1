#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/folder.h"
#include "base/rpc/channel.h"
#include "trainshed/v1/blob_service.pb.h"

namespace trainshed {

// Moves files to and from the server's blob service. A transfer that is interrupted goes on from
// where it stopped, and everything received is checked against its digest.
class BlobClient {
 public:
  // Called after a transient error: waits for the server, or returns why it is no use.
  using Reconnect = std::function<absl::Status()>;

  // `connection` must outlive this object.
  BlobClient(const Connection* connection, Reconnect reconnect)
      : connection_(connection), reconnect_(std::move(reconnect)) {}

  // Those of `digests` that the server lacks, each once.
  absl::StatusOr<std::vector<std::string>> FindMissing(std::vector<std::string> digests) const;

  // Sends the file that `entry` describes, from `source`. DATA_LOSS if it has changed since.
  // `on_piece` is told each piece's size first, and its error ends the sending.
  absl::Status SendFile(
      const v1::ManifestEntry& entry, const Path& source,
      absl::FunctionRef<absl::Status(Bytes)> on_piece = [](Bytes) {
        return absl::OkStatus();
      }) const;
  // Sends the small ones among `files` many at a time, and returns the others.
  using Entries = std::vector<const v1::ManifestEntry*>;
  absl::StatusOr<Entries> SendSmallFiles(
      const Entries& files, absl::FunctionRef<Path(const v1::ManifestEntry&)> source_of) const;

  // Returns its digest.
  absl::StatusOr<std::string> SendManifest(const v1::Manifest& manifest) const;

  absl::StatusOr<v1::Manifest> ReceiveManifest(const std::string& digest) const;
  // For a blob that is no larger than a manifest.
  absl::StatusOr<std::string> ReceiveWhole(const std::string& digest) const;
  // Creates the files, links and folders that `entries` describe in `destination`. `on_piece` is as
  // in SendFile.
  absl::Status Receive(const Entries& entries, const Folder& destination,
                       absl::FunctionRef<absl::Status(Bytes)> on_piece) const;

 private:
  using Source = absl::FunctionRef<absl::StatusOr<std::string>(Bytes offset, Bytes size)>;
  using Sink = absl::FunctionRef<absl::Status(std::string_view)>;

  absl::Status Retry(absl::FunctionRef<absl::Status()> call) const;
  absl::Status Send(const std::string& digest, Bytes size, Source source) const;
  absl::Status SendFrom(const std::string& digest, Bytes size, Bytes offset, Bytes end,
                        Source source) const;
  absl::Status Read(const std::string& digest, Sink sink) const;

  const Connection* connection_;
  Reconnect reconnect_;
};

}  // namespace trainshed
