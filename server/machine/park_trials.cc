#include "server/machine/park_trials.h"

#include <map>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "base/digest.h"
#include "base/home.h"
#include "base/park_protocol.h"
#include "base/spawn.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/machine/capped_child.h"

namespace trainshed::server {
namespace {

// The first driver whose library has the calls.
constexpr int kFirstParkingDriver = 570;

std::string WhyNoTrial(const GpuSample& gpu) {
  if (gpu.vendor == GpuVendor::kAmd) return "AMD's driver cannot park a process";
  int version = 0;
  if (!absl::SimpleAtoi(gpu.driver.substr(0, gpu.driver.find('.')), &version) ||
      version < kFirstParkingDriver) {
    return absl::StrCat("parking needs NVIDIA's driver ", kFirstParkingDriver, " or later");
  }
  // A job that started meanwhile could not have the GPU.
  return gpu.single_process ? "its GPU is in exclusive-process mode" : "";
}

// The name of the file that stands for a success.
std::string TrialName(const GpuSample& gpu) {
  return Digest(absl::StrCat(TRAINSHED_VERSION " ", gpu.driver, " ", gpu.id));
}

}  // namespace

struct ParkTrials::Shared {
  absl::Status Try(const GpuSample& gpu) const {
    ASSIGN_OR_RETURN(const Path program, SiblingProgram(park::kProgram));
    ASSIGN_OR_RETURN(const std::string output,
                     RunCapped({program, park::kTry, gpu.id, folder}, OwnEnvironment(),
                               {.memory = GiB(4), .output = MiB(1), .time = 2 * timeout}));
    const std::string_view outcome = park::LastLine(output);
    if (outcome != park::kDone) return absl::InternalError(outcome.empty() ? "it died" : outcome);
    // Without the mark, the next server only tries again.
    WriteFile(folder / TrialName(gpu), "").IgnoreError();
    return absl::OkStatus();
  }

  const Path folder;
  const absl::Duration timeout;
  absl::Mutex mutex;
  // By TrialName: the obstacle that each trial found, or nothing while it is under way.
  std::map<std::string, std::optional<std::string>> outcomes ABSL_GUARDED_BY(mutex);
  bool busy ABSL_GUARDED_BY(mutex) = false;
};

ParkTrials::ParkTrials(Path folder, absl::Duration timeout)
    : shared_(new Shared{std::move(folder), timeout}) {
  const absl::MutexLock lock(shared_->mutex);
  for (const std::string& name : ListFolder(shared_->folder).value_or(std::vector<std::string>())) {
    shared_->outcomes[name] = "";
  }
}

void ParkTrials::Begin(const std::vector<GpuSample>& gpus) {
  const absl::MutexLock lock(shared_->mutex);
  if (shared_->busy) return;
  std::vector<GpuSample> untried;
  for (const GpuSample& gpu : gpus) {
    const bool has_room = gpu.trouble.empty() && gpu.total - gpu.used.value_or(0) >= 2 * kMemory;
    if (has_room && WhyNoTrial(gpu).empty() &&
        shared_->outcomes.try_emplace(TrialName(gpu)).second) {
      untried.push_back(gpu);
    }
  }
  if (untried.empty()) return;
  shared_->busy = true;
  std::thread([shared = shared_, untried = std::move(untried)] {
    for (const GpuSample& gpu : untried) {
      const absl::Status status = shared->Try(gpu);
      const absl::MutexLock held(shared->mutex);
      shared->outcomes[TrialName(gpu)] =
          status.ok()
              ? ""
              : absl::StrCat("a trial of parking failed (", Printable(status.message()), ")");
      shared->busy = &gpu != &untried.back();
    }
  }).detach();
}

bool ParkTrials::IsUnderWay(const GpuSample& gpu) const {
  const absl::MutexLock lock(shared_->mutex);
  if (!shared_->busy) return false;
  const auto found = shared_->outcomes.find(TrialName(gpu));
  return found != shared_->outcomes.end() && !found->second;
}

std::string ParkTrials::ObstacleOn(const GpuSample& gpu) const {
  if (std::string why = WhyNoTrial(gpu); !why.empty()) return why;
  const absl::MutexLock lock(shared_->mutex);
  const auto found = shared_->outcomes.find(TrialName(gpu));
  if (found == shared_->outcomes.end()) {
    return "parking is yet to be tried, once the server is idle and the GPU has room";
  }
  return found->second.value_or("parking is being tried");
}

}  // namespace trainshed::server
