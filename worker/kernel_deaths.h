#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>

#include "base/job_folders.h"
#include "worker/diagnosis/diagnosis.h"
#include "worker/output/output_pump.h"

namespace trainshed::worker {

// Diagnoses the crash of a notebook's kernel while the attempt goes on, since a spare kernel would
// end with the attempt. Not thread-safe.
//
// The job writes the number of the fatal signal to JobFolders::kernel_death. The answer is a JSON
// object with "summary", "advice" and "evidence". It is empty unless the cause is a native crash:
// any other may call for another budget or GPU, so the job is then to end as its kernel did.
class KernelDeaths {
 public:
  // `pump` and `spool` must outlive this object.
  KernelDeaths(JobFolders folders, OutputPump* pump, LogSpool* spool,
               std::function<OutputScanner()> make_scanner);

  bool IsAsked() const { return Exists(folders_.kernel_death()); }
  // `ending` is how the attempt stands, apart from the signal.
  void Answer(Ending ending);

  // A sentence for each of the latest crashes that the attempt has outlived.
  const std::deque<std::string>& outlived() const { return outlived_; }
  // The output up to a death that the job was told to end with.
  const std::optional<OutputFindings>& fatal_findings() const { return fatal_findings_; }

 private:
  const JobFolders folders_;
  OutputPump* const pump_;
  LogSpool* const spool_;
  const std::function<OutputScanner()> make_scanner_;
  std::deque<std::string> outlived_;
  std::optional<OutputFindings> fatal_findings_;
};

}  // namespace trainshed::worker
