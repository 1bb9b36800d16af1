#include "worker/trainer/engine/eviction.h"

#include <algorithm>
#include <cstddef>
#include <limits>
#include <span>
#include <utility>

namespace trainshed::trainer {
namespace {

constexpr int kNever = std::numeric_limits<int>::max();
// Each repeated recipe adds operations to the program, however little work they do.
constexpr size_t kMostEventsForStep = 12;
constexpr int kMostPlays = 8;

class PassPlayer {
 public:
  PassPlayer(const PassGraph& graph, Bytes limit, const EvictionRule& rule, int64_t& patience)
      : graph_(graph),
        limit_(limit),
        rule_(rule),
        patience_(patience),
        values_(graph.values.size()),
        recipes_(graph.recipes.size()),
        end_of_values_(static_cast<int>(values_.size())),
        end_of_recipes_(static_cast<int>(recipes_.size())) {
    for (size_t id = 0; id < values_.size(); ++id) {
      values_[id].next_step = graph.values[id].steps.front();
    }
  }

  std::optional<std::vector<PassEvent>> Play(double most_work) {
    for (; now_ < std::ssize(graph_.steps); ++now_) {
      while (finished_ < std::ssize(recipes_) && graph_.recipes[finished_].nodes.back() < now_) {
        ++finished_;
      }
      for (int recipe = FirstMissing(); recipe >= 0; recipe = FirstMissing()) {
        most_work -= graph_.recipes[recipe].work;
        if (most_work < 0 || events_.size() > kMostEventsForStep * graph_.steps.size()) {
          return std::nullopt;
        }
        if (!Repeat(recipe)) {
          crowded_step_ = now_;
          return std::nullopt;
        }
      }
      if (!TakeStep()) return std::nullopt;
    }
    return std::move(events_);
  }

  // After Play has failed, the step before which there was no room to repeat a recipe, or 0.
  int crowded_step() const { return crowded_step_; }

 private:
  struct ValueState {
    bool held = false;
    int next_step = kNever;  // The next that uses it.
    // The rest is set by LookAhead.
    int needed_at = kNever;  // By a step, or to make a dropped value that is needed then.
    int useful_at = kNever;  // The same, if all else were dropped.
    double work_after = 0;   // Of the longest chain of dropped and needed values made from it.
  };
  struct RecipeState {
    int needed_at = kNever;
    double work_before = 0;  // Of it and the longest chain of dropped values that leads to it.
    double extra_work = 0;   // The same, without what has to be repeated anyway.
  };

  void Hold(int id, bool held) {
    if (std::exchange(values_[id].held, held) == held) return;
    held_bytes_ += held ? graph_.values[id].size : -graph_.values[id].size;
  }

  // The earliest recipe that must be repeated before the current step, or -1. All its inputs are
  // held. Taking them in this order needs no more memory than the forward pass did.
  int FirstMissing() {
    missing_.clear();
    const auto note = [&](const std::vector<int>& values) {
      for (const int id : values) {
        if (values_[id].held || graph_.values[id].steps.front() >= now_) continue;
        missing_.push_back(graph_.values[id].recipe);
        std::ranges::push_heap(missing_);
      }
    };
    note(graph_.steps[now_].values);
    int first = -1;
    while (!missing_.empty()) {
      std::ranges::pop_heap(missing_);
      const int recipe = missing_.back();
      missing_.pop_back();
      if (std::exchange(first, recipe) != recipe) note(graph_.recipes[recipe].inputs);
    }
    return first;
  }

  bool Repeat(int index) {
    const PassGraph::Recipe& recipe = graph_.recipes[index];
    Bytes size = graph_.steps[now_].before + recipe.scratch;
    for (const int id : recipe.outputs) {
      Hold(id, false);
      size += graph_.values[id].size;
    }
    if (!recipe.repeatable || !MakeRoom(size, index)) return false;
    for (const int id : recipe.outputs) Hold(id, true);
    events_.push_back({now_, index});
    return true;
  }

  bool TakeStep() {
    const PassGraph::Step& step = graph_.steps[now_];
    for (const int id : step.values) Hold(id, true);
    if (!MakeRoom(step.during, kNever)) return false;
    for (const int id : step.values) {
      const std::vector<int>& steps = graph_.values[id].steps;
      const auto next = std::ranges::upper_bound(steps, now_);
      values_[id].next_step = next == steps.end() ? kNever : *next;
    }
    events_.push_back({now_});
    ForgetTheEnd();
    return true;
  }

  // The backward pass leaves the latest recipes and values behind for good.
  void ForgetTheEnd() {
    const auto used = [&](int id) { return values_[id].next_step != kNever; };
    while (finished_ == std::ssize(recipes_) && end_of_recipes_ > 0) {
      const PassGraph::Recipe& recipe = graph_.recipes[end_of_recipes_ - 1];
      if (std::ranges::any_of(recipe.outputs, used)) break;
      for (const int id : recipe.outputs) Hold(id, false);
      --end_of_recipes_;
    }
    while (end_of_values_ > 0 && graph_.values[end_of_values_ - 1].recipe >= end_of_recipes_) {
      --end_of_values_;
    }
  }

