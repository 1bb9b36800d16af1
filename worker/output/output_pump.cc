#include "worker/output/output_pump.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "absl/functional/bind_front.h"
#include "absl/strings/str_cat.h"
#include "base/process.h"
#include "base/text.h"

namespace trainshed::worker {
namespace {

constexpr absl::Duration kMetricsInterval = absl::Milliseconds(100);
// More than any pipe holds. A process outside the job could be writing to it for ever.
constexpr int kMostLastPieces = 1024;
constexpr size_t kLastWordsSize = KiB(16);

}  // namespace

OutputPump::OutputPump(Sources sources, LogSpool* spool, Bytes log_limit, OutputScanner scanner)
    : streams_{{{LogStream::kStdout, std::move(sources.output)},
                {LogStream::kStderr, std::move(sources.errors)}}},
      metrics_(std::move(sources.metrics)),
      observed_(std::move(sources.observed)),
      new_files_(std::move(sources.new_files)),
      last_words_(sources.last_words),
      spool_(spool),
      log_(spool, log_limit),
      scanner_(std::move(scanner)),
      buffer_(kMaxFramePayload, '\0') {
  for (const Stream& stream : streams_) fcntl(stream.pipe.get(), F_SETFL, O_NONBLOCK);
  thread_ = std::thread(&OutputPump::Run, this);
}

void OutputPump::Run() {
  absl::Time next_metrics = MonotonicNow() + kMetricsInterval;
  while (!finishing_) {
    if (spool_->IsBackedUp()) {
      // The job blocks on its pipes, and loses nothing.
      ++activity_;
      doorbell_.Wait(kMetricsInterval);
      continue;
    }
    std::array<pollfd, 2> pipes = {{{.fd = streams_[0].pipe.get(), .events = POLLIN},
                                    {.fd = streams_[1].pipe.get(), .events = POLLIN}}};
    doorbell_.Wait(next_metrics - MonotonicNow(), absl::MakeSpan(pipes));
    for (size_t i = 0; i < pipes.size(); ++i) {
      if (pipes[i].revents != 0) Copy(streams_[i]);
    }
    if (MonotonicNow() < next_metrics) continue;
    const bool has_metrics = metrics_.Poll(absl::bind_front(&OutputPump::AppendMetrics, this));
    if (!WatchProgress(/*last=*/false) && !has_metrics)
      next_metrics = MonotonicNow() + kMetricsInterval;
  }
}

bool OutputPump::Copy(Stream& stream) {
  const ssize_t size = read(stream.pipe.get(), buffer_.data(), buffer_.size());
  if (size == 0) stream.pipe.Close();
  if (size <= 0) return false;
  const std::string_view data(buffer_.data(), size);
  log_.Append(stream.name, data);
  scanner_.Feed(stream.name, data);
  watch_.AddOutput(stream.name, data);
  if (last_words_ != nullptr) {
    last_words_->append(data);
    last_words_->erase(0, last_words_->size() - std::min(last_words_->size(), kLastWordsSize));
  }
  WatchLoss(data);
  ++activity_;
  return true;
}

void OutputPump::AppendMetrics(std::string_view line) {
  log_.Append(LogStream::kMetrics, line);
  watch_.AddReport(line, /*own=*/true);
  WatchLoss(line);
  ++activity_;
}

void OutputPump::WatchLoss(std::string_view text) {
  loss_.Feed(text);
  std::string warning = loss_.Warning();
  if (!warning.empty() && !std::exchange(told_of_loss_, true)) spool_->Notice(warning);
  const absl::MutexLock lock(mutex_);
  loss_warning_ = std::move(warning);
}

bool OutputPump::WatchProgress(bool last) {
  if (observed_.Poll([&](std::string_view line) { watch_.AddReport(line, /*own=*/false); }))
    ++activity_;
  for (const Path& path : new_files_ ? new_files_() : std::vector<Path>()) watch_.AddFile(path);
  const bool has_more = watch_.Update(
      MonotonicNow(), [&](std::string_view line) { log_.Append(LogStream::kObserved, line); },
      last);
  const absl::MutexLock lock(mutex_);
  progress_ = watch_.progress();
  return has_more;
}

v1::Progress OutputPump::progress() const {
  const absl::MutexLock lock(mutex_);
  return progress_;
}

std::string OutputPump::loss_warning() const {
  const absl::MutexLock lock(mutex_);
  return loss_warning_;
}

void OutputPump::Drain() {
  finishing_ = true;
  doorbell_.Ring();
  thread_.join();
  for (Stream& stream : streams_) {
    for (int pieces = 0; pieces < kMostLastPieces && Copy(stream);) ++pieces;
  }
}

OutputFindings OutputPump::Cut(OutputScanner next) {
  Drain();
  OutputFindings findings = std::exchange(scanner_, std::move(next)).Finish();
  finishing_ = false;
  thread_ = std::thread(&OutputPump::Run, this);
  return findings;
}

OutputFindings OutputPump::Finish() {
  Drain();
  metrics_.Finish(absl::bind_front(&OutputPump::AppendMetrics, this));
  for (int pieces = 0; WatchProgress(/*last=*/true) && pieces < kMostLastPieces;) ++pieces;
  log_.Finish();
  loss_.Finish();
  WatchLoss("");
  if (metrics_.rejected() > 0) {
    spool_->Notice(absl::StrCat("Ignored ", Count(metrics_.rejected(), "line"),
                                " of TRAINSHED_METRICS: each must be a JSON object under 64 KiB."));
  }
  return std::move(scanner_).Finish();
}

}  // namespace trainshed::worker
