// trainshed-gpu-park: see base/park_protocol.h.
#include <unistd.h>

#include <cstdlib>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/park_protocol.h"
#include "base/status_macros.h"
#include "worker/park/cuda_driver.h"
#include "worker/park/moves.h"
#include "worker/park/trial.h"

namespace trainshed::park {
namespace {

absl::Status NotForPeople() {
  return absl::InvalidArgumentError("only Trainshed itself starts this program");
}

absl::StatusOr<std::vector<int>> ParseNumbers(std::span<const std::string> words) {
  std::vector<int> numbers;
  for (const std::string& word : words) {
    if (!absl::SimpleAtoi(word, &numbers.emplace_back())) return NotForPeople();
  }
  return numbers;
}

absl::Status Run(std::span<const std::string> words) {
  const std::string command = words.empty() ? "" : words.front();
  if (command != kPark && command != kRestore && command != kTry && command != kSubject) {
    return NotForPeople();
  }
  // The server's own choice of GPUs need not be the process's.
  if (command != kSubject) unsetenv("CUDA_VISIBLE_DEVICES");
  RETURN_IF_ERROR(CUDA(cuInit, 0));
  if (command == kSubject) return BeSubject();
  if (command == kTry) return words.size() == 3 ? RunTrial(words[1], words[2]) : NotForPeople();
  ASSIGN_OR_RETURN(const std::vector<int> numbers, ParseNumbers(words.subspan(1)));
  if (command == kRestore) return RestoreProcesses(numbers);
  if (numbers.size() < 2) return NotForPeople();
  const std::vector<pid_t> processes = FindCudaProcesses({numbers.begin() + 2, numbers.end()});
  if (std::ssize(processes) < numbers[1]) {
    return absl::InternalError("the driver does not know all of its processes");
  }
  RETURN_IF_ERROR(WriteAll(STDOUT_FILENO, absl::StrJoin(processes, " ") + "\n"));
  return ParkProcesses(processes, numbers[0]);
}

}  // namespace
}  // namespace trainshed::park

int main(int count, char** arguments) {
  const std::vector<std::string> words(arguments + 1, arguments + count);
  const absl::Status status = trainshed::park::Run(words);
  const std::string_view outcome = status.ok() ? trainshed::park::kDone : status.message();
  trainshed::WriteAll(STDOUT_FILENO, absl::StrCat(outcome, "\n")).IgnoreError();
  // The driver's own tidying up may hang too.
  std::_Exit(status.ok() ? EXIT_SUCCESS : EXIT_FAILURE);
}
