#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "server/rpc/backend.h"
#include "server/rpc/network.h"

namespace trainshed::server {

// Serves the services, with health checks.
class Listener {
 public:
  struct Doors {
    // Whoever can open it is the server's own user. It alone has reflection.
    Path own_socket;
    // These two are optional, and every call through them needs a credential.
    Path worker_socket;
    const Network* network = nullptr;
  };

  // Replaces any socket at the paths. What `backend` points to must outlive the result.
  static absl::StatusOr<std::unique_ptr<Listener>> Start(const Doors& doors,
                                                         const Backend& backend);
  // Lets calls that are under way finish, briefly, and removes the sockets.
  ~Listener();

 private:
  class Entrance;

  explicit Listener(const Backend& backend);

  StreamHub* const followers_;
  StreamHub* const workers_;
  std::unique_ptr<Entrance> own_;
  std::unique_ptr<Entrance> guarded_;
};

}  // namespace trainshed::server
