#include "server/jobs/gang_verdict.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/rpc/results.h"
#include "base/rpc/time.h"

namespace trainshed::server {
namespace {

using Result = v1::AttemptResult;

// Hundreds of ranks may say much the same, in each of many attempts.
constexpr int kMostRanksQuoted = 8;
// As in Standstill.
constexpr int kWaitsForAnother = 1;

bool LostContact(const Result& result) { return result.cause() == v1::CAUSE_COLLECTIVE_FAILURE; }
bool HungWithOthers(const Result& result) {
  return result.cause() == v1::CAUSE_HANG && result.has_standstill();
}
bool HasOwnCause(const Result& result) {
  return FailedByItself(result) && !LostContact(result) && !HungWithOthers(result);
}
bool Succeeded(const Result& result) { return result.cause() == v1::CAUSE_NONE; }

class Inquiry {
 public:
  explicit Inquiry(const store::v1::LiveAttempt& gang) : gang_(gang) {}

  GangVerdict Judge() const {
    GangVerdict verdict = Attribute();
    Result& whole = verdict.result;
    const Result& leader = Of(0);
    whole.clear_results();
    whole.clear_progress();
    if (leader.has_progress()) *whole.mutable_progress() = leader.progress();
    *whole.mutable_warnings() = leader.warnings();
    whole.set_made_progress(gang_.workers(0).result().made_progress());
    whole.set_input_bytes(leader.input_bytes());
    if (!leader.no_retry().empty()) whole.set_no_retry(leader.no_retry());
    for (int rank = 0; rank < gang_.workers_size(); ++rank) AddFigures(rank, whole);
    whole.set_is_verdict(true);
    return verdict;
  }

 private:
  const Result& Of(int rank) const { return *EndingOf(gang_.workers(rank)); }

  std::optional<int> First(absl::FunctionRef<bool(const Result&)> matches) const {
    std::optional<int> first;
    for (int rank = 0; rank < gang_.workers_size(); ++rank) {
      if (matches(Of(rank)) && (!first || IsBefore(rank, *first))) first = rank;
    }
    return first;
  }

  bool IsBefore(int rank, int other) const {
    return FromProto(Of(rank).failure_time()) < FromProto(Of(other).failure_time());
  }

  GangVerdict Attribute() const {
    if (const std::optional<int> rank = First(HasOwnCause)) return {Of(*rank), rank};
    const bool ended_itself =
        !gang_.has_stop() || gang_.stop().kind() == store::v1::STOP_KIND_WORKER_FAILED;
    const std::optional<int> stopped = First(&Result::obeyed_stop);
    // Whoever hears an order to stop last may lose contact first.
    if (stopped && !ended_itself) return {Of(*stopped)};
    if (const std::optional<int> rank = First(HungWithOthers)) return FindWhoWasAwaited(*rank);
    if (const std::optional<int> rank = First(LostContact)) return FindWhoWasAwaited(*rank);
    return {stopped ? WorkerLostResult("one of its pods was told to end") : Of(0)};
  }

  // `waiter` was the first to hang or to lose contact.
  GangVerdict FindWhoWasAwaited(int waiter) const {
    Result result = Of(waiter);
    const bool hung = HungWithOthers(result);
    const bool waited = hung || absl::StrContainsIgnoreCase(result.summary(), "timed out");
    const std::optional<int> odd = waited ? FindOddStandstill() : std::nullopt;
    std::optional<int> left = First(Succeeded);
    if (left && !IsBefore(*left, waiter)) left.reset();
    const auto blame = [&](int rank, std::string summary) {
      result.add_evidence(absl::StrCat("rank ", waiter, ": ", result.summary()));
      result.set_summary(std::move(summary));
      result.clear_process_rank();
      if (Of(rank).has_process_rank()) result.set_process_rank(Of(rank).process_rank());
      return GangVerdict{result, rank};
    };
    if (odd && (!left || Of(*odd).standstill().suspicion() > kWaitsForAnother)) {
      if (HungWithOthers(Of(*odd))) return {Of(*odd), odd};
      const std::string& location = Of(*odd).standstill().location();
      result.set_cause(v1::CAUSE_HANG);
      return blame(*odd, absl::StrCat("The job hung until the other ranks gave up waiting",
                                      location.empty() ? "" : ", at ", location, "."));
    }
    if (left) return blame(*left, "It exited with 0 while the other ranks still needed it.");
    return {result, hung ? std::nullopt : std::optional(waiter)};
  }