  // For `size` beside what is held. `running` is the recipe that is being repeated, or kNever.
  bool MakeRoom(Bytes size, int running) {
    while (held_bytes_ + size > limit_) {
      patience_ -= end_of_values_ + end_of_recipes_;
      if (patience_ <= 0) return false;
      LookAhead();
      int victim = -1;
      std::pair<bool, double> lowest;
      for (int id = 0; id < end_of_values_; ++id) {
        const ValueState& value = values_[id];
        if (!value.held) continue;
        if (value.useful_at == kNever) {
          Hold(id, false);
          continue;
        }
        // What the current step waits for goes last, and only if its turn is still to come.
        const bool awaited = value.needed_at == now_;
        if (!MayDrop(id) || (awaited && graph_.values[id].recipe < running)) continue;
        if (const std::pair rank(awaited, CostOfDropping(id)); victim < 0 || rank < lowest) {
          victim = id;
          lowest = rank;
        }
      }
      if (held_bytes_ + size <= limit_) break;
      if (victim < 0) return false;
      Hold(victim, false);
    }
    return true;
  }

  // Tiny values, such as a normalization's statistics, are never worth their recipes.
  bool MayDrop(int id) const {
    const PassGraph::Value& value = graph_.values[id];
    return value.recipe < finished_ && graph_.recipes[value.recipe].repeatable &&
           value.size > limit_ / 8192;
  }

  double CostOfDropping(int id) const {
    const ValueState& value = values_[id];
    const RecipeState& recipe = recipes_[graph_.values[id].recipe];
    double cost = recipe.extra_work + rule_.neighbours * (recipe.work_before + value.work_after);
    if (value.needed_at == kNever) cost *= rule_.unread;
    const int due = value.needed_at == kNever ? value.useful_at : value.needed_at;
    return cost / static_cast<double>(graph_.values[id].size) /
           (rule_.by_distance ? due - now_ + 1 : 1);
  }

  void LookAhead() {
    for (ValueState& value : std::span(values_).first(end_of_values_)) {
      value.needed_at = value.useful_at = value.next_step;
      value.work_after = 0;
    }
    int end = 0;
    for (int index = std::min(finished_, end_of_recipes_) - 1; index >= 0; --index) {
      const PassGraph::Recipe& recipe = graph_.recipes[index];
      int needed_at = kNever, useful_at = kNever;
      double work_after = 0;
      for (const int id : recipe.outputs) {
        useful_at = std::min(useful_at, values_[id].useful_at);
        if (values_[id].held) continue;
        needed_at = std::min(needed_at, values_[id].needed_at);
        work_after = std::max(work_after, values_[id].work_after);
      }
      recipes_[index].needed_at = needed_at;
      if (useful_at == kNever || !recipe.repeatable) continue;
      end = std::max(end, index + 1);
      for (const int id : recipe.inputs) {
        ValueState& input = values_[id];
        input.useful_at = std::min(input.useful_at, useful_at);
        if (needed_at == kNever) continue;
        input.needed_at = std::min(input.needed_at, needed_at);
        input.work_after = std::max(input.work_after, work_after + recipe.work);
      }
    }
    for (int index = 0; index < end; ++index) {
      const PassGraph::Recipe& recipe = graph_.recipes[index];
      double before = 0, extra = 0;
      for (const int id : recipe.inputs) {
        if (values_[id].held) continue;
        const RecipeState& earlier = recipes_[graph_.values[id].recipe];
        before = std::max(before, earlier.work_before);
        extra = std::max(extra, earlier.extra_work);
      }
      RecipeState& state = recipes_[index];
      state.work_before = before + recipe.work;
      state.extra_work = state.needed_at == kNever ? extra + recipe.work : 0;
    }
  }

  const PassGraph& graph_;
  const Bytes limit_;
  const EvictionRule rule_;
  int64_t& patience_;
  std::vector<ValueState> values_;
  std::vector<RecipeState> recipes_;
  int end_of_values_, end_of_recipes_;  // Those from here on are of no more use.
  int now_ = 0;                         // The current step.
  int finished_ = 0;  // The number of recipes whose nodes have all had their steps.
  int crowded_step_ = 0;
  Bytes held_bytes_ = 0;
  std::vector<int> missing_;
  std::vector<PassEvent> events_;
};

// Has the values of a step held from the last earlier one that starts with fewer gradients, where
// there is more room to make them. False if there is none.
bool NeedSooner(PassGraph& graph, int crowded) {
  const int last_node = graph.recipes.back().nodes.back();
  for (int step = crowded - 1; step > last_node; --step) {
    for (const int id : graph.steps[crowded].values) {
      std::vector<int>& steps = graph.values[id].steps;
      const auto next = std::ranges::lower_bound(steps, step);
      if (*next == step) continue;
      steps.insert(next, step);
      graph.steps[step].values.push_back(id);
    }
    if (graph.steps[step].before < graph.steps[crowded].before) return true;
  }
  return false;
}

}  // namespace

std::optional<std::vector<PassEvent>> PlayWithin(const PassGraph& graph, Bytes limit,
                                                 const EvictionRule& rule, double most_work,
                                                 int64_t& patience) {
  PassGraph amended = graph;
  for (int play = 0; play < kMostPlays; ++play) {
    PassPlayer player(amended, limit, rule, patience);
    if (auto events = player.Play(most_work)) return events;
    if (patience <= 0 || player.crowded_step() == 0) break;
    if (!NeedSooner(amended, player.crowded_step())) break;
  }
  return std::nullopt;
}

}  // namespace trainshed::trainer
