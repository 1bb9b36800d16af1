#include "server/store/memory_history.h"

#include <fcntl.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace trainshed::server {
namespace {

constexpr absl::Duration kShortestStep = absl::Milliseconds(250);
constexpr int kStepsPerAge = 500;
constexpr absl::Duration kWorthAFile = absl::Seconds(1);

absl::Time FirstTime(const Fd& file) {
  const std::string start = ReadAt(file, 0, 20).value_or("");
  int64_t milliseconds = 0;
  if (start.starts_with('[')) {
    std::from_chars(start.data() + 1, start.data() + start.size(), milliseconds);
  }
  return milliseconds > 0 ? absl::FromUnixMillis(milliseconds) : absl::InfiniteFuture();
}

}  // namespace

Path MemoryHistoryFile(const Layout& layout, WorkerId worker) {
  return layout.logs() / ToString(worker.attempt.job) /
         absl::StrCat(worker.attempt.number, RankSuffix(worker.rank), ".memory");
}

absl::StatusOr<std::string> ReadMemoryHistory(const Path& file, Bytes offset) {
  if (!Exists(file)) return std::string();
  ASSIGN_OR_RETURN(const Fd opened, OpenFile(file, O_RDONLY));
  ASSIGN_OR_RETURN(const Bytes size, FileSize(opened));
  if (offset >= size) return std::string();
  ASSIGN_OR_RETURN(std::string lines, ReadAt(opened, offset, std::min(size - offset, MiB(4))));
  lines.resize(lines.rfind('\n') + 1);
  return lines;
}

void MemoryRecorder::Meter::Add(Bytes used, Bytes peak) {
  // A peak that has risen was reached since the last report, however briefly.
  if (peak > last_peak.value_or(peak)) used = std::max(used, peak);
  last_peak = peak;
  most_used = std::max(most_used, used);
  most_budget = std::max(most_budget, budget);
}

void MemoryRecorder::SetBudgets(const v1::AttendResponse& orders) {
  const absl::MutexLock lock(mutex_);
  meters_.resize(1 + orders.gpus_size());
  meters_[0].budget = orders.host_budget_bytes();
  for (int gpu = 0; gpu < orders.gpus_size(); ++gpu) {
    meters_[1 + gpu].budget = orders.gpus(gpu).budget_bytes();
  }
}

void MemoryRecorder::Add(const v1::AttendRequest& usage, absl::Time now) {
  const absl::MutexLock lock(mutex_);
  if (meters_.empty()) return;
  meters_[0].Add(usage.host_bytes(), usage.peak_host_bytes());
  for (int gpu = 0; gpu + 1 < std::ssize(meters_); ++gpu) {
    const v1::GpuUsage& use =
        gpu < usage.gpus_size() ? usage.gpus(gpu) : v1::GpuUsage::default_instance();
    meters_[1 + gpu].Add(use.used_bytes(), use.peak_bytes());
  }
  origin_ = std::min(origin_, now);
  last_report_ = now;
  const absl::Duration age = now - origin_;
  if (now - last_line_ < std::max(kShortestStep, age / kStepsPerAge)) return;
  EndLine();
  if (age >= kWorthAFile) Write().IgnoreError();
}

void MemoryRecorder::Finish() {
  const absl::MutexLock lock(mutex_);
  if (last_report_ - origin_ < kWorthAFile) return;
  if (last_report_ > last_line_) EndLine();
  if (!unwritten_.empty()) Write().IgnoreError();
}

void MemoryRecorder::EndLine() {
  last_line_ = last_report_;
  absl::StrAppend(&unwritten_, "[", absl::ToUnixMillis(last_line_));
  for (Meter& meter : meters_) {
    absl::StrAppend(&unwritten_, ",", std::exchange(meter.most_used, 0), ",",
                    std::exchange(meter.most_budget, 0));
  }
  unwritten_ += "]\n";
}

absl::Status MemoryRecorder::Write() {
  const std::string lines = std::exchange(unwritten_, "");
  if (!has_room_(std::ssize(lines))) return absl::ResourceExhaustedError("the disk is full");
  if (!opened_) RETURN_IF_ERROR(MakeFolders(file_.parent_path()));
  // It is opened each time, so that a running job costs no descriptor.
  ASSIGN_OR_RETURN(const Fd file, OpenFile(file_, O_RDWR | O_CREAT | O_APPEND));
  if (!std::exchange(opened_, true)) origin_ = std::min(origin_, FirstTime(file));
  return WriteAll(file.get(), lines);
}

}  // namespace trainshed::server
