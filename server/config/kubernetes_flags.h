#pragma once

#include <vector>

#include "server/config/setting_table.h"

namespace trainshed::server {

// The --kube-* settings.
std::vector<Setting> KubernetesFlags();

}  // namespace trainshed::server
