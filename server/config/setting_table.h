// Every setting of the server: its name, its help, and how its value is read.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/status_macros.h"
#include "server/config/settings.h"

namespace trainshed::server {

struct SettingValue {
  // A reader rewrites it to a form that means the same from any folder.
  std::string text;
  // What a relative path starts from. Empty: the working folder.
  Path folder;
};

struct Setting {
  std::string flag;
  std::string value_name;
  std::string help;
  std::function<absl::Status(SettingValue&, Settings&)> read;
  // Each value adds to a list. Otherwise the last one counts.
  bool repeats = false;
};

std::vector<Setting> AllSettings();

// A reader's refusal: "'TEXT' is not WHAT".
absl::Status IsNot(const SettingValue& value, std::string_view what);

absl::StatusOr<Bytes> ReadSize(const SettingValue& value, Bytes least);
absl::StatusOr<int> ReadCount(const SettingValue& value);
// 0 means no limit, as it does for a job's timeouts.
absl::StatusOr<absl::Duration> ReadLimit(const SettingValue& value);
absl::StatusOr<absl::Duration> ReadPositiveDuration(const SettingValue& value);
absl::StatusOr<Path> ReadPath(SettingValue& value);

// A Setting's reader that puts what `read` makes of the value, and of `more`, in `field`.
template <typename Member, typename Reader, typename... More>
auto Into(Member field, Reader read, More... more) {
  return [=](SettingValue& value, Settings& settings) -> absl::Status {
    ASSIGN_OR_RETURN(std::invoke(field, settings), read(value, more...));
    return absl::OkStatus();
  };
}

}  // namespace trainshed::server
