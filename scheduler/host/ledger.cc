#include "scheduler/host/ledger.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace trainshed::scheduler {

void Ledger::SetBudget(JobId job, Bytes budget) {
  Entry& entry = entries_[job];
  Replace(entry, {.budget = budget, .used = entry.used});
}

void Ledger::SetUse(JobId job, Bytes used) {
  Entry& entry = entries_.at(job);
  Replace(entry, {.budget = entry.budget, .used = used});
}

void Ledger::Close(JobId job) {
  Replace(entries_.at(job), {});
  entries_.erase(job);
}

void Ledger::Replace(Entry& entry, Entry replacement) {
  charged_ += replacement.Charge() - entry.Charge();
  used_ += replacement.used - entry.used;
  entry = replacement;
}

void Ledger::Measure(Reading reading) {
  const Bytes others = limits_.total - reading.available - used_;
  Measure(std::move(reading), others);
}

void Ledger::Measure(Reading reading, Bytes others) {
  reading_ = std::move(reading);
  others_ = std::max<Bytes>(0, others);
}

Bytes Ledger::Capacity() const {
  return std::clamp<Bytes>(limits_.total - limits_.headroom, 0, limits_.limit);
}

Bytes Ledger::Offered() const {
  return std::clamp<Bytes>(limits_.total - limits_.headroom - others_, 0, limits_.limit);
}

std::string Ledger::DescribeOthers() const {
  std::string text = absl::StrCat("other programs hold ", FormatSize(others_));
  if (!reading_.largest_holder.empty()) {
    absl::StrAppend(&text, ", most of all ", reading_.largest_holder);
  }
  return text;
}

}  // namespace trainshed::scheduler
