#pragma once

#include <functional>

#include "absl/status/status.h"
#include "server/config/settings.h"
#include "server/store/layout.h"

namespace trainshed::server {

// As CheckHost, where that applies. Call it before the state folder is locked.
absl::Status CheckOwnHost(const Layout& layout, const Settings& settings, bool deliberate);

// Puts the server's parts together and serves until it is told to stop, by a call or by
// `stop_descriptor` becoming readable. The caller must hold the state folder's lock.
absl::Status Serve(const Layout& layout, const Settings& settings, int stop_descriptor,
                   const std::function<void()>& on_ready);

}  // namespace trainshed::server
