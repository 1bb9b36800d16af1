#include "scheduler/profiles.h"

#include <algorithm>
#include <utility>

namespace trainshed::scheduler {

Profiles::Profiles(std::vector<Profile> stored) {
  for (Profile& profile : stored) {
    const std::string& key = keys_by_recency_[profile.recency] = profile.key;
    profiles_[key] = std::move(profile);
  }
}

std::optional<Bytes> Profiles::PeakOf(const std::string& key) const {
  const auto found = profiles_.find(key);
  if (found == profiles_.end() || found->second.peaks.empty()) return std::nullopt;
  return std::ranges::max(found->second.peaks);
}

std::optional<CpuUse> Profiles::CpuUseOf(const std::string& key) const {
  const auto found = profiles_.find(key);
  return found == profiles_.end() ? std::nullopt : std::optional(found->second.cpu);
}

Profile Profiles::Learn(const std::string& key, Bytes peak, CpuUse cpu) {
  const int64_t recency = keys_by_recency_.empty() ? 1 : keys_by_recency_.rbegin()->first + 1;
  Profile& profile = profiles_[key];
  keys_by_recency_.erase(profile.recency);
  keys_by_recency_[recency] = key;
  profile.key = key;
  profile.recency = recency;
  profile.cpu = cpu;
  profile.peaks.push_back(peak);
  if (profile.peaks.size() > kMaxPeaks) profile.peaks.erase(profile.peaks.begin());
  return profile;
}

std::optional<std::string> Profiles::Trim() {
  if (profiles_.size() <= kMaxProfiles) return std::nullopt;
  std::string key = std::move(keys_by_recency_.extract(keys_by_recency_.begin()).mapped());
  profiles_.erase(key);
  return key;
}

}  // namespace trainshed::scheduler
