#pragma once

#include <functional>
#include <map>
#include <string>
#include <thread>

#include "absl/synchronization/notification.h"
#include "server/executor/kubernetes/api.h"

namespace trainshed::server::kubernetes {

// Follows some objects of one kind for as long as it lives, through every break and expiry of its
// watch. It calls back on a thread of its own.
class Mirror {
 public:
  struct Callbacks {
    // An object that went while no watch was open comes with nothing but its metadata.
    std::function<void(const Json& object, bool gone)> changed;
    // OK: every object has been shown. Otherwise, why what was shown may be out of date.
    std::function<void(const absl::Status&)> current;
  };

  Mirror(ApiAccess access, Kind kind, Query selector, Callbacks callbacks);
  ~Mirror();

 private:
  void Run();
  absl::Status Relist();
  absl::Status Watch();
  void Show(const Json& object, bool gone);

  Api api_;
  const Kind kind_;
  const Query selector_;
  const Callbacks callbacks_;
  // The metadata of what has been shown, by UID.
  std::map<std::string, Json> shown_;
  // Where the watch goes on from. Empty: from a new list.
  std::string version_;
  absl::Notification closing_;
  absl::Notification closed_;
  std::thread thread_;
};

}  // namespace trainshed::server::kubernetes
