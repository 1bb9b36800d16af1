#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "worker/diagnosis/line_splitter.h"
#include "worker/diagnosis/output_findings.h"
#include "worker/diagnosis/quoter.h"

namespace trainshed::worker {

// Whether a frame in this file is the user's own code, and not that of a library or a launcher.
bool IsUsersFile(std::string_view file);

// Follows Python's tracebacks and faulthandler's dumps through one stream, keeping apart the ranks
// whose lines a launcher has labelled.
class PythonReader {
 public:
  // While the reader is not busy(), it needs only the lines that match this pattern.
  static constexpr std::string_view kOpening =
      R"(most recent call |File "|Error\b(?::|\s*$)|Exception(?::|\s*$)|the above exception)"
      R"(|Exception ignored)";

  enum class LineKind {
    kOther,
    // Shows code, so its words say nothing of what happened.
    kCode,
    kException,
  };

  // Borrows `quoter`.
  explicit PythonReader(const Quoter* quoter) : quoter_(quoter) {}

  bool busy(Position now) const { return now.line <= busy_until_; }
  LineKind Read(const Line& line, Position now);

  // Adds the latest exceptions and dumps to `findings`.
  void MoveTo(OutputFindings& findings) &&;

 private:
  enum class Section { kOutside, kTraceback, kBareFrames, kDump };

  // Where one rank's output stands.
  struct Speaker {
    Section section = Section::kOutside;
    int64_t start = 0;
    std::string location;
    // The indent of the frame just read, while its code may follow; otherwise -1.
    int frame_indent = -1;
    bool current_thread = false;
    // Python itself ignores the exception that comes next.
    bool ignored = false;
    // Lines that identify this rank's latest exception and dump, or 0.
    int64_t exception_line = 0;
    int64_t dump_line = 0;
    // Where the chain that the next exception continues starts, or 0.
    int64_t chain_start = 0;
    bool wants_detail = false;
  };

  Speaker& SpeakerFor(std::string_view label);
  bool ReadHeading(std::string_view text, Position now, Speaker& speaker);
  void ReadFrame(const Line& line, std::string_view file, std::string_view number,
                 Speaker& speaker);
  bool ReadException(const Line& line, std::string_view text, Position now, Speaker& speaker);
  void ReadDetail(const Line& line, std::string_view text, Position now, Speaker& speaker);

  const Quoter* quoter_;
  std::map<std::string, Speaker, std::less<>> speakers_;
  std::vector<PythonException> exceptions_;
  std::vector<StackDump> dumps_;
  int64_t busy_until_ = 0;
};

}  // namespace trainshed::worker
