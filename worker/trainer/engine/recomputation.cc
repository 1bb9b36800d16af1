#include "worker/trainer/engine/recomputation.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "worker/trainer/engine/eviction.h"

namespace trainshed::trainer {
namespace {

// With this many more forward passes a step takes about four times as long. Memory that is saved
// beyond that is little, and dear.
constexpr double kMostForwardPasses = 8;

// For each search: a second or two, which only models of thousands of layers use up.
constexpr int64_t kPatience = 300'000'000;
// Cancelling takes time by the square of this.
constexpr size_t kMostEventsToCancel = 30'000;

// The first is the best at meeting a low limit.
constexpr EvictionRule kRules[] = {{.neighbours = 1, .unread = 1, .by_distance = false},
                                   {.neighbours = 1, .unread = 0, .by_distance = true},
                                   {.neighbours = 0.1, .unread = 1, .by_distance = true},
                                   {.neighbours = 0.01, .unread = 0.1, .by_distance = false}};

double ForwardWork(const PassGraph& graph) {
  double work = 1;
  for (const PassGraph::Recipe& recipe : graph.recipes) work += recipe.work;
  return work;
}

// A row of events, with the memory that is alive at each. A value lives from each time that it is
// made to its last use before the next.
class Timeline {
 public:
  Timeline(const PassGraph& graph, std::vector<PassEvent> events)
      : graph_(graph),
        events_(std::move(events)),
        cancelled_(events_.size()),
        touches_(graph.values.size()),
        alive_(events_.size()) {
    for (int at = 0; at < std::ssize(events_); ++at) {
      const PassGraph::Step& step = graph.steps[events_[at].step];
      if (events_[at].recipe < 0) {
        alive_[at] = step.during;
        for (const int id : step.values) touches_[id].push_back({at, touches_[id].empty()});
        continue;
      }
      alive_[at] = step.before + RecipeAt(at).scratch;
      for (const int id : RecipeAt(at).inputs) touches_[id].push_back({at, false});
      for (const int id : RecipeAt(at).outputs) touches_[id].push_back({at, true});
    }
    for (int id = 0; id < std::ssize(touches_); ++id) Count(id, 1);
  }

  // Eviction cannot know which values will turn out to be of no use, and so leaves room unused.
  // This cancels each repetition whose values can be kept in that room, the dearest first.
  void CancelWhatFits(Bytes limit) {
    if (events_.size() > kMostEventsToCancel) return;
    std::multimap<double, int> by_worth;
    for (int at = 0; at < std::ssize(events_); ++at) {
      if (events_[at].recipe < 0) continue;
      Bytes size = 1;
      for (const int id : RecipeAt(at).outputs) size += graph_.values[id].size;
      by_worth.emplace(-RecipeAt(at).work / static_cast<double>(size), at);
    }
    for (const auto& [worth, at] : by_worth) {
      if (cancelled_[at]) continue;
      std::vector<int> cancelled = {at};
      SetCancelled(at, true);
      for (size_t i = 0; i < cancelled.size(); ++i) CancelIdleMakers(cancelled[i], cancelled);
      if (std::ranges::max(alive_) <= limit) continue;
      for (const int undone : cancelled) SetCancelled(undone, false);
    }
  }

  RecomputingPass Result() const {
    RecomputingPass pass{.peak = std::ranges::max(alive_)};
    for (int at = 0; at < std::ssize(events_); ++at) {
      if (events_[at].recipe < 0 || cancelled_[at]) continue;
      pass.recomputation.push_back({events_[at].step, RecipeAt(at).nodes.back()});
      pass.repeated_work += RecipeAt(at).work;
    }
    pass.repeated_work /= ForwardWork(graph_);
    return pass;
  }

 private:
  struct Touch {
    int at;
    bool makes;
  };

  const PassGraph::Recipe& RecipeAt(int at) const { return graph_.recipes[events_[at].recipe]; }

  // Adds the value's size, `times` over, wherever it is alive.
  void Count(int id, int times) {
    const Bytes size = times * graph_.values[id].size;
    int from = 0;
    for (const auto [at, makes] : touches_[id]) {
      if (cancelled_[at]) continue;
      for (from = makes ? at : from; from <= at; ++from) alive_[from] += size;
    }
  }

  void SetCancelled(int at, bool cancelled) {
    const auto count = [&](int times) {
      for (const int id : RecipeAt(at).inputs) Count(id, times);
      for (const int id : RecipeAt(at).outputs) Count(id, times);
    };
    count(-1);
    cancelled_[at] = cancelled;
    count(1);
  }

  // Whether nothing reads what a repetition makes, other than tiny values that were never dropped.
  bool IsIdle(int at, int except) const {
    return std::ranges::none_of(RecipeAt(at).outputs, [&](int id) {
      if (graph_.values[id].size < graph_.values[except].size / 64) return false;
      const auto next = std::ranges::find_if(
          touches_[id], [&](const Touch& touch) { return touch.at > at && !cancelled_[touch.at]; });
      return next != touches_[id].end() && !next->makes;
    });
  }

  // Cancels the repetitions that only served the one `at`, and lists them.
  void CancelIdleMakers(int at, std::vector<int>& cancelled) {
    for (const int id : RecipeAt(at).inputs) {
      int maker = 0;
      for (const Touch& touch : touches_[id]) {
        if (touch.at < at && touch.makes && !cancelled_[touch.at]) maker = touch.at;
      }
      if (events_[maker].recipe < 0 || !IsIdle(maker, id)) continue;
      SetCancelled(maker, true);
      cancelled.push_back(maker);
    }
  }

  const PassGraph& graph_;
  const std::vector<PassEvent> events_;
  std::vector<bool> cancelled_;
  std::vector<std::vector<Touch>> touches_;  // By value.
  std::vector<Bytes> alive_;
};

}  // namespace

std::optional<RecomputingPass> RecomputeWithin(const PassGraph& graph, Bytes limit) {
  std::optional<RecomputingPass> best;
  int64_t patience = kPatience;
  for (const EvictionRule& rule : kRules) {
    // Cancelling seldom saves half.
    const double passes = std::min(kMostForwardPasses, best ? 2 * best->repeated_work : HUGE_VAL);
    auto events = PlayWithin(graph, limit, rule, passes * ForwardWork(graph), patience);
    if (!events) continue;
    Timeline timeline(graph, *std::move(events));
    timeline.CancelWhatFits(limit);
    RecomputingPass pass = timeline.Result();
    if (!best || pass.repeated_work < best->repeated_work) best = std::move(pass);
  }
  return best;
}

RecomputingPass RecomputeMost(const PassGraph& graph) {
  std::vector<PassEvent> best;
  best.reserve(graph.steps.size());
  Bytes too_little = 1;
  for (const PassGraph::Step& step : graph.steps) {
    best.push_back({static_cast<int>(best.size())});
    Bytes size = step.during;
    for (const int id : step.values) size += graph.values[id].size;
    too_little = std::max(too_little, size);
  }
  Bytes enough = Timeline(graph, best).Result().peak;
  int64_t patience = kPatience;
  while (patience > 0 && enough > too_little + too_little / 50 + 1) {
    const Bytes limit = std::llround(std::sqrt(too_little) * std::sqrt(enough));
    auto events =
        PlayWithin(graph, limit, kRules[0], kMostForwardPasses * ForwardWork(graph), patience);
    (events ? enough : too_little) = limit;
    if (events) best = *std::move(events);
  }
  Timeline timeline(graph, std::move(best));
  timeline.CancelWhatFits(enough);
  return timeline.Result();
}

}  // namespace trainshed::trainer
