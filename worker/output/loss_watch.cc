#include "worker/output/loss_watch.h"

#include <cstring>

#include "re2/re2.h"

namespace trainshed::worker {
namespace {

constexpr int kReportsToWarn = 3;
constexpr LazyRE2 kLoss = {R"((?i)loss\w*["']?(?: ?[:=] *| +)(?:tensor\(|["'])?-?(nan\b|\d))",
                           RE2::Latin1};

bool Holds(std::string_view text, std::string_view word) {
  return memmem(text.data(), text.size(), word.data(), word.size()) != nullptr;
}

}  // namespace

void LossWatch::Feed(std::string_view text) {
  if (in_a_row_ == 0 && !Holds(text, "nan") && !Holds(text, "NaN")) return;
  // A line may report several losses, and one NaN among them is enough.
  while (!text.empty()) {
    std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    bool any = false;
    bool is_nan = false;
    for (std::string_view value; RE2::FindAndConsume(&line, *kLoss, &value); any = true) {
      is_nan = is_nan || value.size() > 1;
    }
    if (any) in_a_row_ = is_nan ? in_a_row_ + 1 : 0;
  }
}

std::string LossWatch::Warning() const {
  if (in_a_row_ < (finished_ ? 1 : kReportsToWarn)) return "";
  return "Its loss is NaN, so the training has probably diverged.";
}

}  // namespace trainshed::worker
