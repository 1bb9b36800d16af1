#include "worker/kernel_deaths.h"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "worker/memory/helpers.h"

namespace trainshed::worker {
namespace {

constexpr size_t kLongestQuestion = 16;
constexpr size_t kMostDeathsListed = 10;

}  // namespace

KernelDeaths::KernelDeaths(JobFolders folders, OutputPump* pump, LogSpool* spool,
                           std::function<OutputScanner()> make_scanner)
    : folders_(std::move(folders)),
      pump_(pump),
      spool_(spool),
      make_scanner_(std::move(make_scanner)) {}

void KernelDeaths::Answer(Ending ending) {
  int signal = 0;
  // The job may have put anything there, and must not get to hold up its own watch.
  const absl::StatusOr<Fd> question = OpenFile(folders_.kernel_death(), O_RDONLY | O_NONBLOCK);
  const bool is_signal =
      question.ok() &&
      absl::SimpleAtoi(ReadAt(*question, 0, kLongestQuestion).value_or(""), &signal);
  if (unlink(folders_.kernel_death().c_str()) != 0 || !is_signal || signal < 1 || signal >= NSIG)
    return;
  ending.signal = signal;
  OutputFindings findings = pump_->Cut(make_scanner_());
  const Diagnosis diagnosis = Diagnose(ending, findings);
  nlohmann::json answer = nlohmann::json::object();
  if (diagnosis.cause == Cause::kNativeCrash) {
    answer = {{"summary", diagnosis.summary},
              {"advice", diagnosis.advice},
              {"evidence", diagnosis.evidence}};
    outlived_.push_back("A spare kernel took over after a native_crash: " + diagnosis.summary);
    spool_->Notice(outlived_.back());
    if (outlived_.size() > kMostDeathsListed) outlived_.pop_front();
  } else {
    fatal_findings_ = std::move(findings);
  }
  // A job that gets no answer ends as its kernel did.
  LeaveForJob(folders_.kernel_diagnosis(), answer.dump());
}

}  // namespace trainshed::worker
