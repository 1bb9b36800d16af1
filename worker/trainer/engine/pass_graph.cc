#include "worker/trainer/engine/pass_graph.h"

#include <algorithm>
#include <numeric>
#include <type_traits>
#include <utility>

namespace trainshed::trainer {
namespace {

// Roughly what a core or a GPU could compute while it moves a byte.
constexpr double kWorkForByte = 8;

double ArithmeticOf(const Op& op) {
  return op.Visit([](const auto& specific) {
    using Kind = std::decay_t<decltype(specific)>;
    if constexpr (std::is_same_v<Kind, Gemm>) {
      return 2 * static_cast<double>(specific.m * specific.n) * static_cast<double>(specific.k);
    } else if constexpr (std::is_same_v<Kind, Convolution> ||
                         std::is_same_v<Kind, ConvolutionBackward>) {
      const Window& w = specific.window;
      return 2 * static_cast<double>(specific.images) * w.out_height * w.out_width * w.window_h *
             w.window_w * w.channels * specific.filters / specific.groups;
    } else if constexpr (std::is_same_v<Kind, Recurrent>) {
      return 2.0 * GatesOf(specific.cell) * specific.pass_count *
             static_cast<double>(specific.sequences * specific.steps) *
             static_cast<double>(specific.units * specific.units);
    } else if constexpr (std::is_same_v<Kind, Attention>) {
      return 2 * static_cast<double>(specific.sequences * specific.heads * specific.queries) *
             static_cast<double>(specific.keys * (specific.key_size + specific.value_size));
    } else {
      return 0.0;
    }
  });
}

void AddOnce(std::vector<int>& list, int item) {
  if (std::ranges::find(list, item) == list.end()) list.push_back(item);
}

class PassReader {
 public:
  PassReader(const Recording& recording, const std::vector<StepStart>& starts, int nodes)
      : recording_(recording),
        starts_(starts),
        nodes_(nodes),
        steps_of_buffer_(recording.buffers.size()),
        leaders_(nodes),
        recipe_of_node_(nodes) {
    graph_.steps.resize(starts.size());
    std::iota(leaders_.begin(), leaders_.end(), 0);
  }

  PassGraph Read(const std::vector<int>& gradient_buffers) && {
    ListUses();
    FormRecipes();
    const std::vector<Bytes> others = ListValues();
    for (const int buffer : gradient_buffers) {
      if (MakerOf(buffer) < nodes_) RecipeOf(MakerOf(buffer)).repeatable = false;
    }
    MeasureSteps(others);
    return std::move(graph_);
  }

 private:
  int operations() const { return static_cast<int>(recording_.operations.size()); }
  int EndOf(int step) const {
    return step + 1 < std::ssize(starts_) ? starts_[step + 1].operation : operations();
  }
  // The step that asked for the buffer.
  int MakerOf(int buffer) const {
    const auto after = std::ranges::upper_bound(starts_, buffer, {}, &StepStart::buffer);
    return static_cast<int>(after - starts_.begin()) - 1;
  }
  PassGraph::Recipe& RecipeOf(int node) { return graph_.recipes[recipe_of_node_[node]]; }

  // The last node of those that go together with this one.
  int LeaderOf(int node) {
    while (leaders_[node] != node) node = leaders_[node] = leaders_[leaders_[node]];
    return node;
  }
  void Join(int a, int b) {
    const int one = LeaderOf(a), other = LeaderOf(b);
    leaders_[std::min(one, other)] = std::max(one, other);
  }

  // The operations of joined steps all count as those of the first.
  void ListUses() {
    step_of_operation_.resize(operations());
    for (int step = 0, first = 0; step < std::ssize(starts_); ++step) {
      if (!starts_[step].joined) first = step;
      for (int i = starts_[step].operation; i < EndOf(step); ++i) {
        step_of_operation_[i] = first;
        for (const int buffer : recording_.operations[i].buffers) {
          std::vector<int>& steps = steps_of_buffer_[buffer];
          if (steps.empty() || steps.back() != first) steps.push_back(first);
        }
      }
    }
  }

