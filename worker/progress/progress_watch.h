#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "base/file.h"
#include "base/log_frame.h"
#include "trainshed/v1/job.pb.h"
#include "worker/progress/bars.h"
#include "worker/progress/event_file.h"

namespace trainshed::worker {

// Works out how far a job has got, from all that it shows of that. It reads no clock. Not
// thread-safe.
class ProgressWatch {
 public:
  // Takes a line of LOG_STREAM_OBSERVED.
  using Sink = absl::FunctionRef<void(std::string_view)>;

  // Only keeps the end of the output for the next Update, so it costs next to nothing.
  void AddOutput(LogStream stream, std::string_view data);
  // A JSON object: from the job itself, or else from our callback in its framework.
  void AddReport(std::string_view line, bool own);
  // A file that the job has opened to write. It is followed if it holds TensorBoard's events.
  void AddFile(const Path& path);

  // Call it several times a second. Returns whether the event files may hold more.
  bool Update(absl::Time now, Sink sink, bool last = false);

  const v1::Progress& progress() const { return progress_; }

 private:
  struct Output {
    std::string text;
    bool is_new = false;
  };

  void ReadOutput(absl::Time now);
  bool ReadEvents(Sink sink);
  // False if there are too many names already.
  bool Note(const std::string& name, double value);
  // A curve stays with the source that began it, as event files may be minutes behind a bar.
  bool MayDraw(const std::string& name, bool from_events);
  Standing Choose() const;
  void Describe(const Standing& standing, absl::Time now);

  v1::Progress progress_;
  std::array<Output, 2> outputs_;
  Bars bars_;
  Standing reported_;
  std::vector<EventFile> event_files_;
  std::optional<int64_t> event_step_;
  // For each name that has a curve, whether that comes from event files.
  std::map<std::string, bool> from_events_;
  std::string loss_name_;
  // What the bars and the callback have shown since the last line was made of that.
  std::map<std::string, double> unsent_;
  absl::Time first_sent_ = absl::InfiniteFuture();
  absl::Time next_line_ = absl::InfinitePast();
  // When how much was left to do, oldest first, and of what total.
  std::deque<std::pair<absl::Time, double>> pace_;
  std::pair<int64_t, int64_t> paced_totals_;
};

}  // namespace trainshed::worker
