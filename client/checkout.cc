#include "client/checkout.h"

#include <string>
#include <vector>

#include "base/spawn.h"

namespace trainshed {

void AddCheckout(const Path& folder, v1::JobSpec& spec) {
  Path top = folder;
  while (top.has_relative_path() && !Exists(top / ".git")) top = top.parent_path();
  if (!top.has_relative_path()) return;
  const auto ask = [&](std::vector<std::string> words) {
    words.insert(words.begin(), {"git", "--no-optional-locks", "-C", folder});
    return OutputOf(std::move(words)).value_or("").substr(0, KiB(256));
  };
  v1::Checkout& checkout = *spec.mutable_checkout();
  checkout.set_status(ask({"status", "--porcelain=v2", "--branch", "--no-ahead-behind", "-z"}));
  for (const char changed : {'1', '2', 'u'}) {
    if (checkout.status().find(std::string{'\0', changed, ' '}) == std::string::npos) continue;
    return checkout.set_diff(ask({"diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD"}));
  }
}

}  // namespace trainshed
