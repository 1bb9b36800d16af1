// The manifests that the server writes, and the pods that it reads.
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/executor/kubernetes/manifest.h"
#include "server/executor/kubernetes/pod_status.h"

namespace trainshed::server::kubernetes {
namespace {

using testing::HasSubstr;
using testing::Not;

class ManifestTest : public testing::Test {
 protected:
  Json Pod() const { return At(JobManifest(blueprint_, plan_), "spec.template.spec"); }
  Json Container() const { return Pod()["containers"][0]; }
  Json Limits() const { return Container()["resources"]["limits"]; }

  Blueprint blueprint_{.settings = {.worker_image = "worker:1", .claim = "jobs"},
                       .server = "abc",
                       .user = 1000,
                       .group = 1000};
  PodPlan plan_{
      .name = "trainshed-7-2-00", .job = "7", .attempt = 2, .owner = "alice", .memory = GiB(1)};
};

TEST_F(ManifestTest, KubernetesNeverRetriesAndOnlyTheSecretHasTheCredential) {
  const Json job = JobManifest(blueprint_, plan_);
  EXPECT_EQ(At(job, "spec.backoffLimit"), 0);
  EXPECT_EQ(Text(job, "spec.podReplacementPolicy"), "Failed");
  EXPECT_EQ(Pod()["restartPolicy"], "Never");
  EXPECT_EQ(Pod()["automountServiceAccountToken"], false);
  EXPECT_EQ(Limits(), Json({{"memory", "1152Mi"}}));
  EXPECT_THAT(job.dump(), Not(testing::ContainsRegex("credential|Y3JlZGVudGlhbA")));
  const Json secret = SecretManifest(blueprint_, plan_, {"credential"}, "uid-1");
  EXPECT_EQ(Text(secret, "data.assignment"), "Y3JlZGVudGlhbA==");
  EXPECT_EQ(secret["metadata"]["ownerReferences"][0]["uid"], "uid-1");
}

TEST_F(ManifestTest, UsersTextStaysText) {
  plan_.owner = "../\"}, $(HOME)";
  EXPECT_EQ(JobManifest(blueprint_, plan_)["metadata"]["annotations"]["trainshed/owner"],
            plan_.owner);
  EXPECT_THAT(Pod().dump(), Not(HasSubstr("$(HOME)")));
  EXPECT_THAT(HomeOnClaim(plan_.owner), testing::MatchesRegex("homes/[0-9a-f]{32}"));
  EXPECT_TRUE(CheckImageName("registry.example:5000/a/b_c-d:1.0@sha256:ab").ok());
  for (const char* bad : {"a b", "a\n", "a\"", "$(A)", "\xff"}) {
    EXPECT_FALSE(CheckImageName(bad).ok()) << bad;
  }
}

TEST_F(ManifestTest, GpusAreAskedForWholeOrThroughHami) {
  blueprint_.settings.gpu_resource = "nvidia.com/gpu";
  blueprint_.settings.gpu_memory = GiB(16);
  EXPECT_EQ(Find(Container()["env"], "name", "NVIDIA_VISIBLE_DEVICES")["value"], "void");
  plan_.gpus = 2;
  plan_.gpu_memory = GiB(3);
  EXPECT_TRUE(Find(Container()["env"], "name", "NVIDIA_VISIBLE_DEVICES").is_null());
  EXPECT_EQ(Limits(), Json({{"memory", "1152Mi"}, {"nvidia.com/gpu", "2"}}));
  blueprint_.settings.hami = true;
  EXPECT_EQ(Limits()["nvidia.com/gpumem"], "4096");
  plan_.gpu_memory = GiB(16);
  EXPECT_FALSE(Limits().contains("nvidia.com/gpumem"));
}

TEST_F(ManifestTest, TheTemplateAddsToThePodButCannotUndoWhatAnAttemptNeeds) {
  blueprint_.settings.gpu_resource = "amd.com/gpu";
  blueprint_.pod_template = *ParseTemplate(R"({
    "metadata": {"labels": {"team": "vision", "trainshed/server": "other"}},
    "spec": {"restartPolicy": "Always", "securityContext": {"supplementalGroups": [44]},
             "volumes": [{"name": "data", "emptyDir": {}}],
             "containers": [{"name": "job", "volumeMounts": [{"name": "data", "mountPath": "/data"}],
                             "resources": {"requests": {"cpu": "2", "memory": "1Mi"}}}]},
    "gpuSpec": {"runtimeClassName": "gpu"}})");
  const Json labels = At(JobManifest(blueprint_, plan_), "spec.template.metadata.labels");
  EXPECT_EQ(labels["team"], "vision");
  EXPECT_EQ(labels[kServerLabel], "abc");
  EXPECT_EQ(Pod()["restartPolicy"], "Never");
  EXPECT_EQ(At(Pod(), "securityContext.runAsUser"), 1000);
  EXPECT_EQ(Pod()["containers"].size(), 1);
  EXPECT_EQ(Pod()["volumes"].size(), 5);
  EXPECT_EQ(Find(Container()["volumeMounts"], "mountPath", "/data")["name"], "data");
  EXPECT_EQ(At(Container(), "resources.requests"), Json({{"cpu", "2"}, {"memory", "1152Mi"}}));
  EXPECT_FALSE(Pod().contains("runtimeClassName"));
  plan_.gpus = 1;
  plan_.faulty_nodes = {"node-3"};
  EXPECT_EQ(Pod()["runtimeClassName"], "gpu");
  EXPECT_THAT(Pod()["affinity"].dump(), HasSubstr(R"("NotIn","values":["node-3"])"));
}

TEST(TemplateTest, OneThatWouldBreakAnAttemptIsRefused) {
  const auto refusal = [](const char* text) {
    return std::string(ParseTemplate(text).status().message());
  };
  EXPECT_EQ(refusal("\xef\xbb\xbf{}\r\n"), "");
  EXPECT_THAT(refusal("spec:\n  a: 1"), HasSubstr("must be JSON"));
  EXPECT_THAT(refusal("[]"), HasSubstr("object"));
  EXPECT_THAT(refusal(R"({"kind": "Pod"})"), HasSubstr("'kind' is not"));
  EXPECT_THAT(refusal(R"({"spec": {"tolerations": {}}})"), HasSubstr("must be a list"));
  EXPECT_THAT(refusal(R"({"spec": {"containers": [{"name": "proxy"}]}})"), HasSubstr("sidecar"));
  EXPECT_THAT(refusal(R"({"spec": {"containers": [{"name": "job", "args": []}]}})"),
              HasSubstr("args is for Trainshed"));
}

PodStatus Read(const char* status, const char* node = "n1") {
  Json pod = Json::parse(R"({"spec": {"containers": [
      {"name": "job", "image": "torch:2", "resources": {"limits": {"memory": "1Gi"}}}]}})");
  pod["spec"]["nodeName"] = node;
  pod["status"] = Json::parse(status);
  return ReadPod(pod);
}

