#include "worker/packages/uv_failure.h"

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "re2/re2.h"

namespace trainshed::worker {

std::string ReasonOfUv(std::string_view output) {
  constexpr size_t kLongestReason = 700;
  // What follows its explanation is a hint, or all that a package's build has printed.
  static constexpr LazyRE2 kError = {
      R"((?ms)^ *(?:error:|×) (.*?)(?:\n\s*(?:hint:|help:|\[std(?:out|err)\])|\z))"};
  static constexpr LazyRE2 kNextCause = {R"([.:]?\s*\n\s*(?:[├╰]─▶|[Cc]aused? by:|cause:) )"};
  std::string reason;
  if (!RE2::PartialMatch(output, *kError, &reason)) {
    output = absl::StripTrailingAsciiWhitespace(output);
    reason = output.substr(output.rfind('\n') + 1);
  }
  RE2::GlobalReplace(&reason, *kNextCause, ": ");
  RE2::GlobalReplace(&reason, "│", "");
  RE2::GlobalReplace(&reason, R"(\s+)", " ");
  return Printable(WithoutPasswords(absl::StripSuffix(absl::StripAsciiWhitespace(reason), ".")),
                   kLongestReason);
}

}  // namespace trainshed::worker
