#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/file.h"
#include "server/executor/kubernetes/json.h"

namespace trainshed::server::kubernetes {

struct ApiAccess {
  std::string host;
  int port = 0;
  Path ca;
  // Read for every request, since the kubelet renews it.
  Path token;
  std::string name_space;
};

enum class Kind { kJob, kPod, kSecret, kEvent };

using Query = std::map<std::string, std::string>;

// One connection to Kubernetes' API, for the objects of one namespace. An error carries the API's
// own message: ALREADY_EXISTS is its reason of that name, OUT_OF_RANGE its 410, and UNAVAILABLE
// means that no call would get through just now. Only Interrupt may be called from a second thread.
class Api {
 public:
  explicit Api(ApiAccess access);
  ~Api();

  absl::StatusOr<Json> Create(Kind kind, const Json& object);
  // A missing object is no error. `options` are a DeleteOptions.
  absl::Status Delete(Kind kind, std::string_view name, const Json& options);
  // Shows each object that there is now, and returns the version from which to watch.
  absl::StatusOr<std::string> List(Kind kind, Query query,
                                   absl::FunctionRef<void(const Json&)> visit);
  // Shows each event after `version`. OK once the API has ended the watch, as it does in time.
  absl::Status Watch(Kind kind, Query query, const std::string& version,
                     absl::FunctionRef<void(std::string_view type, const Json& object)> visit);

  // Fails every later call, and the present one if it has got as far as connecting.
  void Interrupt();

 private:
  struct Connection;
  struct Request;

  absl::Status Send(const Request& request, absl::FunctionRef<bool(std::string_view)> receive);
  absl::StatusOr<Json> Call(const Request& request);

  const ApiAccess access_;
  const std::unique_ptr<Connection> connection_;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace trainshed::server::kubernetes
