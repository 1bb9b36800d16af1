#include "worker/kernel_deaths.h"

#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"

namespace trainshed::worker {
namespace {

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
  const bool is_signal = absl::SimpleAtoi(ReadFile(folders_.kernel_death()).value_or(""), &signal);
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
  ReplaceFile(folders_.kernel_diagnosis(), answer.dump()).IgnoreError();
}

}  // namespace trainshed::worker
