// Files of `name = value` lines, such as client.conf and server.conf.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"

namespace trainshed {

struct SettingLine {
  // The setting's name in lower case, with '-' for '_'.
  std::string name;
  // The value, without the blanks and quotes around it.
  std::string value;
  // "FILE:LINE", for messages.
  std::string source;
};

// In the file's order. A file that is missing has none. '#' or ';' starts a comment at the start of
// a line or after a blank, unless it is inside a quoted value. A line that cannot be read is an
// error, which does not quote it, since it may hold a token.
absl::StatusOr<std::vector<SettingLine>> ReadSettingsFile(const Path& path);

}  // namespace trainshed
