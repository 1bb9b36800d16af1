// What the CLI prints, and the status that it exits with.

#include <fcntl.h>

#include "absl/strings/str_cat.h"
#include "base/rpc/json.h"
#include "client/cli/format.h"
#include "client/cli/narrator.h"
#include "client/cli/table.h"
#include "client/job_state.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/base/scratch_folder.h"
#include "tests/client/support.h"

namespace trainshed {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

constexpr std::string_view kCrashedAttempt = R"pb(
  attempts {
    number: 1
    cause: CAUSE_NATIVE_CRASH
    summary: "It crashed."
    advice: "Look at line 3."
    evidence: [ "SIGSEGV", "train.py:3" ]
    recovery: "Retrying."
    host_budget_bytes: 8589934592
    host_budget_source: BUDGET_SOURCE_FIRST_RUN
    peak_host_bytes: 1048576
    end_time { seconds: 70 }
    run_time { seconds: 1 nanos: 500000000 }
    signal: 11
  }
)pb";

v1::Job JobAfterACrash(std::string_view fields) {
  return Parse<v1::Job>(absl::StrCat("id: '7' ", kCrashedAttempt, fields));
}

std::string Compact(std::string json) {
  std::erase_if(json, [](char c) { return c == ' ' || c == '\n'; });
  return json;
}

TEST(JsonTest, FieldsThatCannotBeUnsetAreAlwaysThere) {
  EXPECT_EQ(Compact(ToJson(Parse<v1::Job>("state: JOB_STATE_QUEUED"))),
            R"({"id":"","name":"","owner":"","state":"queued","wait_reason":"","attempts":[],)"
            R"("summary":"","notification":"","suspended":false})");
  EXPECT_EQ(ToJson(std::vector<v1::Job>()), "[]\n");
}

TEST(JsonTest, ValuesAreInTheirPlainForms) {
  const std::string json =
      Compact(ToJson(JobAfterACrash("spec { timeout { seconds: 90 } stop_grace {} }")));
  for (const char* part :
       {R"("cause":"native_crash")", R"("host_budget_source":"first_run")",
        R"("host_budget_bytes":8589934592,)", R"("end_time":"1970-01-01T00:01:10.000000Z")",
        R"("run_time":1.5,)", R"("timeout":90,"stop_grace":0)", R"("signal":11,)",
        R"("devices":[])"}) {
    EXPECT_THAT(json, HasSubstr(part));
  }
  EXPECT_THAT(json, Not(HasSubstr("exit_code")));
}

TEST(JsonTest, BytesBecomeSafeText) {
  EXPECT_THAT(Compact(ToJson(Parse<v1::JobSpec>(R"(command: ["caf\xe9", "\xc3\xa9\x1b"])"))),
              HasSubstr(R"("command":["caf\\xe9","\u00e9\u001b"])"));
}

TEST(JsonTest, EnumFromANewerServerIsItsNumber) {
  EXPECT_EQ(EnumWord(v1::Cause_descriptor(), v1::CAUSE_NONE), "none");
  EXPECT_EQ(EnumWord(v1::Cause_descriptor(), 999), "999");
}

TEST(FormatTest, ListLinesUpAndTamesUsersText) {
  const std::vector<v1::Job> jobs = {
      Parse<v1::Job>(R"(id: "10" name: "é\n" state: JOB_STATE_QUEUED wait_reason: "No room.")"),
      JobAfterACrash(R"(state: JOB_STATE_FAILED spec { command: ["sh", "-c", "a 'b'"] })")};
  EXPECT_EQ(FormatJobList(jobs, absl::FromUnixSeconds(90)),
            "ID  STATE   AGE    RAN   PEAK   GPU  ATTEMPTS  JOB                  WHY\n"
            "10  queued  1m30s  -     -      -    0         é\\x0a                No room.\n"
            "7   failed  1m30s  1.5s  1 MiB  -    1         sh -c 'a '\\''b'\\'''  native_crash\n");
}

TEST(FormatTest, StatusExplainsEachAttempt) {
  const v1::Job job = JobAfterACrash(R"pb(
    state: JOB_STATE_RUNNING
    spec { command: "train" workdir: "/w\xff" }
    attempts {
      number: 2
      cause: CAUSE_NONE
      host_budget_bytes: 4096
      host_budget_source: BUDGET_SOURCE_LEARNED
      host_bytes: 1024
      peak_host_bytes: 2048
      start_time { seconds: 80 }
    }
  )pb");
  EXPECT_EQ(FormatJob(job, absl::FromUnixSeconds(90), absl::UTCTimeZone()),
            R"(Job 7: running
  Command    train
  Folder     /w\xff
  Submitted  1970-01-01 00:00:00 (1m30s ago)

Attempt 1: native_crash after 1.5s (SIGSEGV)
  Why       It crashed.
  Advice    Look at line 3.
  Evidence  SIGSEGV
            train.py:3
  Recovery  Retrying.
  Memory    peak 1 MiB, budget 8 GiB (first run)

Attempt 2: running for 10s
  Memory  1 KiB now, peak 2 KiB, budget 4 KiB (learned)
)");
}