PodStatus InState(const std::string& phase, const std::string& state) {
  return Read((R"({"phase": ")" + phase + R"(", "containerStatuses": [{"name": "job", "state": )" +
               state + "}]}")
                  .c_str());
}

TEST(PodStatusTest, AWaitingPodSaysWhatItWaitsFor) {
  EXPECT_EQ(
      Read(R"({"conditions": [{"type": "PodScheduled", "message": "No \u001bGPU.\n"}]})", "").wait,
      "waiting for a node: No \\x1bGPU");
  const PodStatus creating = InState("Pending", R"({"waiting": {"reason": "PodInitializing"}})");
  EXPECT_EQ(creating.wait, "waiting for its pod to start on node n1");
  EXPECT_TRUE(creating.wait_is_vague);
  EXPECT_EQ(InState("Running", R"({"running": {}})").wait, "");
}

TEST(PodStatusTest, OnlyTheJobsOwnImageIsTheJobsFault) {
  const PodStatus own =
      InState("Pending", R"({"waiting": {"reason": "ErrImagePull", "message": "not found"}})");
  EXPECT_EQ(own.pull, Pull::kFailing);
  EXPECT_EQ(own.wait, "waiting for the image torch:2: not found");
  EXPECT_EQ(own.verdict.cause, Cause::kMissingDependency);
  EXPECT_EQ(InState("Pending", R"({"waiting": {"reason": "InvalidImageName"}})").pull,
            Pull::kHopeless);
  const PodStatus workers = Read(R"({"initContainerStatuses": [
      {"state": {"waiting": {"reason": "ErrImagePull", "message": "no worker:1"}}}]})");
  EXPECT_EQ(workers.pull, Pull::kFine);
  EXPECT_THAT(workers.wait, HasSubstr("no worker:1"));
}

