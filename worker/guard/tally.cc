#include "worker/guard/tally.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "worker/guard/ledger.h"

namespace trainshed::worker {
namespace {

using guard::Sane;

constexpr Bytes kFileSize = sizeof(guard::Tally);

absl::Status Validate(const std::vector<GuardTally::Gpu>& gpus) {
  if (gpus.empty() || gpus.size() > guard::kMaxGpus) {
    return absl::InvalidArgumentError(
        absl::StrCat("the guard takes 1 to ", guard::kMaxGpus, " GPUs, not ", gpus.size()));
  }
  for (const GuardTally::Gpu& gpu : gpus) {
    if (gpu.id.empty() || gpu.id.size() > guard::kMaxIdLength) {
      return absl::InvalidArgumentError(absl::StrCat("the guard takes a GPU's ID of 1 to ",
                                                     guard::kMaxIdLength, " characters, not \"",
                                                     gpu.id, "\""));
    }
  }
  return absl::OkStatus();
}

// Writing to a mapped hole on a full disk would be a SIGBUS, so every block is allocated now.
bool Allocate(const Fd& file) {
  errno = posix_fallocate(file.get(), 0, kFileSize);
  return errno == 0;
}

absl::StatusOr<Fd> MakeBell(const Path& path) {
  RETURN_IF_ERROR(RemoveTree(path));
  if (mkfifo(path.c_str(), 0600) != 0) return ErrnoError("make", path);
  // Being a writer too, the worker never sees the FIFO hang up.
  return OpenFile(path, O_RDWR | O_NONBLOCK);
}

guard::Limits Following(const guard::Limits& old, const GuardLimits& limits) {
  const bool same_budget = old.budget_edition > 0 && Sane(limits.budget) == old.budget;
  return {Sane(limits.budget),        Sane(limits.room),
          Sane(limits.ceiling),       Sane(limits.uncounted),
          Sane(limits.worth_waiting), old.budget_edition + (same_budget ? 0 : 1)};
}

// Memory that passes from one process to another during a sum would be counted in both.
Bytes SteadyCount(const guard::Tally& tally, int gpu) {
  Bytes counted = guard::Sum(tally, gpu, &guard::Share::counted);
  for (int tries = 0; tries < 4; ++tries) {
    const Bytes before = std::exchange(counted, guard::Sum(tally, gpu, &guard::Share::counted));
    if (counted == before) break;
  }
  return counted;
}

}  // namespace

absl::StatusOr<std::unique_ptr<GuardTally>> GuardTally::Create(const Path& file,
                                                               std::vector<Gpu> gpus,
                                                               absl::Duration wait_limit) {
  RETURN_IF_ERROR(Validate(gpus));
  // A new inode leaves any survivor of an earlier attempt with the old one.
  RETURN_IF_ERROR(RemoveTree(file));
  ASSIGN_OR_RETURN(Fd opened, OpenFile(file, O_RDWR | O_CREAT | O_EXCL));
  if (!Allocate(opened)) return ErrnoError("allocate", file);
  ASSIGN_OR_RETURN(Fd bell, MakeBell(file.string() + guard::kBellSuffix));
  void* mapped = mmap(nullptr, kFileSize, PROT_READ | PROT_WRITE, MAP_SHARED, opened.get(), 0);
  if (mapped == MAP_FAILED) return ErrnoError("map", file);

  std::unique_ptr<GuardTally> tally(new GuardTally(std::move(opened), std::move(bell),
                                                   static_cast<guard::Tally*>(mapped), wait_limit));
  for (Gpu& gpu : gpus) tally->lines_.push_back({std::move(gpu.id), Following({}, gpu.limits)});
  tally->Describe();
  return tally;
}

GuardTally::GuardTally(Fd file, Fd bell, guard::Tally* shared, absl::Duration wait_limit)
    : file_(std::move(file)), bell_(std::move(bell)), shared_(shared), wait_limit_(wait_limit) {}

GuardTally::~GuardTally() { munmap(shared_, kFileSize); }

// Writes all that the worker alone decides.
void GuardTally::Describe() {
  shared_->gpu_count = static_cast<int64_t>(lines_.size());
  shared_->wait_limit_ns = absl::ToInt64Nanoseconds(wait_limit_);
  for (size_t gpu = 0; gpu < lines_.size(); ++gpu) {
    std::memcpy(shared_->gpus[gpu].id, lines_[gpu].id.c_str(), lines_[gpu].id.size() + 1);
    guard::StoreLimits(shared_->gpus[gpu], lines_[gpu].limits);
  }
  shared_->magic = guard::kMagic;
}

// Undoes a job's truncating or overwriting of the file. False if the mapping is unsafe to touch.
bool GuardTally::Mend() {
  if (FileSize(file_).value_or(0) < kFileSize && !Allocate(file_)) return false;
  if (shared_->magic != guard::kMagic) {
    // The counts are lost with the rest, and the outside reading takes their place.
    std::memset(static_cast<void*>(shared_), 0, kFileSize);
    Describe();
  }
  return true;
}

void GuardTally::SetLimits(size_t gpu, GuardLimits limits) {
  CHECK_LT(gpu, lines_.size());
  Line& line = lines_[gpu];
  const guard::Limits next = Following(line.limits, limits);
  if (std::exchange(line.limits, next) != next && Mend()) {
    guard::StoreLimits(shared_->gpus[gpu], next);
  }
}

GuardReading GuardTally::Read(size_t gpu) {
  CHECK_LT(gpu, lines_.size());
  // Drained first, so that a ring for anything this reading misses stays to be heard.
  char rings[4096];
  std::ignore = read(bell_.get(), rings, sizeof rings);
  Line& line = lines_[gpu];
  if (!Mend()) return {.touched = line.touched};
  guard::Sweep(*shared_, file_.get());

  guard::GpuTally& shared = shared_->gpus[gpu];
  line.touched |= shared.touched != 0;
  const Bytes peak = Sane(shared.high_water.exchange(0));
  GuardReading reading = {.counted = SteadyCount(*shared_, static_cast<int>(gpu)),
                          .refusals = Sane(shared.refusals),
                          .touched = line.touched,
                          .told_of_less = shared.told_of_less != 0,
                          .exchanged = shared.exchanged != 0};
  reading.needed = std::max(reading.counted, Sane(shared.needed));
  // After the number of refusals, which the guard writes last.
  reading.refused_total = Sane(shared.refused_total);
  reading.refused_size = Sane(shared.refused_size);
  reading.high_water =
      std::max({peak, reading.counted, std::exchange(line.last_counted, reading.counted)});
  reading.unlisted = std::min(reading.counted,
                              guard::Sum(*shared_, static_cast<int>(gpu), &guard::Share::unlisted));
  const Bytes kept =
      std::exchange(line.last_unlisted, reading.unlisted) - Sane(shared.unlisted_freed.exchange(0));
  reading.unlisted_throughout = std::clamp<Bytes>(kept, 0, reading.unlisted);
  const int seats = guard::SeatsUsed(*shared_);
  for (int seat = 0; seat < seats; ++seat) {
    reading.wanted = std::max(reading.wanted, Sane(shared.shares[seat].wanted));
    reading.processes += shared.shares[seat].touched != 0 ? 1 : 0;
  }
  return reading;
}

}  // namespace trainshed::worker
