#include "server/jobs/checkout.h"

#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/code_names.h"
#include "base/text.h"
#include "base/units.h"

namespace trainshed::server {
namespace {

constexpr int kChangesNamed = 20;
constexpr size_t kLongestGitName = 200;
constexpr size_t kLongestDiff = KiB(256);

// The file that an entry of `git status` is about. Empty for any other entry.
std::string_view ChangedPath(std::string_view entry) {
  // By the entry's first word: how many words come before the path.
  static const std::map<char, int> kWordsBefore = {{'1', 8}, {'2', 9}, {'u', 10}, {'?', 1}};
  const auto before = kWordsBefore.find(entry.front());
  if (before == kWordsBefore.end()) return "";
  const std::vector<std::string_view> words =
      absl::StrSplit(entry, absl::MaxSplits(' ', before->second));
  // Most files that Git does not track are what earlier runs wrote.
  return entry.front() != '?' || IsSourceName(words.back()) ? words.back() : "";
}

}  // namespace

v1::Checkout ReadCheckout(const v1::Checkout& sent) {
  v1::Checkout kept;
  kept.set_diff(sent.diff().substr(0, kLongestDiff));
  // A job that is run again brings what was read the first time.
  kept.set_commit(Printable(sent.commit(), kLongestGitName));
  kept.set_branch(Printable(sent.branch(), kLongestGitName));
  kept.set_changed_count(sent.changed_count());
  std::vector<std::string_view> changed(sent.changed().begin(), sent.changed().end());
  bool is_former_name = false;
  for (std::string_view entry : absl::StrSplit(sent.status(), '\0', absl::SkipEmpty())) {
    if (std::exchange(is_former_name, false)) continue;
    is_former_name = entry.starts_with("2 ");
    // Git writes "(initial)" and "(detached)" where there is no commit or no branch.
    if (absl::ConsumePrefix(&entry, "# branch.oid ")) {
      if (!entry.starts_with('(')) kept.set_commit(Printable(entry, kLongestGitName));
    } else if (absl::ConsumePrefix(&entry, "# branch.head ")) {
      if (!entry.starts_with('(')) kept.set_branch(Printable(entry, kLongestGitName));
    } else if (const std::string_view path = ChangedPath(entry); !path.empty()) {
      changed.push_back(path);
      kept.set_changed_count(static_cast<int>(changed.size()));
    }
  }
  for (const std::string_view path : changed) {
    if (kept.changed_size() < kChangesNamed) kept.add_changed(path.substr(0, kLongestGitName));
  }
  return kept;
}

}  // namespace trainshed::server
