#include "server/executor/kubernetes/manifest.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/digest.h"
#include "base/gpu_context.h"
#include "base/pod_layout.h"
#include "base/text.h"

namespace trainshed::server::kubernetes {
namespace {

constexpr size_t kLongestImageName = 512;
// After the job's own grace, for the worker to deliver its log and results.
constexpr absl::Duration kTimeToDeliver = absl::Seconds(20);
// For a server that never comes back. One that does removes each Job at once.
constexpr absl::Duration kKeepEndedJob = absl::Hours(7 * 24);

constexpr char kOwnVolume[] = "trainshed-pod";
constexpr char kSecretVolume[] = "trainshed-secret";
constexpr char kClaimVolume[] = "trainshed-claim";
constexpr char kShmVolume[] = "trainshed-shm";

int64_t Mebibytes(Bytes size) { return (size + MiB(1) - 1) / MiB(1); }

Json Variable(std::string_view name, std::string_view value) {
  return {{"name", name}, {"value", value}};
}

Json Metadata(const Blueprint& blueprint, const PodPlan& plan) {
  return {{"labels",
           {{"app.kubernetes.io/managed-by", "trainshed"},
            {kServerLabel, blueprint.server},
            {kNameLabel, plan.name},
            {"trainshed/job", plan.job},
            {"trainshed/attempt", absl::StrCat(plan.attempt)}}},
          {"annotations", {{"trainshed/owner", plan.owner}}}};
}

// What the "restricted" Pod Security Standard asks of a container.
Json Unprivileged() {
  return {{"allowPrivilegeEscalation", false}, {"capabilities", {{"drop", Json::array({"ALL"})}}}};
}

Json Resources(const KubernetesSettings& settings, const PodPlan& plan) {
  Json resources;
  resources["requests"]["memory"] = resources["limits"]["memory"] =
      absl::StrCat(Mebibytes(plan.memory + kWorkerAllowance), "Mi");
  if (plan.cpus > 0) resources["requests"]["cpu"] = absl::StrCat(plan.cpus);
  if (plan.gpus == 0) return resources;
  resources["limits"][settings.gpu_resource] = absl::StrCat(plan.gpus);
  // HAMi counts a GPU's context, which the guard does not. Without a size it gives the whole card.
  const Bytes card = settings.gpu_memory.value_or(0);
  const Bytes part = plan.gpu_memory + ContextAllowance(card);
  if (settings.hami && part < card) {
    resources["limits"]["nvidia.com/gpumem"] = absl::StrCat(Mebibytes(part));
  }
  return resources;
}

// Unless the template has given one.
void AddPullPolicy(const KubernetesSettings& settings, Json& container) {
  if (!settings.pull_policy.empty() && container["image"] == settings.worker_image) {
    container.emplace("imagePullPolicy", settings.pull_policy);
  }
}

Json JobContainer(const Blueprint& blueprint, const PodPlan& plan) {
  const KubernetesSettings& settings = blueprint.settings;
  // The image has no account for the pod's user, and PyTorch for one wants a name.
  Json container = {
      {"securityContext", Unprivileged()},
      {"env", Json::array({Variable("HOME", pod::kHome), Variable("USER", "trainshed"),
                           Variable("LOGNAME", "trainshed")})}};
  // NVIDIA's images say "all", which would show a pod the GPUs that it did not ask for.
  if (plan.gpus == 0) container["env"].push_back(Variable("NVIDIA_VISIBLE_DEVICES", "void"));
  if (plan.pods > 1) {
    container["env"].push_back({{"name", pod::kAddressVariable},
                                {"valueFrom", {{"fieldRef", {{"fieldPath", "status.podIP"}}}}}});
  }
  Overlay(container, Find(At(blueprint.pod_template, "spec.containers"), "name", kJobContainer));
  Json mounts = Json::array({
      {{"name", kOwnVolume}, {"mountPath", pod::kOwnFolder}},
      {{"name", kSecretVolume}, {"mountPath", pod::kSecretFolder}, {"readOnly", true}},
      {{"name", kClaimVolume}, {"mountPath", pod::kJobFolder}, {"subPath", plan.job}},
      {{"name", kClaimVolume}, {"mountPath", pod::kHome}, {"subPath", HomeOnClaim(plan.owner)}},
      {{"name", kClaimVolume}, {"mountPath", pod::kCache}, {"subPath", plan.cache}},
  });
  // The usual 64 MiB are too few for PyTorch's data loaders.
  if (Find(At(container, "volumeMounts"), "mountPath", "/dev/shm").is_null()) {
    mounts.push_back({{"name", kShmVolume}, {"mountPath", "/dev/shm"}});
  }
  const std::string& usual = settings.image.empty() ? settings.worker_image : settings.image;
  Overlay(container, {{"name", kJobContainer},
                      {"image", plan.image.empty() ? usual : plan.image},
                      {"command", Json::array({pod::kWorker, pod::kRunFlag})},
                      {"resources", Resources(settings, plan)},
                      {"volumeMounts", std::move(mounts)},
                      {"terminationMessagePolicy", "FallbackToLogsOnError"}});
  AddPullPolicy(settings, container);
  return container;
}

Json InjectContainer(const Blueprint& blueprint, const PodPlan& plan, const Json& job) {
  Json container = {
      {"name", kInjectContainer},
      {"image", blueprint.settings.worker_image},
      {"command", Json::array({"trainshed-worker", pod::kInjectFlag})},
      {"securityContext", At(job, "securityContext")},
      {"volumeMounts", Json::array({{{"name", kOwnVolume}, {"mountPath", pod::kOwnFolder}}})},
      {"terminationMessagePolicy", "FallbackToLogsOnError"}};
  AddPullPolicy(blueprint.settings, container);
  if (plan.built_in) container["command"].push_back(pod::kWithTrainerFlag);
  if (plan.has_packages) container["command"].push_back(pod::kWithUvFlag);
  // A ResourceQuota wants them on every container. Equal ones add nothing to the pod's.
  for (const char* side : {"requests", "limits"}) {
    for (const char* name : {"cpu", "memory"}) {
      const Json& amount = At(job, absl::StrCat("resources.", side, ".", name));
      if (!amount.is_null()) container["resources"][side][name] = amount;
    }
  }
  return container;
}

Json AvoidNodes(const std::set<std::string>& nodes) {
  Json term = {{"weight", 100}};
  for (const std::string& node : nodes) {
    term["preference"]["matchFields"].push_back(
        {{"key", "metadata.name"}, {"operator", "NotIn"}, {"values", Json::array({node})}});
  }
  Json spec;
  spec["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"].push_back(
      std::move(term));
  return spec;
}

// Only a preference: two pods on one node still train.
Json SpreadOverNodes(const PodPlan& plan) {
  const Json own_pods = {{"labelSelector", {{"matchLabels", {{kNameLabel, plan.name}}}}},
                         {"topologyKey", "kubernetes.io/hostname"}};
  Json spec;
  spec["affinity"]["podAntiAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"].push_back(
      {{"weight", 100}, {"podAffinityTerm", own_pods}});
  return spec;
}

Json PodSpec(const Blueprint& blueprint, const PodPlan& plan) {
  Json spec = {{"automountServiceAccountToken", false},
               {"enableServiceLinks", false},
               {"nodeSelector", {{"kubernetes.io/os", "linux"}, {"kubernetes.io/arch", "amd64"}}},
               {"securityContext",
                {{"runAsUser", blueprint.user},
                 {"runAsGroup", blueprint.group},
                 {"runAsNonRoot", blueprint.user != 0},
                 {"seccompProfile", {{"type", "RuntimeDefault"}}}}}};
  Overlay(spec, At(blueprint.pod_template, "spec"));
  if (plan.gpus > 0) {
    spec["tolerations"].push_back({{"key", blueprint.settings.gpu_resource},
                                   {"operator", "Exists"},
                                   {"effect", "NoSchedule"}});
    Overlay(spec, At(blueprint.pod_template, "gpuSpec"));
  }
  // Kubernetes weighs the two alike, and sharing a node is better than a faulty one.
  if (!plan.faulty_nodes.empty()) {
    Overlay(spec, AvoidNodes(plan.faulty_nodes));
  } else if (plan.pods > 1) {
    Overlay(spec, SpreadOverNodes(plan));
  }
  const Json job = JobContainer(blueprint, plan);
  spec["containers"] = Json::array({job});
  Overlay(
      spec,
      {{"restartPolicy", "Never"},
       {"terminationGracePeriodSeconds", absl::ToInt64Seconds(plan.stop_grace + kTimeToDeliver)},
       {"initContainers", Json::array({InjectContainer(blueprint, plan, job)})},
       {"volumes", Json::array({
                       {{"name", kOwnVolume}, {"emptyDir", Json::object()}},
                       {{"name", kShmVolume}, {"emptyDir", {{"medium", "Memory"}}}},
                       {{"name", kSecretVolume}, {"secret", {{"secretName", plan.name}}}},
                       {{"name", kClaimVolume},
                        {"persistentVolumeClaim", {{"claimName", blueprint.settings.claim}}}},
                   })}});
  return spec;
}

absl::Status CheckSpec(const Json& spec, std::string_view where) {
  for (const char* list : {"containers", "initContainers", "tolerations", "volumes"}) {
    if (!At(spec, list).is_null() && !At(spec, list).is_array()) {
      return absl::InvalidArgumentError(absl::StrCat(where, ".", list, " must be a list"));
    }
  }
  for (const Json& container : At(spec, "containers")) {
    if (where != "spec" || Text(container, "name") != kJobContainer) {
      return absl::InvalidArgumentError(absl::StrCat(
          where, ".containers: the only one allowed is \"job\", under spec; a sidecar goes in ",
          "initContainers, with restartPolicy Always, so that the pod can end"));
    }
    for (const char* own : {"image", "command", "args"}) {
      if (container.contains(own)) {
        return absl::InvalidArgumentError(
            absl::StrCat("the container's ", own, " is for Trainshed to set"));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Json> ParseTemplate(std::string_view text) {
  Json parsed;
  try {
    parsed = Json::parse(text);
  } catch (const Json::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat("it must be JSON: ", Printable(error.what())));
  }
  if (!parsed.is_object()) return absl::InvalidArgumentError("it must be a JSON object");
  for (const auto& [key, part] : parsed.items()) {
    if (key != "metadata" && key != "spec" && key != "gpuSpec") {
      return absl::InvalidArgumentError(
          absl::StrCat("'", Printable(key), "' is not metadata, spec or gpuSpec"));
    }
    if (!part.is_object() && !part.is_null()) {
      return absl::InvalidArgumentError(absl::StrCat(key, " must be an object"));
    }
    if (absl::Status status = CheckSpec(part, key); !status.ok()) return status;
  }
  return parsed;
}

absl::Status CheckImageName(std::string_view image) {
  const auto allowed = [](char letter) {
    return absl::ascii_isalnum(letter) ||
           std::string_view("._-/:@+[]").find(letter) != std::string_view::npos;
  };
  if (image.size() <= kLongestImageName && std::ranges::all_of(image, allowed)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "'", Printable(image, 200), "' is not the name of an image, such as pytorch/pytorch:latest"));
}

std::string HomeOnClaim(std::string_view owner) {
  return absl::StrCat("homes/", Digest(owner).substr(0, 32));
}

Json JobManifest(const Blueprint& blueprint, const PodPlan& plan) {
  Json metadata = At(blueprint.pod_template, "metadata");
  Overlay(metadata, Metadata(blueprint, plan));
  Json job = {{"apiVersion", "batch/v1"},
              {"kind", "Job"},
              {"metadata", metadata},
              {"spec",
               {{"backoffLimit", 0},
                {"podReplacementPolicy", "Failed"},
                {"ttlSecondsAfterFinished", absl::ToInt64Seconds(kKeepEndedJob)},
                {"template", {{"metadata", metadata}, {"spec", PodSpec(blueprint, plan)}}}}}};
  job["metadata"]["name"] = plan.name;
  // Kueue would take a pod that has it for a second workload.
  job["spec"]["template"]["metadata"]["labels"].erase(kKueueLabel);
  if (plan.pods == 1) return job;
  // With a limit for the whole Job, one failed pod would have the others deleted before they had
  // delivered their logs.
  job["spec"].erase("backoffLimit");
  Overlay(job["spec"], {{"completionMode", "Indexed"},
                        {"completions", plan.pods},
                        {"parallelism", plan.pods},
                        {"backoffLimitPerIndex", 0}});
  return job;
}

Json SecretManifest(const Blueprint& blueprint, const PodPlan& plan,
                    const std::vector<std::string>& assignments, std::string_view job_uid) {
  Json data;
  for (int rank = 0; rank < std::ssize(assignments); ++rank) {
    data[pod::AssignmentFile(absl::StrCat(rank))] = absl::Base64Escape(assignments[rank]);
  }
  Json metadata = Metadata(blueprint, plan);
  metadata["name"] = plan.name;
  metadata["ownerReferences"].push_back(
      {{"apiVersion", "batch/v1"}, {"kind", "Job"}, {"name", plan.name}, {"uid", job_uid}});
  return {{"apiVersion", "v1"},
          {"kind", "Secret"},
          {"metadata", std::move(metadata)},
          {"immutable", true},
          {"data", std::move(data)}};
}

}  // namespace trainshed::server::kubernetes
