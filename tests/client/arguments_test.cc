#include "client/cli/arguments.h"

#include <map>

#include "base/digest.h"
#include "base/process.h"
#include "base/status_macros.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/base/scoped_variable.h"
#include "tests/client/support.h"

namespace trainshed {
namespace {

using ::testing::ElementsAre;
using ::testing::ElementsAreArray;
using ::testing::HasSubstr;
using Words = std::vector<std::string>;

absl::StatusOr<JobRequest> Request(Words flags, TerminalSize terminal = {}) {
  flags.insert(flags.begin(), "run");
  flags.insert(flags.end(), {"--", "true"});
  ASSIGN_OR_RETURN(const Arguments arguments, ParseArguments(flags));
  return MakeJobRequest(arguments.job_flags, arguments.rest, terminal);
}

v1::JobSpec Spec(const Words& flags) { return Request(flags).value().spec; }

std::string Here(const std::string& name) { return std::filesystem::current_path() / name; }

TEST(ArgumentsTest, CommandIsUntouched) {
  const Words command = {"python", "--help", "--name", "[a,b]", "", "--", "++", "\xff", "list"};
  for (Words words : {Words{"run", "--name", "x"}, Words{"submit", "--upload", "--"}}) {
    words.insert(words.end(), command.begin(), command.end());
    const Arguments arguments = ParseArguments(words).value();
    EXPECT_THAT(arguments.rest, ElementsAreArray(command));
    EXPECT_EQ(arguments.job_flags.size(), 1);
  }
}

TEST(ArgumentsTest, ServerStartKeepsItsFlagsForTheServer) {
  const Arguments arguments = ParseArguments({"server", "start", "--cpus=2", "--help"}).value();
  EXPECT_EQ(arguments.command, Command::kServerStart);
  EXPECT_THAT(arguments.rest, ElementsAre("--cpus=2", "--help"));
}

TEST(ArgumentsTest, FlagsGoOnEitherSide) {
  EXPECT_EQ(ParseArguments({"--server", "/a", "list"})->server, "/a");
  EXPECT_EQ(ParseArguments({"server", "status", "--server=/a"})->server, "/a");
  const Arguments logs = ParseArguments({"logs", "-f", "7", "--attempt", "2"}).value();
  EXPECT_TRUE(logs.follow);
  EXPECT_EQ(logs.id, "7");
  EXPECT_EQ(logs.attempt, 2);
  EXPECT_THAT(ParseArguments({"cancel", "1", "--force", "2"})->ids, ElementsAre("1", "2"));
}

TEST(ArgumentsTest, FolderMayBeNamedLikeACommand) {
  const Arguments arguments = ParseArguments({"fetch", "7", "logs"}).value();
  EXPECT_EQ(arguments.command, Command::kFetch);
  EXPECT_EQ(arguments.folder, "logs");
}

TEST(ArgumentsTest, HelpIsThatOfTheCommand) {
  EXPECT_THAT(ParseArguments({"help"})->text, HasSubstr("doctor"));
  EXPECT_THAT(ParseArguments({"help", "logs"})->text, HasSubstr("--metrics"));
  const std::string help = ParseArguments({"submit", "-h"})->text;
  for (const JobFlag& flag : JobFlags()) EXPECT_THAT(help, HasSubstr(flag.name));
}

TEST(ArgumentsTest, UsageErrorsSayWhatIsWrong) {
  const std::map<Words, std::string> errors = {
      {{}, "a command is missing"},
      {{"server"}, "see 'trainshed server --help'"},
      {{"lsit"}, "unknown command 'lsit'"},
      {{""}, "unknown command ''"},
      {{"run", "--mem", "1G", "true"}, "unknown flag --mem; see 'trainshed run --help'"},
      {{"run", "--name", "--", "true"}, "--name needs a value"},
      {{"run", "--upload=no", "true"}, "--upload takes no value"},
      {{"status"}, "ID is required"},
      {{"status", "1", "2"}, "not expected: 2"},
      {{"status", "1", "list"}, "not expected: list"},
      {{"logs", "--attempt", "0", "1"}, "'0' is not a number from 1 up"},
  };
  for (const auto& [words, message] : errors) {
    EXPECT_THAT(ParseArguments(words).status().message(), HasSubstr(message));
  }
}

TEST(JobFlagsTest, EachFlagSetsItsField) {
  JobRequest request = Request({"--name=caf\xe9",
                                "--memory",
                                "1G",
                                "--memory",
                                "1.5 GiB",
                                "--cpus",
                                "010",
                                "--retries",
                                "0",
                                "--timeout",
                                "1h30m",
                                "--hang-timeout",
                                "0",
                                "--stop-grace",
                                "1500ms",
                                "--checkpoint-dir",
                                "ckpt",
                                "--microbatch",
                                "64",
                                "--priority",
                                "-5",
                                "--after",
                                "1",
                                "--after",
                                "2",
                                "--python",
                                "python3.12",
                                "--mount",
                                "/a:b/c:data/",
                                "--settle-time",
                                "2s",
                                "--idempotency-key",
                                "[k,1]"})
                           .value();
  request.spec.clear_environment();
  request.spec.clear_umask();
  const auto expected = Parse<v1::JobSpec>(R"pb(
    name: 'caf\\xe9'
    command: "true"
    memory { kind: DEVICE_KIND_HOST minimum_bytes: 1610612736 }
    cpus: 10
    retry { retries: 0 }
    timeout { seconds: 5400 }
    hang { timeout {} }
    stop_grace { seconds: 1 nanos: 500000000 }
    checkpoint_dir: "ckpt"
    microbatch: 64
    priority: -5
    after: [ "1", "2" ]
    python: "python3.12"
    mounts { server_path: "/a:b/c" name: "data" }
    shrink { settle_time { seconds: 2 } }
  )pb");
  EXPECT_EQ(request.spec.process().cpus_size(), UsableCpus());
  request.spec.clear_process();
  EXPECT_EQ(request.spec.DebugString(), expected.DebugString());
  EXPECT_TRUE(request.upload);
  EXPECT_EQ(request.idempotency_key, "[k,1]");
}

TEST(JobFlagsTest, DefaultIsInPlaceWithTheServersPolicies) {
  const v1::JobSpec spec = Spec({"--name="});
  EXPECT_EQ(spec.workdir(), std::filesystem::current_path());
  EXPECT_TRUE(spec.has_umask());
  EXPECT_FALSE(spec.has_retry() || spec.has_hang() || spec.has_shrink() || spec.has_stop_grace());
}

TEST(JobFlagsTest, GpuFlagsCombineInAnyOrder) {
  const std::string cuda = "memory { kind: DEVICE_KIND_CUDA minimum_bytes: 1024 }";
  const std::string hip = "memory { kind: DEVICE_KIND_HIP minimum_bytes: 1024 }";
  const std::map<Words, std::string> cases = {
      {{}, ""},
      {{"--gpu-memory=1K"}, cuda + hip},
      {{"--gpu-memory=1K", "--device", "ROCm"}, hip + "gpu { kind: DEVICE_KIND_HIP }"},
      {{"--device=cuda", "--gpu-memory=1K", "--memory=2K"},
       "memory { kind: DEVICE_KIND_HOST minimum_bytes: 2048 }" + cuda +
           "gpu { kind: DEVICE_KIND_CUDA }"},
      {{"--gpus=0", "--gpus=2", "--exclusive", "--fallback-cpu"},
       "gpu { count: 2 exclusive: true fallback_cpu: true }"},
      {{"--gpus=0"}, "gpu { kind: DEVICE_KIND_HOST }"},
      {{"--device=cpu", "--gpus=0"}, "gpu { kind: DEVICE_KIND_HOST }"},
      {{"--device=cpu", "--device=auto", "--gpus=1"}, "gpu { count: 1 }"},
  };
  for (const auto& [flags, fields] : cases) {
    const v1::JobSpec spec = Spec(flags);
    v1::JobSpec part;
    *part.mutable_memory() = spec.memory();
    if (spec.has_gpu()) *part.mutable_gpu() = spec.gpu();
    EXPECT_EQ(part.DebugString(), Parse<v1::JobSpec>(fields).DebugString());
  }
}

TEST(JobFlagsTest, PathsBecomeAbsolute) {
  const ScopedVariable home("HOME", "/home/ada");
  EXPECT_EQ(Spec({"--workdir", "./sub/"}).workdir(), Here("sub"));
  EXPECT_EQ(Spec({"--workdir=~/runs"}).workdir(), "/home/ada/runs");
  EXPECT_EQ(Spec({"--python", "venv/bin/python"}).python(), Here("venv/bin/python"));
  EXPECT_EQ(Spec({"--mount", "../data:data"}).mounts(0).server_path(), Here("../data"));
}

TEST(JobFlagsTest, OverANetworkNothingOfTheCallersIsAssumed) {
  const auto request = [](const Words& words) {
    const Arguments arguments = ParseArguments(words).value();
    return MakeJobRequest(arguments.job_flags, arguments.rest, {}, Reach::kNetwork);
  };
  const JobRequest plain = request({"run", "--image=torch:2", "true"}).value();
  EXPECT_TRUE(plain.upload);
  EXPECT_EQ(plain.spec.DebugString(),
            Parse<v1::JobSpec>("command: 'true' image: 'torch:2'").DebugString());
  const JobRequest named = request({"run", "--workdir=sets/a/", "--python=torch", "true"}).value();
  EXPECT_FALSE(named.upload);
  EXPECT_EQ(named.spec.workdir(), "sets/a");
  EXPECT_EQ(named.spec.python(), "torch");
  for (const char* flag : {"--workdir=~/a", "--mount=../a:a", "--python=venv/bin/python"}) {
    EXPECT_THAT(request({"run", flag, "true"}).status().message(), HasSubstr("on the server"));
  }
}

TEST(JobFlagsTest, NamedVariablesOverrideInheritedOnesAndTheTokenStaysBehind) {
  const ScopedVariable token("TRAINSHED_TOKEN", "secret");
  const ScopedVariable kept("KEPT", "a=b");
  const ScopedVariable named("NAMED", "own");
  const ScopedVariable columns("COLUMNS", "80");
  const JobRequest request =
      Request({"--env", "NAMED", "--env", "LINES=", "--env=NEW=c=d"}, {120, 40}).value();
  std::map<std::string, std::string> last;
  for (const v1::EnvironmentVariable& variable : request.spec.environment()) {
    last[variable.name()] = variable.value() + (variable.inherited() ? " (inherited)" : "");
  }
  EXPECT_FALSE(last.contains("TRAINSHED_TOKEN"));
  EXPECT_EQ(last["KEPT"], "a=b (inherited)");
  EXPECT_EQ(last["COLUMNS"], "120 (inherited)");
  EXPECT_EQ(last["NAMED"], "own");
  EXPECT_EQ(last.at("LINES"), "");
  EXPECT_EQ(last["NEW"], "c=d");
}

TEST(JobFlagsTest, BadValuesNameTheirFlag) {
  const ScopedVariable unset("UNSET", std::nullopt);
  const std::map<Words, std::string> errors = {
      {{"--memory", "4096"}, "--memory: '4096' has no unit"},
      {{"--memory", "0G"}, "--memory: '0G' is no memory"},
      {{"--gpu-memory", "8"}, "--gpu-memory: '8' has no unit"},
      {{"--device", "tpu"}, "--device: 'tpu' is not auto, cpu, cuda or hip"},
      {{"--device", "GPU"}, "write --gpus 1"},
      {{"--device", "cuda:1"}, "the server chooses which GPU"},
      {{"--gpus", "0,1"}, "--gpus: '0,1' is a list"},
      {{"--gpus", "-1"}, "--gpus: '-1' is less than 0"},
      {{"--gpus=0", "--device=hip"}, "--gpus 0 gives a job no GPU, so it cannot be combined with"},
      {{"--device=cpu", "--gpus=2"}, "--device cpu gives a job no GPU"},
      {{"--gpu-memory=1G", "--device=cpu"}, "cannot be combined with --gpu-memory"},
      {{"--exclusive", "--gpus=0"}, "cannot be combined with --exclusive"},
      {{"--cpus", "1.5"}, "--cpus: '1.5' is not a whole number"},
      {{"--retries", "-1"}, "--retries: '-1' is less than 0"},
      {{"--priority", "99999999999"}, "--priority: '99999999999' is not a whole number in range"},
      {{"--timeout", "soon"}, "--timeout: 'soon' is not a duration"},
      {{"--env", "UNSET"}, "--env: 'UNSET' is not set"},
      {{"--env", "=x"}, "--env: the variable has no name"},
      {{"--mount", "/data"}, "--mount: '/data' is not SERVER_PATH:NAME"},
      {{"--mount", "/data:../up"}, "--mount: the path '../up' could leave its folder"},
      {{"--workdir", ""}, "--workdir: the path is empty"},
      {{"--upload", "--in-place"}, "cannot be combined"},
      {{"--workdir", "/a", "--mount", "/b:b"}, "cannot be combined"},
  };
  for (const auto& [flags, message] : errors) {
    EXPECT_THAT(Request(flags).status().message(), HasSubstr(message));
  }
  EXPECT_THAT(MakeJobRequest({}, {}).status().message(), HasSubstr("the command is missing"));
}

}  // namespace
}  // namespace trainshed
