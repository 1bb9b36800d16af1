#pragma once

#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/folder.h"
#include "base/rpc/blob_client.h"
#include "trainshed/v1/file_service.pb.h"

namespace trainshed {

// Lists and reads jobs' files. A call goes on after a lost connection. Thread-safe.
class FileClient {
 public:
  // Told each piece's size as it arrives. Its error ends the call.
  using OnPiece = absl::FunctionRef<absl::Status(Bytes)>;

  // `connection` must outlive this object.
  FileClient(const Connection* connection, BlobClient::Reconnect reconnect)
      : connection_(connection), reconnect_(std::move(reconnect)) {}

  // All of the answer, as one response.
  absl::StatusOr<v1::ListFilesResponse> List(const v1::ListFilesRequest& request) const;

  // Creates the file, link or folder in `destination`, at its entry's path and with its time.
  absl::Status Receive(
      const v1::JobFile& file, const Folder& destination,
      OnPiece on_piece = [](Bytes) { return absl::OkStatus(); }) const;

 private:
  absl::Status Retry(absl::FunctionRef<absl::Status()> call) const;
  absl::Status Read(const v1::JobFile& file, const Fd& destination, OnPiece on_piece) const;

  const Connection* connection_;
  BlobClient::Reconnect reconnect_;
};

}  // namespace trainshed
