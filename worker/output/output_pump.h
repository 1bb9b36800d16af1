#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/doorbell.h"
#include "base/file.h"
#include "worker/diagnosis/output_scanner.h"
#include "worker/output/log_limit.h"
#include "worker/output/log_spool.h"
#include "worker/output/loss_watch.h"
#include "worker/output/metrics_file.h"
#include "worker/progress/progress_watch.h"

namespace trainshed::worker {

// A thread that copies a job's stdout, stderr and metrics to its log, and past the scanner.
class OutputPump {
 public:
  struct Sources {
    Fd output;
    Fd errors;
    // The rest are optional. These two are the files of JobFolders.
    Path metrics;
    Path observed;
    // The files that the job has opened to write since the last call.
    std::function<std::vector<Path>()> new_files;
    // Gets the end of the output.
    std::string* last_words = nullptr;
  };

  // `spool` must outlive this object.
  OutputPump(Sources sources, LogSpool* spool, Bytes log_limit, OutputScanner scanner);

  // Changes whenever the job has said something, or is being kept from it. Thread-safe.
  int64_t activity() const { return activity_; }
  // See LossWatch. Thread-safe.
  std::string loss_warning() const;
  // Thread-safe.
  v1::Progress progress() const;

  // What the output has shown up to now, all that is in the pipes included. `next` scans the rest.
  OutputFindings Cut(OutputScanner next);

  // Call it once, when the job's processes are gone. It copies what they left.
  OutputFindings Finish();

 private:
  struct Stream {
    LogStream name;
    Fd pipe;
  };

  void Run();
  // Ends the thread, and copies what is in the pipes.
  void Drain();
  // Copies one piece. False if there was none.
  bool Copy(Stream& stream);
  void AppendMetrics(std::string_view line);
  void WatchLoss(std::string_view text);
  // Returns whether there is more to read at once.
  bool WatchProgress(bool last);

  std::array<Stream, 2> streams_;
  MetricsFile metrics_;
  MetricsFile observed_;
  const std::function<std::vector<Path>()> new_files_;
  std::string* const last_words_;
  ProgressWatch watch_;
  LogSpool* const spool_;
  LogLimit log_;
  OutputScanner scanner_;
  std::string buffer_;
  LossWatch loss_;
  bool told_of_loss_ = false;

  mutable absl::Mutex mutex_;
  std::string loss_warning_ ABSL_GUARDED_BY(mutex_);
  v1::Progress progress_ ABSL_GUARDED_BY(mutex_);

  std::atomic<int64_t> activity_ = 0;
  std::atomic<bool> finishing_ = false;
  Doorbell doorbell_;
  std::thread thread_;
};

}  // namespace trainshed::worker
