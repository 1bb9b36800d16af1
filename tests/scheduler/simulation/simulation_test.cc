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

// `kinds` must each have happened often in every run, and the `rare` ones in some run, or the runs
// show too little.
void RunSeeds(Setting setting, std::vector<std::string> kinds, std::vector<std::string> rare = {}) {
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
    std::erase_if(rare, [&](const std::string& kind) { return tally[kind] > 0; });
  }
  EXPECT_THAT(rare, IsEmpty());
}

TEST(SimulationTest, AHostKeepsThePromises) {
  RunSeeds(Setting::kHost, {"grow", "shrink", "stop 2", "stop 3", "stop 4", "stop 6"});
}

TEST(SimulationTest, AHostWithGpusKeepsThePromises) {
  RunSeeds(Setting::kHostWithGpus,
           {"grow", "shrink", "start on a GPU", "grow on a GPU", "shrink on a GPU", "stop 2",
            "stop 3", "stop 4", "stop 6", "park 2", "restore"},
           {"park 1", "park 3", "park 4", "failed park", "hung park", "requeue unparked",
            "process lost to the driver"});
}

TEST(SimulationTest, AClusterKeepsThePromises) {
  RunSeeds(Setting::kCluster, {"start on a GPU", "stop 6"});
}

TEST(SimulationTest, ASchedulerThatWaitsForEveryNeighbourToEndIsCaught) {
  Simulation simulation(Setting::kHost, /*seed=*/1, /*pause_limit=*/absl::InfiniteDuration());
  simulation.Run(100'000);
  EXPECT_THAT(simulation.breaches(), Contains(HasSubstr("promise 10")));
}

}  // namespace
}  // namespace trainshed::scheduler::simulation
