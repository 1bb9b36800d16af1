#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace trainshed::worker {

// Notices a loss that has become NaN, in a job's metrics or in what it prints. Not thread-safe.
class LossWatch {
 public:
  // Costs little until the text has a NaN in it. A report that is cut in two is missed.
  void Feed(std::string_view text);
  // The job has ended, so even one NaN counts if it was the last word.
  void Finish() { finished_ = true; }

  // One sentence, or empty. It stays empty for a loss that has recovered, as mixed precision's may.
  std::string Warning() const;

 private:
  // Since the last loss that was a number.
  int64_t in_a_row_ = 0;
  bool finished_ = false;
};

}  // namespace trainshed::worker
