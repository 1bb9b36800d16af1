// How evidence is weighed against other evidence, the exit status and the worker's measurements.
#include "worker/diagnosis/diagnosis.h"

#include <csignal>
#include <set>
#include <vector>

#include "absl/strings/str_split.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/worker/diagnosis/replay.h"

namespace trainshed::worker {
namespace {

using enum Cause;
using ::testing::AllOf;
using ::testing::Contains;
using ::testing::EndsWith;
using ::testing::HasSubstr;

constexpr const char* kOom = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB";
constexpr const char* kPeerLost = "RuntimeError: NCCL error: remote process exited";
constexpr const char* kDuring =
    "\nDuring handling of the above exception, another exception occurred:\n\n";

std::string Dump(std::string_view fatal, int line) {
  return absl::StrCat("Fatal Python error: ", fatal, R"(

Thread 0x00007f01 (most recent call first):
  File "/home/ada/project/monitor.py", line 5 in poll

Current thread 0x00007f02 (most recent call first):
  File "/usr/lib/python3.12/ctypes/__init__.py", line 500 in call
  File "/home/ada/project/model/augment.py", line )",
                      line, R"( in flip
  File "/home/ada/project/train.py", line 80 in <module>

Extension modules: numpy.core._multiarray_umath (total: 1)
)");
}

std::string OnRank(int rank, std::string_view log) {
  std::string labelled;
  for (const std::string_view line : absl::StrSplit(log, '\n', absl::SkipEmpty())) {
    absl::StrAppend(&labelled, "[rank", rank, "]: ", line, "\n");
  }
  return labelled;
}

Ending Stopped(Intervention intervention, int signal = SIGKILL) {
  return {.signal = signal,
          .intervention = intervention,
          .limit = absl::Seconds(90),
          .host_budget = GiB(2),
          .peak_host = MiB(2150)};
}

TEST(FoundingFailureTest, FailedCheckIsNamedWithThePythonLine) {
  const Diagnosis diagnosis =
      Replay("F plugin/heap.cc:40] Check failed: block != nullptr\n" + Dump("Aborted", 31),
             Signal(SIGABRT));
  EXPECT_EQ(diagnosis.cause, kNativeCrash);
  EXPECT_EQ(diagnosis.summary,
            "Native code aborted on its check `block != nullptr`, at model/augment.py:31.");
  EXPECT_THAT(diagnosis.advice, HasSubstr("a smaller batch is unlikely to help"));
}

TEST(FoundingFailureTest, MissingAlgorithmIsNotMemory) {
  const Diagnosis diagnosis = Replay(
      "error: local memory limit exceeded (90000) in Backward\n"
      "F dnn.cc:1] Check failed: found Unable to find a suitable algorithm for this filter\n",
      Signal(SIGABRT));
  EXPECT_EQ(diagnosis.cause, kKernelUnavailable);
}

TEST(FoundingFailureTest, WholeDataSetCopiedToTheDevice) {
  const Diagnosis diagnosis = Replay(
      "W bfc.cc:1] Allocator (GPU_0_bfc) ran out of memory trying to allocate 13.63GiB\n"
      "Limit:      12884901888\n" +
      Traceback("InternalError: Failed copying input tensor: Dst tensor is not initialized."));
  EXPECT_EQ(diagnosis.cause, kDeviceOom);
  EXPECT_EQ(diagnosis.summary,
            "One allocation of 13.63 GiB cannot fit the device (12 GiB) and looks like a whole "
            "data set, at train.py:12.");
  EXPECT_THAT(diagnosis.advice, HasSubstr("A smaller batch will not help"));
}

TEST(FoundingFailureTest, SmallCopyToAFullDeviceIsNoDataSet) {
  EXPECT_EQ(Replay("Ran out of memory trying to allocate 4.0KiB\nDst tensor is not initialized\n")
                .summary,
            "The GPU ran out of memory allocating 4 KiB.");
}

TEST(FoundingFailureTest, CpuOnlyOperationIsFoundInALongLog) {
  std::string log =
      Traceback("InvalidArgumentError: Cannot assign a device for operation emb: no") +
      "Gather: GPU CPU\nSparseApplyAdagrad: CPU\nIdentity: GPU CPU\n";
  for (int node = 0; node < 20000; ++node) absl::StrAppend(&log, "  save/Assign_", node, "\n");
  const Diagnosis diagnosis = Replay(log);
  EXPECT_EQ(diagnosis.cause, kDevicePlacement);
  EXPECT_THAT(diagnosis.summary, HasSubstr("SparseApplyAdagrad runs only on the CPU"));
}

TEST(RankingTest, SuccessIgnoresTheLog) {
  const Diagnosis diagnosis = Replay(Traceback(kOom), Exit(0));
  EXPECT_EQ(diagnosis.cause, kNone);
  EXPECT_EQ(diagnosis.advice, "");
}

TEST(RankingTest, BuriedCauseBeatsTheErrorThatFollowsIt) {
  const Diagnosis diagnosis = Replay(Traceback(kOom) + Steps(5000) + Traceback(kPeerLost, 40));
  EXPECT_EQ(diagnosis.cause, kDeviceOom);
  EXPECT_THAT(diagnosis.summary, EndsWith("train.py:12."));
  EXPECT_EQ(diagnosis.evidence.front(), kOom);
  EXPECT_THAT(diagnosis.evidence, Contains(kPeerLost));
}

TEST(RankingTest, SurvivedErrorLosesToWhatEndedTheJob) {
  const std::string survived = Traceback(kOom) + Steps(50);
  EXPECT_EQ(Replay(survived + Traceback("KeyError: 'label'")).cause, kUserError);
  EXPECT_EQ(Replay(survived + Traceback("RuntimeError: shapes differ")).cause, kUserError);
  EXPECT_EQ(Replay(survived + Traceback("OSError: No space left on device")).cause, kDiskFull);
  EXPECT_EQ(Replay(survived, Signal(SIGSEGV)).cause, kNativeCrash);
  EXPECT_EQ(Replay(survived, Signal(SIGKILL)).cause, kKilled);
  EXPECT_EQ(Replay(Traceback("KeyError: 1") + Steps(50) + Traceback(kPeerLost)).cause,
            kCollectiveFailure);
}

TEST(RankingTest, HandledErrorLosesEvenWhenRecent) {
  const std::string warning = "CUDA out of memory, retrying with half the batch\n";
  EXPECT_EQ(Replay(warning + Traceback(kPeerLost)).cause, kCollectiveFailure);
  EXPECT_EQ(Replay(warning + "no such split: val\n").cause, kUserError);
  EXPECT_EQ(Replay(warning, Signal(SIGKILL)).cause, kKilled);
  EXPECT_EQ(Replay(absl::StrCat(kOom, "\n", Traceback("KeyError: 'label'"))).cause, kUserError);
}

TEST(RankingTest, OptionalImportIsNotTheFailure) {
  EXPECT_EQ(Replay(Traceback("ModuleNotFoundError: No module named 'apex'") +
                   Traceback("RuntimeError: loss is nan", 40))
                .summary,
            "The job raised RuntimeError: loss is nan, at train.py:40.");
}

TEST(RankingTest, CauseInAChainBeatsTheErrorInItsHandler) {
  const Diagnosis diagnosis =
      Replay(Traceback(kOom) + kDuring + Traceback("NameError: name 'log' is not defined", 20));
  EXPECT_EQ(diagnosis.cause, kDeviceOom);
  EXPECT_THAT(diagnosis.summary, EndsWith("train.py:12."));
}

TEST(RankingTest, RankThatFailedFirstBeatsItsPeersAndTheLauncher) {
  const Diagnosis diagnosis = Replay(
      OnRank(1, Traceback("RuntimeError: shapes differ", 7)) + OnRank(0, Traceback(kPeerLost)) +
      OnRank(2, Traceback(kPeerLost)) +
      "Traceback (most recent call last):\n  File \"/opt/env/bin/torchrun\", line 8, in <module>\n"
      "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
      "======\ntrain.py FAILED\n  exitcode  : -6 (pid: 5)\n");
  EXPECT_EQ(diagnosis.summary,
            "The job raised RuntimeError: shapes differ, in rank 1, at train.py:7.");
}

TEST(RankingTest, PoisonedGpuContextDoesNotLookLikeMemory) {
  EXPECT_EQ(Replay("k.cu:1: block: [1,0,0], thread: [0,0,0] Assertion `i < n` failed.\n" +
                   Traceback("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED"))
                .cause,
            kUserError);
}

TEST(RankingTest, SourceLinesInATracebackAreNotEvidence) {
  EXPECT_EQ(Replay("Traceback (most recent call last):\n  File \"a.py\", line 3, in f\n"
                   "    if 'CUDA out of memory' in error:\nTypeError: not iterable\n")
                .summary,
            "The job raised TypeError: not iterable, at a.py:3.");
}

TEST(PythonTest, NamesTheDeepestFrameOfTheUsersOwn) {
  EXPECT_EQ(Replay(R"(Traceback (most recent call last):
  File "<frozen runpy>", line 198, in _run_module_as_main
  File "/home/ada/project/train.py", line 9, in <module>
  File "/home/ada/project/data/load.py", line 44, in read
  File "/home/ada/project/.venv/lib/python3.12/site-packages/yaml/x.py", line 1, in y
  File "<string>", line 2, in __init__
yaml.scanner.Broken: found a tab. Remove it.
)")
                .summary,
            "The job raised Broken: found a tab, at data/load.py:44.");
}

TEST(PythonTest, InterleavedRanksKeepTheirOwnFrames) {
  EXPECT_THAT(Replay("[rank0]: Traceback (most recent call last):\n"
                     "[rank1]: Traceback (most recent call last):\n"
                     "[rank0]:   File \"a.py\", line 1, in f\n"
                     "[rank1]:   File \"b.py\", line 2, in g\n"
                     "[rank0]: KeyError: 3\n")
                  .summary,
              EndsWith("at a.py:1."));
}

TEST(PythonTest, PoolWorkersLineBeatsTheParents) {
  EXPECT_THAT(Replay(Traceback("KeyError: 3", 5) +
                     "\nThe above exception was the direct cause of the following exception:\n\n" +
                     Traceback("KeyError: 3", 60))
                  .summary,
              EndsWith("train.py:5."));
}

TEST(PythonTest, SyntaxErrorHasNoHeading) {
  EXPECT_EQ(
      Replay("  File \"./train.py\", line 2\n    x = (\n        ^\nSyntaxError: never closed\n")
          .summary,
      "The job raised SyntaxError: never closed, at train.py:2.");
}

TEST(PythonTest, MessageOnALaterLineIsJoined) {
  EXPECT_THAT(
      Replay(Traceback("errors.InvalidArgumentError: Graph execution error:") +
             "\nDetected at node add defined at (most recent call last):\n"
             "  File \"train.py\", line 3, in <module>\n\nIncompatible shapes: [2] vs. [3]\n")
          .summary,
      HasSubstr("Graph execution error: Incompatible shapes: [2] vs. [3]"));
}

TEST(PythonTest, IgnoredExceptionAtExitIsNotTheFailure) {
  EXPECT_THAT(Replay(Traceback("KeyError: 3") + "Exception ignored in: <function close>\n" +
                     Traceback("AttributeError: gone", 70))
                  .summary,
              HasSubstr("KeyError: 3"));
}

TEST(EndingTest, StatusAloneDecides) {
  const auto check = [](const Ending& ending, Cause cause, std::string_view says) {
    const Diagnosis diagnosis = Replay("", ending);
    EXPECT_EQ(CauseName(diagnosis.cause), CauseName(cause)) << diagnosis.summary;
    EXPECT_THAT(diagnosis.summary, HasSubstr(says));
  };
  check(Exit(3), kUserError, "status 3 and printed no reason");
  check(Exit(255), kUserError, "status 255");
  check(Exit(126), kUserError, "could not be run");
  check(Exit(127), kMissingDependency, "not found");
  check(Exit(128 + SIGSEGV), kNativeCrash, "SIGSEGV");
  check(Exit(128 + SIGKILL), kKilled, "SIGKILL");
  check(Signal(SIGTERM), kKilled, "SIGTERM");
  check(Signal(SIGILL), kNativeCrash, "SIGILL");
  check(Signal(SIGXFSZ), kDiskFull, "SIGXFSZ");
}

TEST(EndingTest, PlainFailureQuotesTheLastMeaningfulLine) {
  EXPECT_EQ(Replay("loading\nno rows in train.csv\n-----\nExecution halted\n\n", Exit(2)).summary,
            "The job exited with status 2 after printing \"no rows in train.csv\".");
}

TEST(EndingTest, MissingCommandCountsOnlyIfItEndedTheScript) {
  const std::string log = "sh: 1: nvidia-smi: not found\none\ntwo\nbad config\n";
  EXPECT_EQ(Replay(log, Exit(1)).cause, kUserError);
  EXPECT_THAT(Replay(log, Exit(127)).summary, HasSubstr("nvidia-smi was not found"));
}

TEST(EndingTest, SegfaultNamesTheCurrentThreadsLine) {
  EXPECT_EQ(Replay(Dump("Segmentation fault", 31), Signal(SIGSEGV)).summary,
            "The job crashed in native code with SIGSEGV, at model/augment.py:31.");
}

TEST(EndingTest, BareAbortNamesItsSignal) {
  EXPECT_EQ(Replay(Dump("Aborted", 31), Signal(SIGABRT)).summary,
            "The job crashed in native code with SIGABRT, at model/augment.py:31.");
}

TEST(EndingTest, InterventionsBeatTheLog) {
  const std::string log = Traceback("KeyError: 3");
  EXPECT_EQ(Replay(log, Stopped(Intervention::kStopOrder)).cause, kCancelled);
  EXPECT_EQ(Replay(log, Stopped(Intervention::kCgroupOom)).cause, kHostOom);
  EXPECT_EQ(Replay(log, Stopped(Intervention::kTimeout)).summary,
            "The job reached its time limit of 1m30s.");
  // A job may answer the worker's SIGTERM by exiting cleanly.
  EXPECT_EQ(Replay("", {.exit_code = 0, .intervention = Intervention::kTimeout}).cause, kTimeout);
}

TEST(EndingTest, OverBudgetGivesTheNumbers) {
  Ending ending = Stopped(Intervention::kOverBudget);
  ending.hard_cap = true;
  const Diagnosis diagnosis = Replay("", ending);
  EXPECT_EQ(diagnosis.cause, kHostOom);
  EXPECT_THAT(diagnosis.summary, AllOf(HasSubstr("its cap of 2 GiB"), HasSubstr("2.1 GiB")));
  EXPECT_THAT(diagnosis.advice, HasSubstr("--memory"));
}

TEST(EndingTest, HangNamesWhereTheMainProcessWaited) {
  const std::string loader =
      "Fatal Python error: Aborted\n\nCurrent thread 0x01 (most recent call first):\n"
      "  File \"/usr/lib/python3.12/multiprocessing/process.py\", line 314 in _bootstrap\n"
      "  File \"/home/ada/project/train.py\", line 70 in <module>\n";
  const Diagnosis diagnosis =
      Replay(Dump("Aborted", 31) + loader, Stopped(Intervention::kHang, SIGABRT));
  EXPECT_EQ(diagnosis.cause, kHang);
  EXPECT_THAT(diagnosis.summary, EndsWith("for 1m30s, at model/augment.py:31."));
  EXPECT_THAT(diagnosis.evidence, Contains(HasSubstr("train.py:70")));
}

TEST(EndingTest, SystemOomCountsOnlyIfTheJobWasTheVictim) {
  EXPECT_THAT(Replay("", Stopped(Intervention::kSystemOom)).summary, HasSubstr("The machine"));
  const auto exited = [](int code) {
    return Ending{.exit_code = code, .intervention = Intervention::kSystemOom};
  };
  EXPECT_EQ(Replay("", exited(137)).cause, kHostOom);
  EXPECT_EQ(Replay("failed (exitcode: -9) local_rank: 0\n", exited(1)).cause, kHostOom);
  EXPECT_EQ(Replay(Traceback("KeyError: 3"), exited(1)).cause, kUserError);
  EXPECT_EQ(Replay("", exited(0)).cause, kNone);
}

TEST(EndingTest, FreeSpaceExplainsWhatTheLogDoesNot) {
  EXPECT_EQ(Replay(Dump("Bus error", 3), {.signal = SIGBUS, .free_shm = 0}).cause, kShmExhausted);
  EXPECT_EQ(Replay("", {.signal = SIGBUS, .free_disk = 0, .free_shm = GiB(1)}).cause, kDiskFull);
  EXPECT_EQ(Replay("", {.signal = SIGBUS, .free_shm = GiB(1)}).cause, kNativeCrash);
  const Ending full_disk = {.exit_code = 1, .free_disk = KiB(4)};
  EXPECT_EQ(Replay("save failed\n", full_disk).cause, kDiskFull);
  EXPECT_EQ(Replay(Traceback("KeyError: 3"), full_disk).cause, kUserError);
}

TEST(SignatureTest, IgnoresAddressesPidsTimesAndSteps) {
  const auto crash = [](int run) {
    return Replay(absl::StrCat(Steps(run), "2025-03-0", run, " 10:00:0", run,
                               ": F a.cc:4] Check failed: ptr (0x7f", run, "c0 in pid ", run * 991,
                               " on /tmp/tmpk", std::string(run, 'z'), ")\n", Dump("Aborted", 31)),
                  Signal(SIGABRT))
        .signature;
  };
  EXPECT_EQ(crash(1), crash(7));
  EXPECT_EQ(Replay("CUDA out of memory. Tried to allocate 20.00 MiB").signature,
            Replay("CUDA out of memory. Tried to allocate 1.50 GiB").signature);
  EXPECT_EQ(Replay(Steps(3), Signal(SIGSEGV)).signature, Replay("x", Signal(SIGSEGV)).signature);
}

TEST(RankTest, ASignalOutranksTorchrunsRootCause) {
  const Diagnosis diagnosis = Replay(Dump("Segmentation fault", 31) + R"(
Failures:
  rank      : 3 (local_rank: 3)
  exitcode  : -15 (pid: 13)  (SIGTERM)
  rank      : 2 (local_rank: 2)
  exitcode  : -11 (pid: 12)  (SIGSEGV)
Root Cause (first observed failure):
  rank      : 0 (local_rank: 0)
  exitcode  : 1 (pid: 10)
)");
  EXPECT_THAT(diagnosis.summary, HasSubstr("SIGSEGV, in rank 2, at "));
}

TEST(RankTest, LightningCountsOnlyTheRanksOfItsOwnNode) {
  const std::string start = "Initializing distributed: GLOBAL_RANK: 8, MEMBER: 9/16\n";
  Ending ending = Signal(SIGKILL);
  ending.first_rank = 8;
  const Diagnosis child = Replay(start + Dump("Segmentation fault", 31) +
                                     "[rank: 1] Child process with PID 7 terminated with code -11.",
                                 ending);
  EXPECT_EQ(child.rank, 9);
  EXPECT_THAT(child.summary, testing::Not(HasSubstr("rank")));
  EXPECT_EQ(Replay(start + Dump("Segmentation fault", 31), Signal(SIGSEGV)).rank, 0);
}

TEST(RankTest, ARankThatIsStoppedOnItsWayOutKeepsItsCause) {
  const auto cut_short = [](const std::string& log, absl::Time since) {
    OutputScanner scanner(kWorkdir, {});
    scanner.Feed(LogStream::kStderr, log);
    return DiagnoseCutShort({.signal = SIGKILL, .intervention = Intervention::kStopOrder},
                            std::move(scanner).Finish(), since);
  };
  const std::string raised = Traceback("KeyError: 'label'");
  EXPECT_EQ(cut_short(raised, absl::InfinitePast()).value().cause, kUserError);
  EXPECT_FALSE(cut_short(raised, absl::InfiniteFuture()));
  EXPECT_FALSE(cut_short(raised + Steps(20), absl::InfinitePast()));
  EXPECT_FALSE(cut_short("loading the data\n", absl::InfinitePast()));
}

TEST(SignatureTest, TellsDifferentFailuresApart) {
  const std::vector<Diagnosis> failures = {
      Replay(Dump("Segmentation fault", 31), Signal(SIGSEGV)),
      Replay(Dump("Segmentation fault", 32), Signal(SIGSEGV)),
      Replay(Dump("Bus error", 31), Signal(SIGBUS)),
      Replay("Check failed: a", Signal(SIGABRT)),
      Replay("Check failed: b", Signal(SIGABRT)),
      Replay(Traceback("KeyError: 'conv1'")),
      Replay(Traceback("KeyError: 'conv2'")),
      Replay("", Signal(SIGKILL)),
      Replay("", Signal(SIGTERM)),
      Replay("", Exit(2)),
      Replay("", Exit(3)),
  };
  std::set<std::string> signatures;
  for (const Diagnosis& failure : failures) {
    EXPECT_TRUE(signatures.insert(failure.signature).second) << failure.summary;
  }
}

}  // namespace
}  // namespace trainshed::worker