TEST(FormatTest, EachGpuShowsItsBudgetAndWhereItCameFrom) {
  const auto job = Parse<v1::Job>(R"pb(
    spec { gpu { count: 2 exclusive: true } }
    attempts {
      devices {
        id: "GPU-a"
        kind: DEVICE_KIND_HIP
        budget_bytes: 4096
        budget_source: BUDGET_SOURCE_LEARNED
        used_bytes: 1024
        peak_bytes: 3072
      }
      devices { id: "GPU-b" peak_bytes: 2048 }
    }
  )pb");
  const std::string status = FormatJob(job, absl::UnixEpoch(), absl::UTCTimeZone());
  EXPECT_THAT(status, HasSubstr("GPUs       2, exclusive\n"));
  EXPECT_THAT(status, HasSubstr("1 KiB now, peak 3 KiB, budget 4 KiB (learned) on GPU-a (hip)"));
  EXPECT_THAT(FormatJobList({job}, absl::UnixEpoch()), HasSubstr(" 2 x 3 KiB "));
}

TEST(FormatTest, DevicesNameWhoHasWhatAndNeverShowUnknownAsZero) {
  const std::vector<v1::Device> devices = {
      Parse<v1::Device>("id: 'host' kind: DEVICE_KIND_HOST total_bytes: 1024"),
      Parse<v1::Device>(R"pb(
        id: "GPU-a"
        kind: DEVICE_KIND_CUDA
        model: "Card"
        display: true
        utilization_percent: 0
        total_bytes: 8192
        others_bytes: 2048
        tenants { job_id: "7" budget_bytes: 4096 used_bytes: 1024 }
        holders { pid: 42 name: "game\n" held_bytes: 2048 }
        holders {}
      )pb"),
      Parse<v1::Device>(
          "id: 'GPU-b' kind: DEVICE_KIND_HIP use_unknown: true out_of_service: 'It hangs.'")};
  EXPECT_EQ(FormatDevices(devices), R"(DEVICE  TOTAL    HEADROOM  OTHERS   OFFERED  BUDGETED  USED
host    1 KiB    0 B       0 B      0 B      0 B       0 B
GPU-a   8 KiB    0 B       2 KiB    0 B      0 B       0 B
GPU-b   unknown  0 B       unknown  0 B      0 B       0 B

GPU-a: Card, cuda, 0% busy, drives a display
  job 7                              1 KiB of a budget of 4 KiB
  game\x0a (pid 42)                  2 KiB
  a program (another PID namespace)  unknown

GPU-b: hip, utilisation unknown
  Out of service  It hangs.
)");
  for (const char* field : {"total_bytes", "others_bytes", "utilization_percent"}) {
    EXPECT_THAT(ToJson(devices[1]), HasSubstr(field));
    EXPECT_THAT(ToJson(devices[2]), Not(HasSubstr(field)));
  }
}

TEST(ExitStatusTest, IsWhatAShellWouldShow) {
  const std::vector<std::pair<std::string, int>> cases = {
      {"SUCCEEDED attempts { signal: 11 } attempts { exit_code: 0 }", 0},
      {"FAILED attempts { signal: 11 } attempts { exit_code: 3 }", 3},
      {"FAILED attempts { signal: 11 }", 139},
      {"FAILED attempts { cause: CAUSE_WORKER_LOST }", 1},
      {"FAILED attempts { cause: CAUSE_TIMEOUT exit_code: 0 }", 143},
      {"FAILED", 1},
      {"CANCELLED", 143},
      {"CANCELLED attempts { cause: CAUSE_CANCELLED exit_code: 0 }", 143},
      {"CANCELLED attempts { cause: CAUSE_CANCELLED signal: 9 }", 137},
      {"CANCELLED attempts { cause: CAUSE_NATIVE_CRASH signal: 11 }", 143},
  };
  for (const auto& [job, status] : cases) {
    EXPECT_EQ(ExitStatusOf(Parse<v1::Job>("state: JOB_STATE_" + job)), status) << job;
  }
}

// Both streams go to one file, as they do on a terminal.
class NarratorTest : public ScratchFolderTest {
 protected:
  void Show(std::string_view response, const std::optional<v1::Job>& job = std::nullopt) {
    auto message = Parse<v1::FollowJobResponse>(response);
    if (job) *message.mutable_job() = *job;
    ASSERT_TRUE(narrator_.Show(message).ok());
  }

  std::string Screen() const { return ReadFile(root_ / "screen").value(); }

