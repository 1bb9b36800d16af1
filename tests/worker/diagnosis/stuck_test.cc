// Which process of a hung job is the one that the others wait for.
#include "worker/diagnosis/stuck.h"

#include "gtest/gtest.h"

namespace trainshed::worker {
namespace {

// A process whose main thread is on `line` of the user's script, and below that in PyTorch's files.
PythonProcess StandingAt(int pid, int line, const std::vector<std::string>& in_torch = {}) {
  PythonThread thread;
  for (const std::string& file : in_torch)
    thread.frames.push_back({"/env/lib/python3.12/site-packages/torch/" + file, 1, "f"});
  thread.frames.push_back({"/home/ann/train.py", line, "<module>"});
  return {.pid = pid, .parent = 1, .threads = {thread}};
}

PythonProcess AsRank(int rank, PythonProcess process) {
  process.rank = rank;
  return process;
}

TEST(FindStuckTest, TheRankThatIsNotInACollective) {
  const Stuck stuck = FindStuck({StandingAt(1, 40, {"multiprocessing/spawn.py"}),
                                 AsRank(0, StandingAt(2, 20, {"distributed/distributed_c10d.py"})),
                                 AsRank(1, StandingAt(3, 12))});
  EXPECT_EQ(stuck.who, "rank 1");
  EXPECT_EQ(stuck.location, "/home/ann/train.py:12");
}

TEST(FindStuckTest, TheRankThatStandsApartFromThoseThatWaitForAGpu) {
  EXPECT_EQ(FindStuck({AsRank(0, StandingAt(2, 20)), AsRank(1, StandingAt(3, 20)),
                       AsRank(2, StandingAt(4, 12))})
                .who,
            "rank 2");
}

TEST(FindStuckTest, NobodyIsBlamedWhenAllAreAlike) {
  const Stuck stuck = FindStuck({AsRank(0, StandingAt(2, 20)), AsRank(1, StandingAt(3, 20))});
  EXPECT_EQ(stuck.who, "");
  EXPECT_EQ(stuck.location, "/home/ann/train.py:20");
  EXPECT_EQ(FindStuck({}).who, "");
  EXPECT_EQ(FindStuck({{.pid = 1, .problem = "not allowed"}}).location, "");
}

TEST(FindStuckTest, GeneratedCodeAndOurOwnLauncherAreNotTheUsers) {
  const PythonThread launcher = {
      .frames = {{"/job/.trainshed/site-packages/trainshed_bootstrap.py", 9, "main"},
                 {"<string>", 1, "<module>"}}};
  PythonProcess kernel = StandingAt(2, 12);
  kernel.threads[0].frames.insert(kernel.threads[0].frames.begin(), {"<string>", 3, "__init__"});
  const Stuck stuck = FindStuck({{.pid = 1, .threads = {launcher}}, kernel});
  EXPECT_EQ(stuck.who, "");
  EXPECT_EQ(stuck.location, "/home/ann/train.py:12");
}

TEST(FindStuckTest, ALoaderWorkerOnlyIfItIsWaitedFor) {
  PythonProcess idle = StandingAt(2, 30, {"utils/data/_utils/worker.py"});
  idle.loader_worker = 0;
  PythonProcess loading = StandingAt(3, 8);
  loading.threads[0].frames.push_back(
      {"/env/lib/python3.12/site-packages/torch/utils/data/_utils/fetch.py", 1, "fetch"});
  loading.loader_worker = 1;
  Stuck stuck = FindStuck({StandingAt(1, 30, {"utils/data/dataloader.py"}), idle, loading});
  EXPECT_EQ(stuck.who, "loader worker 1");
  EXPECT_EQ(stuck.location, "/home/ann/train.py:8");
  stuck = FindStuck({StandingAt(1, 35), idle, loading});
  EXPECT_EQ(stuck.who, "");
  EXPECT_EQ(stuck.location, "/home/ann/train.py:35");
}

}  // namespace
}  // namespace trainshed::worker
