#include "worker/progress/bars.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "re2/re2.h"

namespace trainshed::worker {
namespace {

// "Epoch 3:  45%|####      | 45/100 [00:03<00:04, 13.2it/s, loss=0.3]"
constexpr LazyRE2 kTqdmBar = {
    R"(^(.*?) *\d+%\|[^|]*\| *(\d{1,15})/(\d{1,15}) \[([\d:]{1,12})<([\d:]{1,12}|\?)(.*))",
    RE2::Latin1};
// "45/100 ----- 3s 20ms/step - loss: 0.3", where Keras draws the line in one of three ways.
constexpr LazyRE2 kKerasBar = {
    R"(^[ \x08]*(\d{1,15})/(\d{1,15}) (?:[\x80-\xff]+|\[[=>.]+\]|-) (.*(?:s/step|ETA:).*))",
    RE2::Latin1};
constexpr LazyRE2 kEpoch = {
    R"((?i)^(?:train(?:ing)? )?\W?epoch:? *\[?(\d{1,9})(?: ?/ ?(\d{1,9}))?\b)", RE2::Latin1};
constexpr LazyRE2 kNamedNumber = {
    R"(([A-Za-z][\w/]*)'?(?:: ?|=)'?(-?(?:nan|inf|\d+\.?\d*(?:[eE][-+]?\d+)?))(?:[^\w.:/]|$))",
    RE2::Latin1};
// A bar that has stood still this long, and for several of its steps, has been left.
constexpr absl::Duration kAbandoned = absl::Seconds(30);
// Once the followed bar has ended, one that takes this long is more than a save or a tidying up.
constexpr absl::Duration kWorthFollowing = absl::Seconds(10);

// "1:02:03", or nothing for "?".
absl::Duration ReadClock(std::string_view text) {
  absl::Duration time;
  for (const std::string_view part : absl::StrSplit(text, ':')) {
    int number = 0;
    time = 60 * time + absl::Seconds(absl::SimpleAtoi(part, &number) ? number : 0);
  }
  return time;
}

Scalars ReadNumbers(std::string_view text) {
  Scalars scalars;
  std::string name;
  for (std::string_view digits; RE2::FindAndConsume(&text, *kNamedNumber, &name, &digits);) {
    double value = 0;
    // The second is the number of Lightning's run.
    if (absl::AsciiStrToLower(name) == "epoch" || name == "v_num" ||
        !absl::SimpleAtod(digits, &value))
      continue;
    scalars.emplace_back(name, value);
  }
  return scalars;
}

}  // namespace

Scalars Bars::Read(std::string_view line, absl::Time now) {
  Bar bar{.seen = now};
  std::string_view elapsed;
  std::string_view remaining;
  std::string_view rest;
  if (RE2::PartialMatch(line, *kTqdmBar, &bar.name, &bar.count, &bar.total, &elapsed, &remaining,
                        &rest)) {
    const std::string label = bar.name;
    ReadEpoch(label);
    // A label may hold the loss too, which changes with every step.
    bar.name.erase(std::min(bar.name.size(), bar.name.find_first_of("0123456789")));
    bar.length = ReadClock(elapsed) + ReadClock(remaining);
    return Take(std::move(bar)) ? ReadNumbers(absl::StrCat(label, " ", rest)) : Scalars();
  }
  if (RE2::PartialMatch(line, *kKerasBar, &bar.count, &bar.total, &rest)) {
    // `evaluate` and `predict` draw the same bars, but only `fit` starts an epoch for each.
    const bool goes_on = followed_ && followed_->total == bar.total && followed_->count < bar.total;
    if (!total_epochs_ || (followed_ && followed_->epoch_at_start == epoch_ && !goes_on)) return {};
    bar.epoch_at_start = epoch_;
    followed_ = std::move(bar);
    return ReadNumbers(rest);
  }
  // The second is what Hugging Face's Trainer logs.
  const bool is_report = ReadEpoch(line) || (line.starts_with("{'") &&
                                             line.find("'epoch': ") != std::string_view::npos);
  return is_report ? ReadNumbers(line) : Scalars();
}

bool Bars::ReadEpoch(std::string_view text) {
  int64_t epoch = 0;
  std::string_view digits;
  if (!RE2::PartialMatch(text, *kEpoch, &epoch, &digits)) return false;
  epoch_ = epoch;
  if (int64_t total = 0; absl::SimpleAtoi(digits, &total)) total_epochs_ = total;
  return true;
}

bool Bars::Take(Bar bar) {
  if (bar.total < 2 || bar.count > bar.total) return false;
  bar.epoch_at_start = epoch_;
  if (followed_) {
    const Bar& old = *followed_;
    const bool is_same = old.name == bar.name && old.total == bar.total;
    const bool is_over = old.count == old.total ||
                         bar.seen - old.seen > std::max(kAbandoned, 3 * old.length / old.total);
    const bool takes_over =
        is_over ? bar.length >= std::min(old.length, kWorthFollowing) : bar.length > old.length;
    if (!is_same && !takes_over) return false;
    if (is_same && bar.count >= old.count && bar.count > 0) bar.epoch_at_start = old.epoch_at_start;
    // At its start a bar has no estimate yet.
    if (is_same && bar.count == 0) bar.length = old.length;
  }
  followed_ = std::move(bar);
  return true;
}

Standing Bars::standing() const {
  Standing standing{.epoch = epoch_, .total_epochs = total_epochs_};
  if (!followed_) return standing;
  standing.step = followed_->count;
  standing.total_steps = followed_->total;
  // Between an epoch's line and its bar, the bar is still that of the epoch before.
  const bool is_between =
      followed_->epoch_at_start != epoch_ && followed_->count == followed_->total;
  standing.per_epoch =
      epoch_ && followed_->epoch_at_start && (is_between || followed_->epoch_at_start == epoch_);
  if (standing.per_epoch && is_between) standing.epoch = followed_->epoch_at_start;
  return standing;
}

}  // namespace trainshed::worker
