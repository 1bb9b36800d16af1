#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/rpc/blob_client.h"
#include "base/rpc/channel.h"
#include "base/rpc/file_client.h"
#include "trainshed/v1/channel_service.pb.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::worker {

// A call that streams both ways. One thread may read while another writes, and any may cancel.
template <typename Request, typename Response>
class StreamingCall {
 public:
  virtual ~StreamingCall() = default;
  virtual bool Read(Response& response) = 0;
  virtual bool Write(const Request& request) = 0;
  virtual void Cancel() = 0;
  // After Read has returned false, and the last Write has returned.
  virtual absl::Status Finish() = 0;
};

using AttendCall = StreamingCall<v1::AttendRequest, v1::AttendResponse>;
using AnswerCall = StreamingCall<v1::AnswerChannelRequest, v1::AnswerChannelResponse>;

// The worker's calls to its server, which may be away for any length of time. Thread-safe.
class ServerLink {
 public:
  // Asked between tries, with how long the server has been out of reach. An error ends the trying.
  using Patience = std::function<absl::Status(absl::Duration away)>;

  static absl::StatusOr<std::unique_ptr<ServerLink>> Open(const v1::Assignment& assignment,
                                                          Patience patience);

  // These try until they have an answer.
  absl::StatusOr<v1::ClaimAttemptResponse> Claim(const v1::ClaimAttemptRequest& request) const;
  absl::Status ReportResult(const v1::AttemptResult& result) const;
  const BlobClient& blobs() const { return blobs_; }
  const FileClient& files() const { return files_; }

  // These try once.
  absl::StatusOr<v1::AppendLogResponse> AppendLog(const v1::AppendLogRequest& request) const;
  std::unique_ptr<AttendCall> Attend() const;
  std::unique_ptr<AnswerCall> AnswerChannel() const;

  // After a call has failed with `error`: OK once it is worth trying again, or why it is not.
  // PERMISSION_DENIED means that the attempt is over, as far as any server will ever know.
  absl::Status AwaitRetry(const absl::Status& error) const;

 private:
  ServerLink(Connection control, Connection bulk, Patience patience);

  absl::Status AwaitConnection(const Connection& connection) const;

  const Connection control_;
  const Connection bulk_;
  const Patience patience_;
  const BlobClient blobs_;
  const FileClient files_;
};

// Loads what the first call would otherwise have to.
void WarmUpRpc();

}  // namespace trainshed::worker
