#include "base/rpc/file_client.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "base/digest.h"
#include "base/file_copy.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "grpcpp/impl/channel_interface.h"
#include "trainshed/v1/file_service.grpc.pb.h"

namespace trainshed {

absl::StatusOr<v1::ListFilesResponse> FileClient::List(const v1::ListFilesRequest& request) const {
  v1::FileService::Stub stub(connection_->channel());
  v1::ListFilesResponse whole;
  RETURN_IF_ERROR(Retry([&] {
    whole.Clear();
    const auto context = connection_->NewContext(absl::InfiniteDuration());
    const auto reader = stub.ListFiles(context.get(), request);
    for (v1::ListFilesResponse part; reader->Read(&part);) whole.MergeFrom(part);
    return FromGrpc(reader->Finish());
  }));
  return whole;
}

absl::Status FileClient::Receive(const v1::JobFile& file, const Folder& destination,
                                 OnPiece on_piece) const {
  const v1::ManifestEntry& entry = file.entry();
  if (entry.has_directory()) return destination.MakeFolder(entry.path());
  if (entry.has_link_target()) {
    if (!LinkStaysInside(entry.path(), entry.link_target())) {
      return absl::InvalidArgumentError(
          absl::StrCat(Printable(entry.path()), " is a link that could leave its folder"));
    }
    return destination.MakeLink(entry.path(), entry.link_target());
  }
  return destination.MakeFile(entry.path(), entry.executable() ? 0777 : 0666, [&](const Fd& copy) {
    RETURN_IF_ERROR(Read(file, copy, on_piece));
    if (ftruncate(copy.get(), entry.size_bytes()) != 0) return ErrnoError("write", entry.path());
    return entry.modify_time_ns() == 0 ? absl::OkStatus()
                                       : SetModifyTime(copy, entry.modify_time_ns());
  });
}

absl::Status FileClient::Retry(absl::FunctionRef<absl::Status()> call) const {
  while (true) {
    absl::Status status = call();
    if (absl::IsUnimplemented(status)) {
      return absl::UnimplementedError("the server is too old for this; restart or upgrade it");
    }
    if (!IsTransient(status)) return status;
    RETURN_IF_ERROR(reconnect_());
  }
}

absl::Status FileClient::Read(const v1::JobFile& file, const Fd& destination,
                              OnPiece on_piece) const {
  v1::FileService::Stub stub(connection_->channel());
  v1::ReadFileRequest request;
  *request.mutable_file() = file;
  const std::string& digest = file.entry().digest();
  Hasher hasher;
  RETURN_IF_ERROR(Retry([&] {
    const auto context = connection_->NewContext(absl::InfiniteDuration());
    const auto reader = stub.ReadFile(context.get(), request);
    absl::Status storing;
    for (v1::ReadFileResponse piece; storing.ok() && reader->Read(&piece);) {
      storing = WriteAt(destination, piece.offset(), piece.data());
      storing.Update(on_piece(std::ssize(piece.data())));
      if (!digest.empty()) hasher.Add(piece.data());
      request.set_offset(piece.offset() + std::ssize(piece.data()));
    }
    if (!storing.ok()) context->TryCancel();
    const absl::Status receiving = FromGrpc(reader->Finish());
    return storing.ok() ? receiving : storing;
  }));
  if (digest.empty() || std::move(hasher).Finish() == digest) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("the server's copy of blob ", digest, " is damaged"));
}

}  // namespace trainshed
