#include "worker/diagnosis/rank_reader.h"

#include "re2/re2.h"

namespace trainshed::worker {
namespace {

constexpr size_t kMostDeaths = 64;

constexpr LazyRE2 kRankLabel = {R"(^(?:\[\w+\]: ?)?\[rank(\d{1,6})\]:)", RE2::Latin1};
constexpr LazyRE2 kTorchrunRank = {R"(rank +: (\d{1,6}) \(local_rank: )", RE2::Latin1};
constexpr LazyRE2 kTorchrunStatus = {R"(exitcode +: (-?\d{1,3}) )", RE2::Latin1};
constexpr LazyRE2 kSpawned = {R"([Pp]rocess (\d{1,6}) terminated with (signal SIG\w+)?)",
                              RE2::Latin1};
constexpr LazyRE2 kLightningChild = {
    R"(\[rank: (\d{1,6})\] Child process with PID \d+ terminated with code (-?\d{1,3}))",
    RE2::Latin1};
constexpr LazyRE2 kLightningStart = {"Initializing distributed: GLOBAL_RANK", RE2::Latin1};
// What a launcher ends the other ranks with.
constexpr int kTerminated = -15;

}  // namespace

std::optional<int> RankInLabel(std::string_view line) {
  int rank = 0;
  return RE2::PartialMatch(line, *kRankLabel, &rank) ? std::optional(rank) : std::nullopt;
}

void RankReader::Read(std::string_view line) {
  int rank = 0;
  int status = 0;
  if (RE2::PartialMatch(line, *kTorchrunRank, &rank)) {
    last_named_ = rank;
  } else if (last_named_ && RE2::PartialMatch(line, *kTorchrunStatus, &status)) {
    if (status != kTerminated) Add({.rank = *last_named_, .by_signal = status < 0});
    last_named_.reset();
  } else if (RE2::PartialMatch(line, *kLightningChild, &rank, &status)) {
    Add({.rank = rank, .is_local = true, .by_signal = status < 0});
  } else if (std::string_view signal; RE2::PartialMatch(line, *kSpawned, &rank, &signal)) {
    Add({.rank = rank, .is_local = true, .by_signal = !signal.empty()});
  } else if (RE2::PartialMatch(line, *kLightningStart)) {
    findings_.command_is_a_rank = true;
  }
}

void RankReader::Add(RankDeath death) {
  if (findings_.deaths.size() < kMostDeaths) findings_.deaths.push_back(death);
}

}  // namespace trainshed::worker
