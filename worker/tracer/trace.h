// The worker's side of the tracer: it writes the table for an attempt, and reads the journal.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/job_folders.h"
#include "trainshed/store/v1/job_files.pb.h"
#include "worker/tracer/layout.h"

namespace trainshed::worker {

// What an attempt did to files, as far as it was traced.
struct Journal {
  struct Write {
    // Records are numbered in their order. This is the last one about the file.
    int64_t order = 0;
    int appends = 0;
    // Opens that had not been closed at the end.
    int open = 0;
    // It was moved here, so whatever is below it is new at its path too.
    bool moved = false;
  };

  // By the absolute path that each had at the end.
  std::map<std::string, Write> writes;
  // Earlier files by their numbers. A read has its place in the order.
  std::map<int, int64_t> reads;
  std::set<int> looked_at;
  // Some program was not traced, or some records are missing.
  bool has_gaps = false;
};

class Trace {
 public:
  struct Plan {
    // Optional.
    const store::v1::CodeSnapshot* code = nullptr;
    // Paths in `code` that the job has written itself, and so sees as they are.
    std::set<std::string> released;
    std::vector<tracer::EarlierFile> earlier;
    // See tracer::Header.
    Path edits;
    Path shared_writes;
  };

  explicit Trace(const JobFolders& folders) : folder_(folders.trace()) {}

  Path table() const { return folder_ / "table"; }

  // Clears away any earlier attempt's.
  absl::Status Begin(Plan plan) const;
  // The tracer itself looks at each program that the job starts, but not at the first.
  void NoteCommand(const Path& program) const;

  // How often a finished Python has been told to stop waiting for its threads.
  int64_t EndedWaits() const;
  // Leaves the journal for another worker's ReadJournal, unless it has gaps or is very long.
  void CopyJournal(const Path& copy) const;
  // With those `copies`, as if they had come first. One that is missing is a gap.
  Journal ReadJournal(const std::vector<Path>& copies = {}) const;
  // The files that have been opened to write, in a bounded stretch of the journal from `offset`,
  // which it moves on.
  std::vector<Path> OpenedSince(Bytes& offset) const;
  // Tells other jobs of the configuration that an untraced program of this one may have written.
  void ShareUntracedWrites(const store::v1::CodeSnapshot& code, const Path& shared_writes) const;

 private:
  // That of no table, if it cannot be read.
  tracer::Header ReadHeader() const;
  bool HasGaps() const;

  Path folder_;
};

}  // namespace trainshed::worker
