#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/file_copy.h"
#include "base/rpc/channel.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/jobs/spec.h"
#include "server/rpc/caller.h"
#include "server/rpc/manifest_index.h"
#include "server/rpc/services.h"
#include "trainshed/v1/file_service.grpc.pb.h"

namespace trainshed::server {
namespace {

constexpr Bytes kFileChunkSize = KiB(512);

class FileService final : public v1::FileService::Service {
 public:
  explicit FileService(const Backend& backend) : backend_(backend), files_(*backend.files) {}

  grpc::Status ListFiles(grpc::ServerContext* context, const v1::ListFilesRequest* request,
                         grpc::ServerWriter<v1::ListFilesResponse>* writer) override {
    absl::StatusOr<v1::ListFilesResponse> listing = List(*context, *request);
    if (!listing.ok()) return ToGrpc(listing.status());
    v1::ListFilesResponse part;
    Bytes size = 0;
    for (v1::JobFile& file : *listing->mutable_files()) {
      size += static_cast<Bytes>(file.ByteSizeLong());
      *part.add_files() = std::move(file);
      if (size < kFileChunkSize) continue;
      if (!writer->Write(std::exchange(part, {}))) return grpc::Status::CANCELLED;
      size = 0;
    }
    *part.mutable_missing() = listing->missing();
    *part.mutable_now() = ToProto(absl::Now());
    writer->Write(part);
    return grpc::Status::OK;
  }

  grpc::Status ReadFile(grpc::ServerContext* context, const v1::ReadFileRequest* request,
                        grpc::ServerWriter<v1::ReadFileResponse>* writer) override {
    return ToGrpc(Read(*context, *request, *writer));
  }

 private:
  absl::StatusOr<JobRecord> FindJob(const Caller& caller, const std::string& text) const {
    ASSIGN_OR_RETURN(const JobId id, ParseJobId(text));
    if (caller.worker) {
      ASSIGN_OR_RETURN(const JobRecord own, backend_.store->GetJob(caller.worker->attempt.job));
      if (std::ranges::count(InputJobs(own.job().spec()), text) > 0)
        return backend_.store->GetJob(id);
      for (JobRecord& source : files_.SourcesOf(own)) {
        if (JobId{source.id()} == id) return std::move(source);
      }
      return absl::PermissionDeniedError("a worker reads only the files that its job starts with");
    }
    ASSIGN_OR_RETURN(JobRecord record, backend_.store->GetJob(id));
    if (!caller.MaySee(record.job().owner())) return NoSuchJob(ToString(id));
    return record;
  }

  absl::StatusOr<v1::ListFilesResponse> List(const grpc::ServerContext& context,
                                             const v1::ListFilesRequest& request) const {
    if (request.inherited()) {
      ASSIGN_OR_RETURN(const Caller caller, IdentifyWorker(backend_, context));
      ASSIGN_OR_RETURN(const JobRecord own,
                       backend_.store->GetJob(caller.worker.value().attempt.job));
      return files_.ListInherited(own);
    }
    ASSIGN_OR_RETURN(const Caller caller, Identify(backend_, context));
    ASSIGN_OR_RETURN(const JobRecord record, FindJob(caller, request.id()));
    if (caller.worker) return files_.ListResults(record);
    const v1::Job& job = record.job();
    const int attempt = request.attempt();
    if (attempt < 0 || attempt > job.attempts_size()) {
      return absl::NotFoundError(absl::StrCat("job ", job.id(), " has no attempt ", attempt,
                                              "; it has had ",
                                              Count(job.attempts_size(), "attempt")));
    }
    if (attempt != 0 && !job.attempts(attempt - 1).has_end_time()) {
      return absl::FailedPreconditionError(
          absl::StrCat("attempt ", attempt, " of job ", job.id(), " has not ended"));
    }
    // What the last attempt left is still in the job's folders.
    const int kept = attempt == job.attempts_size() ? 0 : attempt;
    ASSIGN_OR_RETURN(v1::ListFilesResponse listing,
                     request.checkpoints() ? files_.ListCheckpoints(record, kept)
                     : attempt != 0        ? files_.ListAttempt(record, attempt)
                                           : files_.ListResults(record, request.now()));
    RETURN_IF_ERROR(KeepOnly({request.only().begin(), request.only().end()}, listing));
    if (request.now() && attempt == 0 && !HasEnded(job)) {
      // Only now, so that a file which is not open any more has either been listed whole, or will
      // be found changed when it is read.
      ASSIGN_OR_RETURN(const v1::OpenFiles open,
                       backend_.coordinator->AskOpenFiles(JobId{record.id()}));
      files_.MarkUnfinished(record, open, listing);
    }
    if (!request.checkpoints()) files_.AddEarlierForms(record, attempt, listing);
    files_.AddHandedOutForms(record, listing);
    return listing;
  }