TEST(PodStatusTest, AnEndedPodHasACause) {
  const PodStatus oom = InState("Failed", R"({"terminated": {"reason": "OOMKilled", "exitCode": 137,
      "startedAt": "2026-01-01T00:00:00Z", "finishedAt": "2026-01-01T00:01:30Z"}})");
  EXPECT_TRUE(oom.ended);
  EXPECT_EQ(oom.verdict.cause, Cause::kHostOom);
  EXPECT_EQ(oom.verdict.run_time, absl::Seconds(90));

  const Verdict preempted = Read(R"({"phase": "Failed", "conditions": [
      {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]})")
                                .verdict;
  EXPECT_EQ(preempted.cause, Cause::kWorkerLost);
  EXPECT_THAT(preempted.summary, HasSubstr("on node n1 (PreemptionByScheduler)"));

  const auto after = [](const std::string& message) {
    return InState("Failed", R"({"terminated": {"exitCode": 1, "message": ")" + message + "\"}}")
        .verdict.cause;
  };
  EXPECT_EQ(after("exec /trainshed/pod/bin/trainshed-worker: no such file or directory"),
            Cause::kMissingDependency);
  EXPECT_EQ(after("/lib64/libc.so.6: version `GLIBC_2.28' not found"), Cause::kMissingDependency);
  EXPECT_EQ(after("nvidia-container-cli: initialization error"), Cause::kWorkerLost);
  EXPECT_EQ(InState("Succeeded", R"({"terminated": {"exitCode": 0}})").verdict.evidence, "");
}

TEST(PodStatusTest, APodWhoseContainersExitedWellHasEndedBeforeItsPhaseSaysSo) {
  EXPECT_TRUE(InState("Running", R"({"terminated": {"exitCode": 0}})").ended);
  EXPECT_FALSE(InState("Running", R"({"terminated": {"exitCode": 137}})").ended);
  const PodStatus with_sidecar = Read(R"({"phase": "Running",
      "initContainerStatuses": [{"state": {"running": {}}}],
      "containerStatuses": [{"name": "job", "state": {"terminated": {"exitCode": 0}}}]})");
  EXPECT_FALSE(with_sidecar.ended);
}

TEST(PodStatusTest, APodThatIsBeingDeletedHasNotEnded) {
  const PodStatus going = ReadPod(Json::parse(R"({"metadata": {"deletionTimestamp": "now"},
      "spec": {"nodeName": "n1"}, "status": {"phase": "Running"}})"));
  EXPECT_FALSE(going.ended);
  EXPECT_THAT(going.wait, HasSubstr("confirm that its pod on node n1 has ended"));
  EXPECT_FALSE(ReadPod(Json::parse(R"({"spec": 1, "status": {"conditions": "x"}})")).ended);
}

}  // namespace
}  // namespace trainshed::server::kubernetes
