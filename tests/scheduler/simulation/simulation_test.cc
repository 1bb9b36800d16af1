// TRAINSHED_SEED replays one seed, and TRAINSHED_SEEDS says how many to run in each setting.
#include "tests/scheduler/simulation/simulation.h"

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"

namespace trainshed::scheduler::simulation {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

// `kinds` must each have happened in every run, or the run shows too little.
void RunSeeds(Setting setting, std::vector<std::string> kinds) {
  const char* one = std::getenv("TRAINSHED_SEED");
  const char* count = std::getenv("TRAINSHED_SEEDS");
  const uint64_t first = one == nullptr ? 1 : std::stoull(one);
  const uint64_t last = one != nullptr || count == nullptr ? first : std::stoull(count);
  kinds.insert(kinds.end(),
               {"start", "restart", "rest", "stop 1", "ending 0", "ending 1", "ending 2"});
  for (uint64_t seed = first; seed <= last; ++seed) {
    SCOPED_TRACE(absl::StrCat("to replay: TRAINSHED_SEED=", seed));
    Simulation simulation(setting, seed);
    simulation.Run(100'000);
    ASSERT_THAT(simulation.breaches(), IsEmpty());
    std::map<std::string, int> tally = simulation.tally();
    for (const std::string& kind : kinds) EXPECT_GE(tally[kind], 10) << kind;
  }
}

TEST(SimulationTest, AHostKeepsThePromises) {
  RunSeeds(Setting::kHost, {"grow", "shrink", "stop 2", "stop 3", "stop 4"});
}

TEST(SimulationTest, AHostWithGpusKeepsThePromises) {
  RunSeeds(Setting::kHostWithGpus,
           {"grow", "shrink", "start on a GPU", "grow on a GPU", "shrink on a GPU", "stop 2",
            "stop 3", "stop 4", "park 2", "restore"});
}

TEST(SimulationTest, AClusterKeepsThePromises) { RunSeeds(Setting::kCluster, {"start on a GPU"}); }

TEST(SimulationTest, ASchedulerThatWaitsForEveryNeighbourToEndIsCaught) {
  Simulation simulation(Setting::kHost, /*seed=*/1, /*pause_limit=*/absl::InfiniteDuration());
  simulation.Run(100'000);
  EXPECT_THAT(simulation.breaches(), Contains(HasSubstr("promise 10")));
}

}  // namespace
}  // namespace trainshed::scheduler::simulation