  // The one rank that waits for nobody, or else stands where the fewest others do.
  std::optional<int> FindOddStandstill() const {
    std::map<std::string_view, int> company;
    for (int rank = 0; rank < gang_.workers_size(); ++rank) {
      if (Of(rank).has_standstill()) ++company[Of(rank).standstill().location()];
    }
    std::vector<std::tuple<int, int, int>> suspects;
    for (int rank = 0; rank < gang_.workers_size(); ++rank) {
      if (!Of(rank).has_standstill()) continue;
      const v1::Standstill& standstill = Of(rank).standstill();
      suspects.emplace_back(-standstill.suspicion(), company[standstill.location()], rank);
    }
    if (suspects.empty()) return std::nullopt;
    std::ranges::sort(suspects);
    const auto [suspicion, others, rank] = suspects[0];
    const bool is_tied = suspects.size() > 1 && std::get<0>(suspects[1]) == suspicion &&
                         std::get<1>(suspects[1]) == others;
    return is_tied ? std::nullopt : std::optional(rank);
  }

  void AddFigures(int rank, Result& whole) const {
    const Result& own = Of(rank);
    whole.set_peak_host_bytes(std::max(whole.peak_host_bytes(), own.peak_host_bytes()));
    for (int gpu = 0; gpu < own.peak_gpu_bytes_size(); ++gpu) {
      if (gpu == whole.peak_gpu_bytes_size()) whole.add_peak_gpu_bytes(0);
      whole.set_peak_gpu_bytes(gpu, std::max(whole.peak_gpu_bytes(gpu), own.peak_gpu_bytes(gpu)));
    }
    if (FromProto(own.run_time()) > FromProto(whole.run_time())) {
      *whole.mutable_run_time() = own.run_time();
    }
    for (const std::string& warning : own.warnings()) {
      if (whole.warnings_size() < kMostRanksQuoted &&
          std::ranges::count(Of(0).warnings(), warning) == 0) {
        whole.add_warnings(absl::StrCat("Rank ", rank, ": ", warning));
      }
    }
  }

  const store::v1::LiveAttempt& gang_;
};

// People count a job's processes, of which a node may have several.
std::string NameRank(int rank, const std::string& node, const Result& result, int gpus) {
  const std::string place = node.empty() ? "" : " on node " + node;
  if (result.has_process_rank() && result.process_rank() != rank) {
    return absl::StrCat("Rank ", result.process_rank(), place, " (node rank ", rank, ")");
  }
  const bool is_process = result.has_process_rank() || gpus <= 1;
  return absl::StrCat(is_process ? "Rank " : "Node rank ", rank, place);
}

}  // namespace

const Result* EndingOf(const store::v1::LiveWorker& worker) {
  return worker.has_ending() ? &worker.ending() : worker.has_result() ? &worker.result() : nullptr;
}

bool FailedByItself(const Result& result) { return !Succeeded(result) && !result.obeyed_stop(); }

bool IsCauseKnown(const store::v1::LiveAttempt& gang) {
  return std::ranges::any_of(gang.workers(), [](const store::v1::LiveWorker& worker) {
    return EndingOf(worker) != nullptr && HasOwnCause(*EndingOf(worker));
  });
}

GangVerdict JudgeGang(const store::v1::LiveAttempt& gang) { return Inquiry(gang).Judge(); }

Result ResultOfAttempt(const store::v1::LiveAttempt& live, int gpus) {
  const Result& leader = live.workers(0).result();
  if (live.workers_size() == 1) return leader;
  const GangVerdict verdict = JudgeGang(live);
  // Rank 0 has added what the job's files show, unless it was lost first.
  Result result = leader.is_verdict() ? leader : verdict.result;
  // A retry that has only tripped over leftovers repeats the summary of the attempt before it.
  if (verdict.rank && !result.summary().starts_with("Rank ") &&
      !result.summary().starts_with("Node rank ")) {
    const std::string name =
        NameRank(*verdict.rank, live.workers(*verdict.rank).node(), result, gpus);
    result.set_summary(absl::StrCat(name, ": ", result.summary()));
  }
  return result;
}

void DescribeRanks(const store::v1::LiveAttempt& gang, v1::Attempt& attempt) {
  if (const std::optional<int> rank = JudgeGang(gang).rank) attempt.set_failed_rank(*rank);
  int quoted = 0;
  for (v1::Rank& rank : *attempt.mutable_ranks()) {
    const Result& own = *EndingOf(gang.workers(rank.rank()));
    rank.set_cause(own.cause());
    rank.set_peak_host_bytes(own.peak_host_bytes());
    if (!own.peak_gpu_bytes().empty()) {
      rank.set_peak_gpu_bytes(std::ranges::max(own.peak_gpu_bytes()));
    }
    if (FailedByItself(own) && quoted++ < kMostRanksQuoted) rank.set_summary(own.summary());
  }
}

}  // namespace trainshed::server
