#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/rpc/channel.h"
#include "base/rpc/manifest.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/rpc/caller.h"
#include "server/rpc/manifest_index.h"
#include "server/rpc/services.h"
#include "trainshed/v1/blob_service.grpc.pb.h"

namespace trainshed::server {
namespace {

constexpr int kMaxDigests = 10'000;
constexpr Bytes kChunkSize = KiB(512);

absl::StatusOr<BlobId> NameBlob(const Caller& caller, const std::string& digest) {
  if (IsDigest(digest)) return BlobId{caller.name, digest};
  return absl::InvalidArgumentError(absl::StrCat("'", Printable(digest, 100), "' is not a digest"));
}

absl::Status CheckBatch(int count, Bytes size) {
  if (count <= kMaxBatchBlobs && size <= kMaxBatchSize) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("one call takes at most ", kMaxBatchBlobs,
                                                 " blobs, of ", FormatSize(kMaxBatchSize)));
}

class BlobService final : public v1::BlobService::Service {
 public:
  explicit BlobService(const Backend& backend) : backend_(backend) {}

  grpc::Status FindMissingBlobs(grpc::ServerContext* context,
                                const v1::FindMissingBlobsRequest* request,
                                v1::FindMissingBlobsResponse* response) override {
    return ToGrpc(FindMissing(*context, *request, *response));
  }

  grpc::Status WriteBlob(grpc::ServerContext* context,
                         grpc::ServerReader<v1::WriteBlobRequest>* reader,
                         v1::WriteBlobResponse* /*response*/) override {
    return ToGrpc(Write(*context, *reader));
  }

  grpc::Status ReadBlob(grpc::ServerContext* context, const v1::ReadBlobRequest* request,
                        grpc::ServerWriter<v1::ReadBlobResponse>* writer) override {
    return ToGrpc(Read(*context, *request, *writer));
  }

  grpc::Status WriteBlobs(grpc::ServerContext* context, const v1::WriteBlobsRequest* request,
                          v1::WriteBlobsResponse* /*response*/) override {
    return ToGrpc(WriteAll(*context, *request));
  }

  grpc::Status ReadBlobs(grpc::ServerContext* context, const v1::ReadBlobsRequest* request,
                         v1::ReadBlobsResponse* response) override {
    return ToGrpc(ReadEach(*context, *request, *response));
  }

 private:
  absl::Status FindMissing(const grpc::ServerContext& context,
                           const v1::FindMissingBlobsRequest& request,
                           v1::FindMissingBlobsResponse& response) const {
    ASSIGN_OR_RETURN(const Caller caller, Identify(backend_, context));
    if (request.digests_size() > kMaxDigests) {
      return absl::InvalidArgumentError(
          absl::StrCat("ask about at most ", kMaxDigests, " at once"));
    }
    for (const std::string& digest : request.digests()) {
      ASSIGN_OR_RETURN(const BlobId id, NameBlob(caller, digest));
      if (const std::optional<Bytes> received = backend_.blobs->FindMissing(id)) {
        v1::MissingBlob& missing = *response.add_missing();
        missing.set_digest(digest);
        missing.set_received_bytes(*received);
      }
    }
    return absl::OkStatus();
  }

  absl::Status Write(const grpc::ServerContext& context,
                     grpc::ServerReader<v1::WriteBlobRequest>& reader) const {
    ASSIGN_OR_RETURN(const Caller caller, Identify(backend_, context));
    v1::WriteBlobRequest request;
    if (!reader.Read(&request)) return absl::InvalidArgumentError("the write is empty");
    ASSIGN_OR_RETURN(const BlobId id, NameBlob(caller, request.digest()));
    const Bytes size = request.size_bytes();
    RETURN_IF_ERROR(CheckSize(caller, size, request.offset()));
    if (!backend_.blobs->FindMissing(id)) return absl::OkStatus();
    RETURN_IF_ERROR(backend_.reserve->CheckRoom(size - request.offset()));
    ASSIGN_OR_RETURN(BlobStore::Writer writer, backend_.blobs->StartWriting(id, request.offset()));
    do {
      if (std::ssize(request.data()) > size - writer.size()) {
        return absl::InvalidArgumentError("there is more data than the size that was given");
      }
      RETURN_IF_ERROR(backend_.users->Renew(caller).status());
      RETURN_IF_ERROR(writer.Write(request.data()));
    } while (reader.Read(&request));
    if (writer.size() < size) return absl::AbortedError("the write ended before the blob did");
    return std::move(writer).Finish();
  }