  void FormRecipes() {
    for (int node = 0; node < nodes_; ++node) {
      const StepStart& start = starts_[node];
      if (start.joined) Join(node - 1, node);
      // A node that emits nothing only passes its input on, and any other writes its output.
      if (start.output >= 0 && EndOf(node) > start.operation) Join(MakerOf(start.output), node);
    }
    for (int buffer = 0; buffer < starts_[nodes_].buffer; ++buffer) {
      const std::vector<int>& steps = steps_of_buffer_[buffer];
      if (!steps.empty() && steps.front() < nodes_) Join(MakerOf(buffer), steps.front());
    }
    for (int node = 0; node < nodes_; ++node) {
      if (LeaderOf(node) != node) continue;
      recipe_of_node_[node] = static_cast<int>(graph_.recipes.size());
      graph_.recipes.emplace_back();
    }
    for (int node = 0; node < nodes_; ++node) {
      recipe_of_node_[node] = recipe_of_node_[LeaderOf(node)];
      RecipeOf(node).nodes.push_back(node);
    }
  }

  // Returns, for each operation, the size of the buffers alive there that are not values.
  std::vector<Bytes> ListValues() {
    std::vector<Bytes> others(operations() + 2);
    for (int buffer = 0; buffer < std::ssize(steps_of_buffer_); ++buffer) {
      const std::vector<int>& steps = steps_of_buffer_[buffer];
      if (steps.empty()) continue;
      const Block& block = recording_.buffers[buffer];
      const Bytes size = Aligned(block.size);
      if (steps.size() > 1 && steps.front() < nodes_) {
        AddValue(size, steps);
        continue;
      }
      // Repeating the node would swap a buffer that only the backward pass fills for an empty one.
      if (steps.size() > 1 && MakerOf(buffer) < nodes_) {
        RecipeOf(MakerOf(buffer)).repeatable = false;
      }
      others[block.first_use] += size;
      others[block.last_use + 1] -= size;
      for (int step = steps.front() + 1; step <= steps.back(); ++step) {
        graph_.steps[step].before += size;
      }
    }
    std::partial_sum(others.begin(), others.end(), others.begin());
    return others;
  }

  void AddValue(Bytes size, const std::vector<int>& steps) {
    const auto value = static_cast<int>(graph_.values.size());
    PassGraph::Recipe& recipe = RecipeOf(steps.front());
    graph_.values.push_back({size, recipe_of_node_[steps.front()], steps});
    recipe.outputs.push_back(value);
    for (const int step : steps) {
      graph_.steps[step].values.push_back(value);
      if (step >= nodes_ || &RecipeOf(step) == &recipe) continue;
      AddOnce(RecipeOf(step).inputs, value);
      // A reader of a half-made value would find another in its place when it is repeated.
      if (step < recipe.nodes.back()) recipe.repeatable = RecipeOf(step).repeatable = false;
    }
  }

  void MeasureSteps(const std::vector<Bytes>& others) {
    for (int i = 0; i < operations(); ++i) {
      const auto& [op, buffers] = recording_.operations[i];
      const int step = step_of_operation_[i];
      const Bytes size = others[i] + Aligned(op.workspace_bytes);
      graph_.steps[step].during = std::max(graph_.steps[step].during, size);
      if (step >= nodes_) continue;
      PassGraph::Recipe& recipe = RecipeOf(step);
      recipe.scratch = std::max(recipe.scratch, size);
      recipe.work += ArithmeticOf(op);
      for (const int buffer : buffers) {
        recipe.work += kWorkForByte * static_cast<double>(recording_.buffers[buffer].size);
      }
    }
    for (PassGraph::Step& step : graph_.steps) step.during = std::max(step.during, step.before);
  }

  const Recording& recording_;
  const std::vector<StepStart>& starts_;
  const int nodes_;
  std::vector<std::vector<int>> steps_of_buffer_;
  std::vector<int> step_of_operation_, leaders_, recipe_of_node_;
  PassGraph graph_;
};

}  // namespace

PassGraph MakePassGraph(const Recording& recording, const std::vector<StepStart>& starts, int nodes,
                        const std::vector<int>& gradient_buffers) {
  return PassReader(recording, starts, nodes).Read(gradient_buffers);
}

}  // namespace trainshed::trainer