  Fd screen_ = OpenFile(root_ / "screen", O_WRONLY | O_CREAT).value();
  Console console_{screen_.get(), screen_.get()};
  Narrator narrator_{&console_};
};

constexpr std::string_view kCrashReport =
    "trainshed: job 7, attempt 1: native_crash: It crashed.\n"
    "trainshed: Look at line 3.\n"
    "trainshed: Retrying.\n";

TEST_F(NarratorTest, SaysNothingOfAJobThatJustWorks) {
  Show("job { state: JOB_STATE_RUNNING attempts { number: 1 } } next { attempt: 1 }");
  Show(R"(job { state: JOB_STATE_SUCCEEDED attempts { number: 1 cause: CAUSE_NONE end_time {} } }
          chunks { stream: LOG_STREAM_STDOUT data: "done" } next { attempt: 2 })");
  narrator_.Finish();
  EXPECT_EQ(Screen(), "done");
}

TEST_F(NarratorTest, FailureComesBetweenTheAttemptsOutputOnAFreshLine) {
  Show(R"(chunks { stream: LOG_STREAM_STDERR data: "\r10%" } next { attempt: 1 offset: 9 })",
       JobAfterACrash("state: JOB_STATE_RUNNING attempts { number: 2 }"));
  Show(R"(chunks { stream: LOG_STREAM_STDOUT data: "\r20%" } next { attempt: 2 })");
  Show(R"(chunks { stream: LOG_STREAM_STDOUT data: "again\n" } next { attempt: 2 offset: 9 })");
  EXPECT_EQ(Screen(), absl::StrCat("\r10%\r20%\n", kCrashReport, "again\n"));
}

TEST_F(NarratorTest, FailureComesFirstWhenOneResponseCrossesIntoTheNextAttempt) {
  Show(R"(chunks { stream: LOG_STREAM_STDOUT data: "again\n" } next { attempt: 2 offset: 9 })",
       JobAfterACrash("state: JOB_STATE_RUNNING attempts { number: 2 }"));
  EXPECT_EQ(Screen(), absl::StrCat(kCrashReport, "again\n"));
}

TEST_F(NarratorTest, WaitIsToldAfterTheFailureAndOnlyWhenItsGistChanges) {
  const auto queued = [](std::string_view reason) {
    return JobAfterACrash(absl::StrCat("state: JOB_STATE_QUEUED wait_reason: '", reason, "'"));
  };
  Show("next { attempt: 1 offset: 9 }", queued("2 GiB are free"));
  Show("next { attempt: 2 }");
  Show("next { attempt: 2 }", queued("1.5 GiB are free"));
  Show("next { attempt: 2 }", queued("no CPU is free"));
  Show("next { attempt: 2 }", JobAfterACrash("state: JOB_STATE_RUNNING attempts { number: 2 }"));
  EXPECT_EQ(Screen(), absl::StrCat(kCrashReport,
                                   "trainshed: job 7: 2 GiB are free\n"
                                   "trainshed: job 7: no CPU is free\n"
                                   "trainshed: job 7: running\n"));
}

TEST_F(NarratorTest, JobThatNeverRanSaysWhy) {
  Show("job { id: '7' state: JOB_STATE_CANCELLED summary: 'Job 6 failed.' }");
  narrator_.Finish();
  EXPECT_EQ(Screen(), "trainshed: job 7 was cancelled: Job 6 failed.\n");
}

TEST_F(NarratorTest, NoticesArePrefixedAndCannotDriveTheTerminal) {
  Show(R"(chunks { stream: LOG_STREAM_NOTICE data: "one\n\x1b[2J\n" })");
  EXPECT_EQ(Screen(), "trainshed: one\ntrainshed: \\x1b[2J\n");
}

TEST_F(NarratorTest, UnfinishedLineElsewhereNeedsNoFreshLine) {
  const Fd other = OpenFile(root_ / "other", O_WRONLY | O_CREAT).value();
  Console console(other.get(), screen_.get());
  ASSERT_TRUE(console.WriteOut("no line end").ok());
  console.Say("hello");
  EXPECT_EQ(Screen(), "trainshed: hello\n");
}

TEST(TableTest, CellsStayTextAndLineUp) {
  Table table;
  table.Add({"\u732b\u732b", "wide"});
  table.Add({"e\u0301", "combining"});
  table.Add({"a", "\x1b[2J\r\n\xc2\x9b"});
  table.Add({"b", std::string{'\xe2', '\x80', '\xae', 'x', '\xe2', '\x81', '\xa6'}});
  EXPECT_EQ(table.Format(),
            "\u732b\u732b  wide\n"
            "e\u0301     combining\n"
            "a     \\x1b[2J\\x0d\\x0a\\xc2\\x9b\n"
            "b     \\xe2\\x80\\xaex\\xe2\\x81\\xa6\n");
}

}  // namespace
}  // namespace trainshed
