#include "worker/trainer/engine/recomputation.h"

#include <gtest/gtest.h>

#include <optional>
#include <random>
#include <vector>

#include "worker/trainer/engine/packing.h"

namespace trainshed::trainer {
namespace {

// Each node makes 1 MiB from the node before, and its own backward step reads that.
PassGraph Chain(int nodes) {
  PassGraph graph;
  graph.steps.resize(2 * nodes + 1);
  for (int node = 0; node < nodes; ++node) {
    graph.values.push_back({MiB(1), node, {node, node + 1, 2 * nodes - node}});
    for (const int step : graph.values.back().steps) graph.steps[step].values.push_back(node);
    graph.recipes.push_back({.nodes = {node}, .outputs = {node}, .work = 1e6});
    if (node > 0) graph.recipes.back().inputs = {node - 1};
  }
  return graph;
}

// Negative if the limit cannot be met.
double WorkWithin(const PassGraph& graph, Bytes limit) {
  const std::optional<RecomputingPass> pass = RecomputeWithin(graph, limit);
  if (!pass) return -1;
  EXPECT_LE(pass->peak, limit);
  return pass->repeated_work;
}

TEST(RecomputationTest, RepeatsLittleMoreThanWhatDoesNotFit) {
  const PassGraph chain = Chain(100);
  EXPECT_EQ(WorkWithin(chain, MiB(100)), 0);
  for (const int kept : {99, 80, 50, 30, 20}) {
    EXPECT_NEAR(WorkWithin(chain, MiB(kept)), 1 - kept / 100.0, kept > 20 ? 0.02 : 0.2) << kept;
  }
}

TEST(RecomputationTest, NestsWhenOneRepetitionIsNotEnough) {
  // Repeating each node once takes 14 MiB, and a new start for each step takes 50 passes.
  const double work = WorkWithin(Chain(100), MiB(8));
  EXPECT_GT(work, 1);
  EXPECT_LT(work, 3.5);
  const RecomputingPass most = RecomputeMost(Chain(100));
  EXPECT_LE(most.peak, MiB(6));
  EXPECT_LE(most.repeated_work, 8);
  EXPECT_LT(WorkWithin(Chain(100), MiB(1)), 0);
}

TEST(RecomputationTest, DropsCheapValuesAndNeverThoseThatCannotBeRepeated) {
  PassGraph chain = Chain(60);
  for (int node = 0; node < 60; node += 3) {
    chain.recipes[node].work *= 100;
    chain.recipes[node + 1].repeatable = false;
  }
  const Recomputation chosen =
      RecomputeWithin(chain, MiB(45)).value_or(RecomputingPass()).recomputation;
  EXPECT_FALSE(chosen.empty());
  for (const Repetition& repetition : chosen) EXPECT_EQ(repetition.node % 3, 2);
  EXPECT_LT(WorkWithin(chain, MiB(19)), 0);
}

TEST(RecomputationTest, MakesAValueEarlyIfGradientsLeaveNoRoomLater) {
  PassGraph chain = Chain(12);
  // Step 14 pushes all else out, and the first node cannot run beside the last steps' gradients.
  chain.recipes[0].scratch = chain.steps[0].during = MiB(8);
  chain.steps[14].during = MiB(9);
  for (int step = 23; step <= 24; ++step)
    chain.steps[step].before = chain.steps[step].during = MiB(4);
  EXPECT_GT(WorkWithin(chain, MiB(10)), 0);
}

TEST(PackingTest, FindsAnOrderWithoutTheGapThatLargestFirstLeaves) {
  // The two long ones must lie at opposite ends, with the short ones against them in turn.
  std::vector<Block> blocks = {{MiB(5), 0, 0}, {MiB(3), 0, 1}, {MiB(2), 1, 2}, {MiB(6), 2, 2}};
  blocks.push_back({MiB(3), 1, 1});
  EXPECT_EQ(Pack(blocks, 0), MiB(8));
}

TEST(PackingTest, BlocksThatShrinkFitWhereTheirGuideDid) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): to be repeatable.
  for (int round = 0; round < 20; ++round) {
    std::vector<Block> full(100);
    for (Block& block : full) {
      const auto first = static_cast<int>(random() % 100);
      block = {KiB(1 + static_cast<int>(random() % 1000)), first,
               first + static_cast<int>(random() % 30)};
    }
    std::vector<Block> shrunk = full;
    for (Block& block : shrunk) block.size -= static_cast<Bytes>(random() % 2) * (block.size / 64);
    const Offset end = Pack(full, 0);
    EXPECT_LE(Pack(shrunk, 0, full), end);
  }
}

}  // namespace
}  // namespace trainshed::trainer
