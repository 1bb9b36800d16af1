#include "base/units.h"

#include <array>
#include <cmath>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace trainshed {
namespace {

struct Unit {
  std::string_view spellings;
  double scale;
};

constexpr std::array<Unit, 6> kSizeUnits = {{
    {"b byte bytes", 1},
    {"k kb ki kib", 0x1p10},
    {"m mb mi mib", 0x1p20},
    {"g gb gi gib", 0x1p30},
    {"t tb ti tib", 0x1p40},
    {"p pb pi pib", 0x1p50},
}};

constexpr std::array<Unit, 6> kTimeUnits = {{
    {"ms msec", 0.001},
    {"s sec secs second seconds", 1},
    {"m min mins minute minutes", 60},
    {"h hr hrs hour hours", 3600},
    {"d day days", 86400},
    {"w week weeks", 604800},
}};

// Text copied from a page or a document often has a no-break space before the unit.
std::string Normalize(std::string_view text) {
  const std::string spaced = absl::StrReplaceAll(text, {{"\u00a0", " "}, {"\u202f", " "}});
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(spaced));
}

std::string_view TakeWhile(std::string_view& text, bool (*belongs)(unsigned char)) {
  size_t length = 0;
  while (length < text.size() && belongs(text[length])) ++length;
  const std::string_view taken = text.substr(0, length);
  text = absl::StripLeadingAsciiWhitespace(text.substr(length));
  return taken;
}

// Takes a number and its unit off the front of `text`.
template <size_t N>
std::optional<double> TakeQuantity(std::string_view& text, const std::array<Unit, N>& units) {
  const auto is_numeric = [](unsigned char c) { return absl::ascii_isdigit(c) || c == '.'; };
  double number = 0;
  if (!absl::SimpleAtod(TakeWhile(text, is_numeric), &number)) return std::nullopt;
  const std::string_view word = TakeWhile(text, absl::ascii_isalpha);
  for (const Unit& unit : units) {
    for (const std::string_view spelling : absl::StrSplit(unit.spellings, ' ')) {
      if (word == spelling) return number * unit.scale;
    }
  }
  return std::nullopt;
}

absl::Status Unreadable(std::string_view text, std::string_view what, std::string_view examples) {
  double number = 0;
  const std::string problem = absl::SimpleAtod(text, &number) && number >= 0
                                  ? "has no unit"
                                  : absl::StrCat("is not ", what);
  return absl::InvalidArgumentError(
      absl::StrCat("'", Printable(text), "' ", problem, "; write it like ", examples));
}

}  // namespace

absl::StatusOr<Bytes> ParseSize(std::string_view text) {
  const std::string normal = Normalize(text);
  std::string_view rest = normal;
  const std::optional<double> size = TakeQuantity(rest, kSizeUnits);
  if (!size || !rest.empty()) return Unreadable(text, "a size", "512M, 4G or 1.5GiB");
  if (*size > 0x1p60) {
    return absl::InvalidArgumentError(absl::StrCat("'", Printable(text), "' is too large"));
  }
  return std::llround(*size);
}

absl::StatusOr<absl::Duration> ParseDuration(std::string_view text) {
  const std::string normal = Normalize(text);
  if (normal == "0") return absl::ZeroDuration();
  // After hours or before seconds, as in 1H30M, it can only be minutes.
  if (text.find('M') != std::string_view::npos &&
      normal.find_first_of("hsi") == std::string::npos && normal.ends_with('m')) {
    return absl::InvalidArgumentError(absl::StrCat(
        "'", Printable(text), "' could mean minutes or months; write it like 3min or 90d"));
  }
  std::string_view rest = normal;
  double seconds = 0;
  do {
    const std::optional<double> part = TakeQuantity(rest, kTimeUnits);
    if (!part) return Unreadable(text, "a duration", "90s, 15m or 1h30m");
    seconds += *part;
  } while (!rest.empty());
  if (seconds > 100 * 365 * 86400.0) {
    return absl::InvalidArgumentError(absl::StrCat("'", Printable(text), "' is too long"));
  }
  return absl::Microseconds(std::llround(seconds * 1e6));
}

std::string FormatSize(Bytes size) {
  static constexpr std::array kNames = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  auto value = static_cast<double>(size);
  size_t unit = 0;
  for (; std::abs(value) >= 1023.5 && unit + 1 < kNames.size(); ++unit) value /= 1024;
  const double steps = std::abs(value) >= 100 ? 1 : 100;
  return absl::StrFormat("%g %s", std::round(value * steps) / steps, kNames[unit]);
}

std::string FormatDuration(absl::Duration duration) {
  const double exact = absl::ToDoubleSeconds(duration);
  if (exact <= 0) return "0s";
  if (exact < 0.9995) return absl::StrFormat("%.0fms", exact * 1000);
  if (exact < 59.95) return absl::StrFormat("%gs", std::round(exact * 10) / 10);
  const int64_t seconds = std::llround(exact);
  const auto pair = [](int64_t large, const char* large_unit, int64_t small, const char* unit) {
    return absl::StrCat(large, large_unit, small == 0 ? "" : absl::StrCat(small, unit));
  };
  if (seconds < 3600) return pair(seconds / 60, "m", seconds % 60, "s");
  if (seconds < 86400) return pair(seconds / 3600, "h", seconds % 3600 / 60, "m");
  return pair(seconds / 86400, "d", seconds % 86400 / 3600, "h");
}

}  // namespace trainshed
