// What a root server does to a container of deploy/Dockerfile before it serves.
#pragma once

#include "absl/status/statusor.h"
#include "base/account.h"
#include "server/config/settings.h"
#include "server/store/layout.h"

namespace trainshed::server {

// The image's own account. JupyterLab runs as it, and so do jobs from the server's own socket.
inline constexpr char kOperatorAccount[] = "trainshed";

// Whether the server is root and was told to make its users' accounts.
bool MakesAccounts(const Settings& settings);

// If so, it takes the state folder over from any other account that has served it, and closes the
// operator's folders and new temporary files to users' jobs. With Kubernetes as its executor it
// becomes the operator's account instead. Call it before any thread is started.
absl::Status PrepareContainer(const Layout& layout, const Settings& settings);

}  // namespace trainshed::server
