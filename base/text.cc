#include "base/text.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace trainshed {
namespace {

// The line and paragraph separators, and the controls that reorder what a terminal shows. UTF-8
// sorts as its characters do.
bool MovesText(std::string_view character) {
  return character == "\xd8\x9c" || character == "\xe2\x80\x8e" || character == "\xe2\x80\x8f" ||
         (character >= "\xe2\x80\xa8" && character <= "\xe2\x80\xae") ||
         (character >= "\xe2\x81\xa6" && character <= "\xe2\x81\xa9");
}

}  // namespace

size_t Utf8CharacterLength(std::string_view bytes) {
  if (bytes.empty()) return 0;
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (bytes.size() < length) return 0;
  uint32_t code = lead & (0xffU >> (length + 1));
  for (const char next : bytes.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  const bool overlong = (length == 3 && code < 0x800) || (length == 4 && code < 0x10000);
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return overlong || surrogate || code > 0x10ffff ? 0 : length;
}

std::string Printable(std::string_view bytes, size_t max_bytes) {
  std::string text;
  while (!bytes.empty()) {
    const size_t length = Utf8CharacterLength(bytes);
    const auto lead = static_cast<unsigned char>(bytes[0]);
    const bool c1_control =
        length == 2 && lead == 0xc2 && static_cast<unsigned char>(bytes[1]) < 0xa0;
    const bool escaped = length == 0 || lead < 0x20 || lead == 0x7f || c1_control ||
                         MovesText(bytes.substr(0, length));
    if (text.size() + (escaped ? 4 : length) > max_bytes) return text + "...";
    if (escaped) {
      absl::StrAppendFormat(&text, "\\x%02x", lead);
    } else {
      text += bytes.substr(0, length);
    }
    bytes.remove_prefix(escaped ? 1 : length);
  }
  return text;
}

bool LooksSecret(std::string_view name) {
  static constexpr std::array kWords = {"KEY", "TOKEN", "SECRET", "PASSW", "CREDENTIAL"};
  return std::ranges::any_of(
      kWords, [&](const char* word) { return absl::StrContainsIgnoreCase(name, word); });
}

std::string WithoutPasswords(std::string_view text) {
  std::string clean;
  for (size_t scheme = 0; (scheme = text.find("://")) != std::string_view::npos;) {
    clean += text.substr(0, scheme + 3);
    text.remove_prefix(scheme + 3);
    const size_t at = text.substr(0, text.find_first_of("/ \n")).rfind('@');
    if (at == std::string_view::npos) continue;
    clean += "****";
    text.remove_prefix(at);
  }
  return clean.append(text);
}

std::string Count(int64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string SignalName(int signal) {
  static constexpr std::array kNames = {
      "HUP",  "INT",  "QUIT", "ILL",    "TRAP",   "ABRT",  "BUS",  "FPE",  "KILL", "USR1", "SEGV",
      "USR2", "PIPE", "ALRM", "TERM",   "STKFLT", "CHLD",  "CONT", "STOP", "TSTP", "TTIN", "TTOU",
      "URG",  "XCPU", "XFSZ", "VTALRM", "PROF",   "WINCH", "IO",   "PWR",  "SYS"};
  if (signal < 1 || signal > static_cast<int>(kNames.size()))
    return absl::StrCat("signal ", signal);
  return absl::StrCat("SIG", kNames[signal - 1]);
}

}  // namespace trainshed
