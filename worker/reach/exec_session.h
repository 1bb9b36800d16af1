#pragma once

#include <memory>

#include "absl/status/status.h"
#include "trainshed/v1/channel_service.pb.h"
#include "worker/link/client_channel.h"
#include "worker/reach/guests.h"

namespace trainshed::worker {

// Runs a client's command in the job until it ends. If the client goes first, the command gets
// SIGHUP, as it would from ssh. An error means that the channel has not been accepted.
absl::Status RunExecSession(const v1::Exec& request, Guests& guests,
                            const std::shared_ptr<ClientChannel>& channel);

}  // namespace trainshed::worker
