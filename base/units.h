// Sizes and durations as people type and read them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace trainshed {

using Bytes = int64_t;

constexpr Bytes KiB(int64_t count) { return count << 10; }
constexpr Bytes MiB(int64_t count) { return count << 20; }
constexpr Bytes GiB(int64_t count) { return count << 30; }

// Reads "4G", "4 GiB", "1.5gb" or "512Mi". Every spelling of a unit is a power of 1024, as it is
// wherever memory is sold or shown. A size with no unit is refused.
absl::StatusOr<Bytes> ParseSize(std::string_view text);

// Reads "90s", "1h30m", "2 days" or "0". Any other number needs a unit, and "3M" is ambiguous.
absl::StatusOr<absl::Duration> ParseDuration(std::string_view text);

// "17 B", "512 MiB", "13.63 GiB".
std::string FormatSize(Bytes size);

// "250ms", "1.5s", "1h30m": at most two units, in a form that ParseDuration reads.
std::string FormatDuration(absl::Duration duration);

}  // namespace trainshed
