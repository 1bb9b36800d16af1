#include "worker/diagnosis/stuck.h"

#include <algorithm>
#include <map>
#include <memory>

#include "absl/strings/str_cat.h"
#include "re2/re2.h"
#include "worker/diagnosis/python_reader.h"

namespace trainshed::worker {
namespace {

// Library code in which a process only waits for another. A backward pass waits for the other
// ranks' gradients.
constexpr LazyRE2 kWaitingCode = {
    R"(/torch/(distributed|nn/parallel|autograd|multiprocessing)/|/torch/utils/data/dataloader\.py|)"
    R"(/multiprocessing/|/concurrent/futures/|/subprocess\.py|/joblib/|/torch/_inductor/compile_worker/)",
    RE2::Latin1};

// How likely a process is to be the one, least first.
enum class Suspicion { kNone, kWaitsForAnother, kLoadsABatch, kWaitsForNobody, kIsWaitedForToLoad };

const std::vector<StackFrame>& MainFrames(const PythonProcess& process) {
  static const std::vector<StackFrame> kNone;
  return process.threads.empty() ? kNone : process.threads.front().frames;
}

bool IsIn(const PythonProcess& process, std::string_view file) {
  return std::ranges::any_of(MainFrames(process),
                             [&](const StackFrame& frame) { return frame.file.ends_with(file); });
}

std::vector<StackFrame>::const_iterator UsersFrame(const PythonProcess& process) {
  const std::vector<StackFrame>& frames = MainFrames(process);
  // Generated code is called <string>, and so is the line that starts a function's job or a kernel.
  const auto in_file = std::ranges::find_if(frames, [](const StackFrame& frame) {
    return IsUsersFile(frame.file) && !frame.file.starts_with('<');
  });
  if (in_file != frames.end() || IsIn(process, "/trainshed_bootstrap.py")) return in_file;
  return std::ranges::find_if(frames, IsUsersFile, &StackFrame::file);
}

std::string LocationOf(const PythonProcess& process) {
  const auto frame = UsersFrame(process);
  if (frame == MainFrames(process).end()) return "";
  // Some jumps belong to no line.
  return frame->line > 0 ? absl::StrCat(frame->file, ":", frame->line) : frame->file;
}

Suspicion Judge(const PythonProcess& process, const std::vector<PythonProcess>& all) {
  if (process.loader_worker) {
    if (!IsIn(process, "/torch/utils/data/_utils/fetch.py")) return Suspicion::kNone;
    const auto parent = std::ranges::find(all, process.parent, &PythonProcess::pid);
    // Under a fork server its parent is not the one that waits.
    const bool is_needed = parent == all.end() ||
                           IsIn(*parent, "/torch/utils/data/dataloader.py") ||
                           LocationOf(*parent).empty() || IsIn(*parent, "/forkserver.py");
    return is_needed ? Suspicion::kIsWaitedForToLoad : Suspicion::kLoadsABatch;
  }
  // Launchers and trackers run none of the user's code.
  if (LocationOf(process).empty()) return Suspicion::kNone;
  const bool waits = std::any_of(
      MainFrames(process).begin(), UsersFrame(process),
      [](const StackFrame& frame) { return RE2::PartialMatch(frame.file, *kWaitingCode); });
  if (!waits) return Suspicion::kWaitsForNobody;
  // One that waits for its own ranks says less than they do.
  const bool leads_ranks =
      !process.rank &&
      std::ranges::any_of(all, [](const PythonProcess& other) { return other.rank.has_value(); });
  return leads_ranks ? Suspicion::kNone : Suspicion::kWaitsForAnother;
}

}  // namespace

std::string RoleOf(const PythonProcess& process) {
  std::string rank = process.rank ? absl::StrCat("rank ", *process.rank) : "";
  if (!process.loader_worker) return rank;
  return absl::StrCat(*process.loader_worker < 0
                          ? "a loader worker"
                          : absl::StrCat("loader worker ", *process.loader_worker),
                      rank.empty() ? "" : " of ", rank);
}

Stuck FindStuck(const std::vector<PythonProcess>& processes) {
  std::map<Suspicion, std::vector<const PythonProcess*>> judged;
  for (const PythonProcess& process : processes)
    judged[Judge(process, processes)].push_back(&process);
  judged.erase(Suspicion::kNone);
  if (judged.empty()) return {};
  const auto& [suspicion, suspects] = *judged.rbegin();

  // Ranks that wait for a GPU show no library code, but they all stand on the same line.
  std::map<std::string, size_t> company;
  for (const PythonProcess* suspect : suspects) ++company[LocationOf(*suspect)];
  const auto company_of = [&](const PythonProcess* suspect) {
    return company[LocationOf(*suspect)];
  };
  const PythonProcess& odd = **std::ranges::min_element(suspects, {}, company_of);
  const bool stands_out = suspects.size() == 1 || odd.loader_worker ||
                          company_of(&odd) < company_of(std::ranges::max(suspects, {}, company_of));
  std::string who = RoleOf(odd);
  const auto first = std::ranges::find_if(
      processes, [](const PythonProcess& process) { return !LocationOf(process).empty(); });
  if (who.empty() && &odd != std::to_address(first)) who = absl::StrCat("process ", odd.pid);
  return {stands_out && processes.size() > 1 ? who : "", LocationOf(odd), odd.rank,
          odd.loader_worker.has_value(), static_cast<int>(suspicion)};
}

}  // namespace trainshed::worker
