// Which machine a state folder's server runs on. Where machines share a home folder, one cannot see
// whether another's workers are alive, and would take them for lost and run their jobs again.
#pragma once

#include "absl/status/status.h"
#include "server/store/layout.h"

namespace trainshed::server {

// FAILED_PRECONDITION if another machine's server or attempts may be using the folder. A start that
// is `deliberate` may take over a folder on a local disk, as a container under a new name does.
absl::Status CheckHost(const Layout& layout, bool deliberate);

// Call it with the server's lock held.
absl::Status RecordHost(const Layout& layout);

}  // namespace trainshed::server
