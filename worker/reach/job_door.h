#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "trainshed/v1/worker_service.pb.h"
#include "worker/files/workspace.h"
#include "worker/link/channel_bridge.h"
#include "worker/process/launch.h"
#include "worker/reach/guests.h"
#include "worker/reach/piped_input.h"
#include "worker/reach/terminal.h"

namespace trainshed::worker {

// How clients reach into a running job: it serves every ChannelTarget, and holds the job's own
// input. Thread-safe, but for OpenInput, which comes before the guests are opened.
class JobDoor final : public ChannelBridge::Targets {
 public:
  // `workspace` must outlive this object.
  explicit JobDoor(const Workspace* workspace) : workspace_(*workspace) {}

  // Makes the pipe or the terminal that the spec asks for, and names it in `options`.
  absl::Status OpenInput(const v1::JobSpec& spec, LaunchOptions& options);
  // Null unless the job has one.
  const Terminal* terminal() const { return terminal_ ? &*terminal_ : nullptr; }
  const PipedInput* input() const { return input_.get(); }
  // Somebody is at the job's terminal.
  bool is_attended() const { return attendants_ > 0; }

  Guests& guests() { return guests_; }

  // The answer to the orders' question about files, if it is new. For one thread only.
  std::optional<v1::OpenFiles> AnswerAboutFiles(const v1::AttendResponse& orders);

  bool IsReady() const override { return guests_.is_open(); }
  void Serve(const v1::ChannelTarget& target,
             const std::shared_ptr<ClientChannel>& channel) override;

 private:
  // For each, an error means that the channel has not been accepted.
  absl::Status ServePort(int port, ClientChannel& channel);
  absl::Status ServeInput(const std::shared_ptr<ClientChannel>& channel);
  absl::Status ServeStacks(ClientChannel& channel);

  const Workspace& workspace_;
  Guests guests_;
  std::optional<Terminal> terminal_;
  std::unique_ptr<PipedInput> input_;
  std::atomic<int> attendants_ = 0;
  int64_t files_question_ = 0;
};

}  // namespace trainshed::worker
