#include "worker/reach/job_door.h"

#include <utility>

#include "base/status_macros.h"
#include "worker/reach/descriptors.h"
#include "worker/reach/exec_session.h"
#include "worker/reach/stacks.h"

namespace trainshed::worker {

absl::Status JobDoor::OpenInput(const v1::JobSpec& spec, LaunchOptions& options) {
  if (spec.has_terminal()) {
    ASSIGN_OR_RETURN(terminal_, Terminal::Open(spec.terminal()));
    options.input = terminal_->device();
    options.on_terminal = true;
  } else if (spec.piped_input()) {
    ASSIGN_OR_RETURN(input_, PipedInput::Open(workspace_.folders));
    options.input = input_->reader();
  }
  return absl::OkStatus();
}

std::optional<v1::OpenFiles> JobDoor::AnswerAboutFiles(const v1::AttendResponse& orders) {
  const int64_t question = orders.files_question();
  if (std::exchange(files_question_, question) == question || question == 0) return std::nullopt;
  v1::OpenFiles files = FindOpenFiles(Areas(workspace_));
  files.set_question(question);
  return files;
}

void JobDoor::Serve(const v1::ChannelTarget& target,
                    const std::shared_ptr<ClientChannel>& channel) {
  const absl::Status status = target.has_port()    ? ServePort(target.port(), *channel)
                              : target.has_exec()  ? RunExecSession(target.exec(), guests_, channel)
                              : target.has_input() ? ServeInput(channel)
                                                   : ServeStacks(*channel);
  if (!status.ok()) channel->Refuse(status);
}

absl::Status JobDoor::ServePort(int port, ClientChannel& channel) {
  ASSIGN_OR_RETURN(const Fd connection, ConnectToOwnPort(port));
  channel.Splice(connection);
  return absl::OkStatus();
}

absl::Status JobDoor::ServeInput(const std::shared_ptr<ClientChannel>& channel) {
  if (!terminal_ && !input_)
    return absl::FailedPreconditionError("the job has no terminal and no piped input");
  channel->Accept();
  if (input_) input_->Attach(channel);
  if (terminal_) ++attendants_;
  for (v1::AnswerChannelResponse message; channel->Read(message);) {
    if (input_) input_->Take(message);
    if (terminal_ && message.event().has_resize()) terminal_->Resize(message.event().resize());
    if (terminal_) terminal_->Type(message.data());
  }
  if (terminal_) --attendants_;
  if (input_) input_->Detach(channel.get());
  return absl::OkStatus();
}

absl::Status JobDoor::ServeStacks(ClientChannel& channel) {
  ProcessTree tree;
  const std::string text = FormatStacks(ReadStacks(tree.Refresh(), workspace_.workdir, guests_));
  if (text.empty()) return absl::FailedPreconditionError("the job has no Python process");
  channel.Accept();
  for (size_t sent = 0; sent < text.size(); sent += KiB(256))
    channel.Send(std::string_view(text).substr(sent, KiB(256)));
  channel.Close();
  return absl::OkStatus();
}

}  // namespace trainshed::worker
