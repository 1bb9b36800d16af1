// What systemd-logind does to a user's processes and shared memory when they log out.
#pragma once

#include <string>
#include <vector>

#include "trainshed/v1/job_service.pb.h"

namespace trainshed::server {

// If a logout would kill this process, has the user's service manager stay after logouts, and runs
// this program again in a scope of that manager. Returns if there is no need, or no way.
void LeaveLoginSession(const std::vector<std::string>& arguments);

// Whether jobs and their files in /dev/shm would outlive a logout, as things are now.
std::vector<v1::Protection> LogoutProtections();

}  // namespace trainshed::server
