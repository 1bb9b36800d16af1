#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/units.h"
#include "scheduler/job.h"

namespace trainshed::scheduler {

// What similar jobs have needed.
struct Profile {
  std::string key;
  // Of the latest successes, oldest first.
  std::vector<Bytes> peaks;
  // Higher for a profile that was taught more recently. Unique.
  int64_t recency = 0;
  // Of the latest success.
  CpuUse cpu;
};

// A bounded memory of profiles: the one taught longest ago makes way.
class Profiles {
 public:
  static constexpr size_t kMaxProfiles = 4096;
  static constexpr size_t kMaxPeaks = 5;

  explicit Profiles(std::vector<Profile> stored);

  // The highest of the remembered peaks.
  std::optional<Bytes> PeakOf(const std::string& key) const;
  std::optional<CpuUse> CpuUseOf(const std::string& key) const;

  // Returns the profile as it now stands.
  Profile Learn(const std::string& key, Bytes peak, CpuUse cpu = {});
  // Drops one profile if there are too many, and returns its key.
  std::optional<std::string> Trim();

 private:
  absl::flat_hash_map<std::string, Profile> profiles_;
  std::map<int64_t, std::string> keys_by_recency_;
};

}  // namespace trainshed::scheduler
