// An owner's cache: what their jobs share, and could make again. Workers fill it.
#pragma once

#include <string>
#include <string_view>

#include "base/file.h"

namespace trainshed {

struct CacheLayout {
  Path root;

  // In an environment that is whole. It holds the folder of the job that made it.
  static constexpr char kWholeMark[] = "trainshed-whole";

  // Each of these three has files beside it, under flock() while it is used or made.
  Path environment(std::string_view key) const { return root / ("env-" + std::string(key)); }
  // A read-only copy of a job's results.
  Path results(std::string_view job) const { return root / ("results-" + std::string(job)); }
  Path downloads() const { return root / "downloads"; }
  // Those that uv has installed.
  Path pythons() const { return root / "pythons"; }
  // Under flock() while a job's end is being posted. It then holds the outcome.
  Path notified(std::string_view job) const { return root / ("notified-" + std::string(job)); }
};

}  // namespace trainshed