  absl::Status WriteAll(const grpc::ServerContext& context,
                        const v1::WriteBlobsRequest& request) const {
    ASSIGN_OR_RETURN(const Caller caller, Identify(backend_, context));
    Bytes size = 0;
    for (const std::string& content : request.contents()) {
      RETURN_IF_ERROR(CheckSize(caller, std::ssize(content), 0));
      size += std::ssize(content);
    }
    RETURN_IF_ERROR(CheckBatch(request.contents_size(), size));
    // Even the smallest file takes a block.
    RETURN_IF_ERROR(backend_.reserve->CheckRoom(size + KiB(4) * request.contents_size()));
    return backend_.blobs->PutAll(caller.name,
                                  {request.contents().begin(), request.contents().end()});
  }

  absl::Status ReadEach(const grpc::ServerContext& context, const v1::ReadBlobsRequest& request,
                        v1::ReadBlobsResponse& response) {
    ASSIGN_OR_RETURN(const Caller caller, Identify(backend_, context));
    Bytes total = 0;
    for (const std::string& digest : request.digests()) {
      ASSIGN_OR_RETURN(const BlobId id, NameBlob(caller, digest));
      if (caller.worker) RETURN_IF_ERROR(CheckInUpload(caller.worker->attempt.job, id));
      ASSIGN_OR_RETURN(const Fd file, backend_.blobs->Open(id));
      ASSIGN_OR_RETURN(const Bytes size, FileSize(file));
      RETURN_IF_ERROR(CheckBatch(request.digests_size(), total += size));
      ASSIGN_OR_RETURN(*response.add_contents(), ReadAt(file, 0, size));
    }
    return absl::OkStatus();
  }

  absl::Status CheckSize(const Caller& caller, Bytes size, Bytes offset) const {
    if (offset < 0 || offset > size)
      return absl::InvalidArgumentError("the offset is outside the blob");
    // Results have no limit but the disk.
    const Bytes limit = backend_.info.limits().max_upload_bytes();
    if (caller.worker || size <= limit) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(
        "a file of ", FormatSize(size), " is over the upload limit of ", FormatSize(limit)));
  }

  absl::Status Read(const grpc::ServerContext& context, const v1::ReadBlobRequest& request,
                    grpc::ServerWriter<v1::ReadBlobResponse>& writer) {
    ASSIGN_OR_RETURN(const Caller caller, Identify(backend_, context));
    ASSIGN_OR_RETURN(BlobId id, NameBlob(caller, request.digest()));
    if (!request.owner().empty()) id.owner = request.owner();
    if (!caller.MaySee(id.owner)) {
      return absl::PermissionDeniedError("only an admin may read another user's files");
    }
    if (caller.worker) RETURN_IF_ERROR(CheckInUpload(caller.worker->attempt.job, id));
    ASSIGN_OR_RETURN(const Fd file, backend_.blobs->Open(id));
    ASSIGN_OR_RETURN(const Bytes size, FileSize(file));
    if (request.offset() < 0 || request.offset() > size) {
      return absl::OutOfRangeError("the offset is outside the blob");
    }
    v1::ReadBlobResponse response;
    for (Bytes offset = request.offset(); offset < size; offset += kChunkSize) {
      RETURN_IF_ERROR(backend_.users->Renew(caller).status());
      ASSIGN_OR_RETURN(*response.mutable_data(),
                       ReadAt(file, offset, std::min(kChunkSize, size - offset)));
      if (!writer.Write(response)) return absl::CancelledError();
    }
    return absl::OkStatus();
  }

  absl::Status CheckInUpload(JobId job_id, const BlobId& blob) {
    ASSIGN_OR_RETURN(const v1::Job job, backend_.coordinator->Get(job_id));
    if (blob.digest == job.spec().code()) return absl::OkStatus();
    for (const std::string& manifest : {job.spec().upload(), job.spec().inputs()}) {
      ASSIGN_OR_RETURN(const bool held,
                       uploads_.Holds(*backend_.blobs, {blob.owner, manifest}, blob.digest));
      if (held) return absl::OkStatus();
    }
    return absl::PermissionDeniedError("a worker reads only its own job's upload");
  }

  const Backend& backend_;
  ManifestIndex uploads_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeBlobService(const Backend* backend) {
  return std::make_unique<BlobService>(*backend);
}

}  // namespace trainshed::server
