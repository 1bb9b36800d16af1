#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/time/time.h"

namespace trainshed::worker {

// Where a training run stands, as far as one source says. The fields are those of v1::Progress.
struct Standing {
  std::optional<int64_t> step;
  std::optional<int64_t> total_steps;
  std::optional<int64_t> epoch;
  std::optional<int64_t> total_epochs;
  // The steps start again with each epoch.
  bool per_epoch = false;
};

using Scalars = std::vector<std::pair<std::string, double>>;

// Reads tqdm's and Keras's bars, and lines such as "Epoch 3/10". Of a job's several bars it follows
// the one that takes longest, which is the training's. It reads no clock. Not thread-safe.
class Bars {
 public:
  // Takes one line, without terminal escapes. Returns the named numbers in it, if it is about the
  // training.
  Scalars Read(std::string_view line, absl::Time now);

  Standing standing() const;

 private:
  struct Bar {
    // Its label without digits, and its total.
    std::string name;
    int64_t count = 0;
    int64_t total = 0;
    // From its start to its end, by its own estimate.
    absl::Duration length;
    absl::Time seen;
    std::optional<int64_t> epoch_at_start;
  };

  bool ReadEpoch(std::string_view text);
  // Returns whether it is the one that is followed.
  bool Take(Bar bar);

  std::optional<Bar> followed_;
  std::optional<int64_t> epoch_;
  std::optional<int64_t> total_epochs_;
};

}  // namespace trainshed::worker
