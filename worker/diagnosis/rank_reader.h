// Reads what launchers say of the ranks that they have lost.
#pragma once

#include <optional>
#include <string_view>

#include "worker/diagnosis/output_findings.h"

namespace trainshed::worker {

// The rank that PyTorch has labelled the line with.
std::optional<int> RankInLabel(std::string_view line);

class RankReader {
 public:
  // It needs only the lines that match this pattern.
  static constexpr std::string_view kLines =
      R"(\(local_rank: |exitcode +: |process \d+ terminated with|Child process with PID)"
      R"(|Initializing distributed: GLOBAL_RANK)";

  void Read(std::string_view line);
  const LauncherReport& findings() const { return findings_; }

 private:
  void Add(RankDeath death);

  LauncherReport findings_;
  // torchrun gives a rank and its exit status on two lines.
  std::optional<int> last_named_;
};

}  // namespace trainshed::worker
