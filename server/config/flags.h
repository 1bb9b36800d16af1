// Where the settings of trainshed-server come from. A flag beats a variable, which beats the file.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/config/settings.h"
#include "server/store/layout.h"

namespace trainshed::server {

struct Flags {
  // Each as --NAME=VALUE, in a form that means the same from any folder.
  std::vector<std::string> setting_flags;
  bool detach = false;
  bool use_saved_settings = false;
  // If not empty, print this and exit: the help or the version.
  std::string answer;
};

absl::StatusOr<Flags> ParseFlags(std::vector<std::string> arguments);

// Flags replace the saved ones, but to forget a retention would delete jobs. So this adds the saved
// one to `flags`, unless they or the environment give another.
void KeepSavedRetention(const Layout& layout, Flags& flags);

// From the settings file, the environment, and `flags` or those that were saved.
absl::StatusOr<Settings> ResolveSettings(const Layout& layout, const Flags& flags);

// The file holds one flag a line.
absl::Status SaveFlags(const Path& file, const Flags& flags);

}  // namespace trainshed::server