  absl::StatusOr<Fd> OpenBlob(const Caller& caller, const v1::Job& job, const std::string& digest) {
    if (!IsDigest(digest)) return absl::InvalidArgumentError("the file has no valid digest");
    if (caller.worker) {
      ASSIGN_OR_RETURN(
          const bool held,
          results_.Holds(*backend_.blobs, {job.owner(), job.results().manifest()}, digest));
      if (!held) return absl::PermissionDeniedError("that is none of the job's results");
    }
    return backend_.blobs->Open({job.owner(), digest});
  }

  absl::Status Read(const grpc::ServerContext& context, const v1::ReadFileRequest& request,
                    grpc::ServerWriter<v1::ReadFileResponse>& writer) {
    ASSIGN_OR_RETURN(const Caller caller, Identify(backend_, context));
    const v1::ManifestEntry& entry = request.file().entry();
    ASSIGN_OR_RETURN(const JobRecord record, FindJob(caller, request.file().location().job()));
    const bool is_blob = !entry.digest().empty();
    const bool may_grow = request.file().growing_log() && !is_blob;
    if (request.file().being_written() && !may_grow) {
      return absl::DataLossError(Printable(entry.path()) +
                                 " is not whole yet: the job has not finished writing it");
    }
    ASSIGN_OR_RETURN(const Fd file, is_blob ? OpenBlob(caller, record.job(), entry.digest())
                                            : files_.Open(record, request.file().location()));
    const auto check_unchanged = [&] {
      struct stat info{};
      const bool same =
          fstat(file.get(), &info) == 0 && S_ISREG(info.st_mode) &&
          (may_grow ? info.st_size >= entry.size_bytes()
                    : info.st_size == entry.size_bytes() &&
                          (is_blob || Nanoseconds(info.st_mtim) == entry.modify_time_ns()));
      return same ? absl::OkStatus()
                  : absl::DataLossError(Printable(entry.path()) +
                                        " has changed since it was listed");
    };
    RETURN_IF_ERROR(check_unchanged());
    if (request.offset() < 0) return absl::OutOfRangeError("the offset is outside the file");
    const auto send = [&](Bytes offset, Bytes size) -> absl::Status {
      RETURN_IF_ERROR(backend_.users->Renew(caller).status());
      v1::ReadFileResponse piece;
      piece.set_offset(offset);
      ASSIGN_OR_RETURN(*piece.mutable_data(), ReadAt(file, offset, size));
      return writer.Write(piece) ? absl::OkStatus() : absl::CancelledError();
    };
    // A client checks a blob's digest, and so needs its zeros even where the disk has none.
    for (Bytes offset = request.offset(); is_blob && offset < entry.size_bytes();
         offset += kFileChunkSize) {
      RETURN_IF_ERROR(send(offset, kFileChunkSize));
    }
    if (!is_blob)
      RETURN_IF_ERROR(
          ForEachPiece(file, request.offset(), entry.size_bytes(), kFileChunkSize, send));
    RETURN_IF_ERROR(check_unchanged());
    if (!caller.worker && !HasEnded(record.job())) files_.NoteHandedOut(record, entry);
    return absl::OkStatus();
  }

  const Backend& backend_;
  const JobFiles& files_;
  ManifestIndex results_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeFileService(const Backend* backend) {
  return std::make_unique<FileService>(*backend);
}

}  // namespace trainshed::server
