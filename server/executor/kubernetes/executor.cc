#include "server/executor/kubernetes/executor.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/digest.h"
#include "base/job_folders.h"
#include "base/pod_layout.h"
#include "base/rpc/host_port.h"
#include "base/rpc/manifest.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/executor/kubernetes/fleet.h"

namespace trainshed::server {
namespace {

using kubernetes::Fleet;

constexpr char kServiceAccountFolder[] = "/var/run/secrets/kubernetes.io/serviceaccount";
constexpr int kMostCheckpointFiles = 20'000;

absl::Status Blame(std::string_view flag, const absl::Status& status) {
  return status.ok() ? status
                     : absl::InvalidArgumentError(absl::StrCat(flag, ": ", status.message()));
}

absl::StatusOr<HostPort> FindApi(const KubernetesSettings& settings) {
  if (!settings.api.empty()) return ParseHostPort(settings.api);
  const char* host = std::getenv("KUBERNETES_SERVICE_HOST");
  const char* port = std::getenv("KUBERNETES_SERVICE_PORT");
  if (host == nullptr || port == nullptr) {
    return absl::InvalidArgumentError(
        "outside a pod the server needs it, with --kube-ca, --kube-token and --kube-namespace");
  }
  // The brackets are for an IPv6 address.
  return ParseHostPort(absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                                    : absl::StrCat(host, ":", port));
}

absl::StatusOr<kubernetes::ApiAccess> FindApiAccess(const KubernetesSettings& settings) {
  const absl::StatusOr<HostPort> api = FindApi(settings);
  RETURN_IF_ERROR(Blame("--kube-api", api.status()));
  // A pod's own token is for its own cluster alone.
  if (!settings.api.empty() &&
      (settings.ca.empty() || settings.token.empty() || settings.name_space.empty())) {
    return absl::InvalidArgumentError(
        "--kube-api needs --kube-ca, --kube-token and --kube-namespace too");
  }
  const Path own = kServiceAccountFolder;
  kubernetes::ApiAccess cluster{
      api->host, api->port, settings.ca.empty() ? own / "ca.crt" : settings.ca,
      settings.token.empty() ? own / "token" : settings.token, settings.name_space};
  RETURN_IF_ERROR(Blame("--kube-ca", ReadFile(cluster.ca).status()));
  RETURN_IF_ERROR(Blame("--kube-token", ReadFile(cluster.token).status()));
  if (cluster.name_space.empty()) {
    const absl::StatusOr<std::string> name = ReadFile(own / "namespace");
    RETURN_IF_ERROR(Blame("--kube-namespace", name.status()));
    cluster.name_space = absl::StripAsciiWhitespace(*name);
  }
  return cluster;
}

absl::StatusOr<kubernetes::Json> LoadTemplate(const Path& file) {
  if (file.empty()) return kubernetes::Json::object();
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  return kubernetes::ParseTemplate(text);
}

// A worker that dies with its pod cannot say whether the job had saved anything.
bool WasWrittenSince(const Path& folder, absl::Time start) {
  bool found = false;
  int entries = 0;
  WalkFolder(
      folder,
      [&](const std::string&, const struct stat& info) {
        found = found || (S_ISREG(info.st_mode) && absl::TimeFromTimespec(info.st_mtim) > start);
        return !found && ++entries < kMostCheckpointFiles;
      },
      [](const std::string&, const absl::Status&) {});
  return found;
}

// Empty if the job's checkpoints are on a volume that the server may not have.
Path CheckpointsOf(const JobFolders& folders, const v1::JobSpec& spec) {
  if (spec.checkpoint_dir().empty()) return folders.checkpoints();
  const Path below = Path(spec.checkpoint_dir()).lexically_normal();
  const bool inside = !spec.has_workdir() && below.is_relative() && *below.begin() != "..";
  return inside ? folders.work() / below : Path();
}

// Empty if the end of the attempt says nothing against a node.
std::string FaultyNodeOf(const v1::Attempt& attempt) {
  const bool has_gpu_fault = attempt.cause() == v1::CAUSE_DEVICE_FAULT;
  if (!attempt.has_failed_rank()) return has_gpu_fault ? attempt.node() : "";
  // Kubernetes takes a minute to notice that a node is dead, and until then it looks empty.
  const bool was_lost = attempt.cause() == v1::CAUSE_WORKER_LOST;
  return has_gpu_fault || was_lost ? attempt.ranks(attempt.failed_rank()).node() : "";
}

v1::AttemptResult ToResult(kubernetes::Verdict verdict, bool made_progress) {
  v1::AttemptResult result =
      MakeResult(verdict.cause, std::move(verdict.summary), std::move(verdict.advice));
  if (!verdict.evidence.empty()) result.add_evidence(std::move(verdict.evidence));
  result.set_hit_budget(verdict.cause == Cause::kHostOom);
  result.set_made_progress(made_progress);
  *result.mutable_run_time() = ToProto(verdict.run_time);
  return result;
}

class KubernetesExecutor final : public Executor {
 public:
  KubernetesExecutor(KubernetesExecutorOptions options, const kubernetes::ApiAccess& cluster,
                     kubernetes::Json pod_template)
      : options_(std::move(options)),
        name_space_(cluster.name_space),
        server_(Digest("kubernetes:" + options_.seed).substr(0, 16)),
        fleet_(cluster, {options_.settings, std::move(pod_template), server_, getuid(), getgid()}) {
  }

  void Open(Listener* listener) override {
    listener_ = listener;
    fleet_.Open();
  }

  void Close() override { fleet_.Close(); }

  // Paths are those of the job's pod, which the server cannot see.
  absl::Status Check(const std::string& /*owner*/, const v1::JobSpec& spec) const override {
    return kubernetes::CheckImageName(spec.image());
  }

  void Start(WorkerId id, const v1::Job& job, const std::string& placed_on,
             std::string credential) override {
    const v1::Attempt& attempt = *job.attempts().rbegin();
    const JobFolders folders{options_.layout.job(id.attempt.job)};
    Fleet::PodRequest request{.plan = Plan(job),
                              .rank = id.rank,
                              .assignment = Assign(attempt, std::move(credential)),
                              .had_pod = !placed_on.empty()};
    const std::string name = request.plan.name;
    request.prepare = [this, folders, owner = job.owner()] {
      return MakeMounts(folders.root, owner);
    };
    request.stalled = [this, id, name](std::string why) {
      if (IsCurrent(id, name)) listener_->OnStalled(id, std::move(why));
    };
    request.placed = [this, id, name](std::string node) {
      if (IsCurrent(id, name)) listener_->OnPlaced(id, std::move(node));
    };
    request.ended = [this, id, name, checkpoints = CheckpointsOf(folders, job.spec()),
                     start = FromProto(attempt.start_time())](kubernetes::Verdict verdict) {
      const bool progress =
          id.rank == 0 && !checkpoints.empty() && WasWrittenSince(checkpoints, start);
      if (IsCurrent(id, name)) listener_->OnEnded(id, ToResult(std::move(verdict), progress));
    };
    const absl::MutexLock lock(mutex_);
    names_[id.attempt] = name;
    fleet_.Start(std::move(request));
  }

  // A pod may wait for a node for hours.
  bool StartsPromptly() const override { return false; }

  void Complete(v1::ClaimAttemptResponse& response) const override {
    response.set_placed_elsewhere(true);
    for (v1::GpuGrant& grant : *response.mutable_gpus()) grant.clear_id();
  }

  void Stop(WorkerId id) override {
    const absl::MutexLock lock(mutex_);
    if (const auto found = names_.find(id.attempt); found != names_.end())
      fleet_.Stop(found->second, id.rank);
  }

  // An attempt's workers are all released together, and its Job goes with the first.
  void Release(WorkerId id) override {
    const absl::MutexLock lock(mutex_);
    if (auto found = names_.extract(id.attempt)) fleet_.Release(std::move(found.mapped()));
  }

  // A pod of its own, since the server's may reach what jobs may not.
  absl::Status StartNotifier(const std::string& owner,
                             const v1::Notification& notification) override {
    v1::Assignment assignment;
    assignment.set_cache(pod::kCache);
    *assignment.mutable_notification() = notification;
    const std::string& job = notification.job_id();
    fleet_.Start(
        {.plan = {.name = NotifierName(job),
                  .job = job,
                  .owner = owner,
                  .image = options_.settings.worker_image,
                  .cache = CacheOnClaim(owner)},
         .assignment = assignment.SerializeAsString(),
         .prepare = [this, job, owner] { return MakeMounts(options_.layout.jobs() / job, owner); },
         .stalled = [](const std::string&) {},
         .placed = [](const std::string&) {},
         .ended = [](const kubernetes::Verdict&) {}});
    return absl::OkStatus();
  }

  void ReleaseNotifier(const std::string& job) override { fleet_.Release(NotifierName(job)); }

  // The fleet removes by itself what an earlier one left, as soon as the API answers.
  absl::StatusOr<std::vector<WorkerId>> List() const override { return std::vector<WorkerId>(); }

  std::map<pid_t, WorkerId> Locate(const std::vector<pid_t>& /*processes*/) const override {
    return {};
  }

  std::vector<v1::Protection> Protections() const override {
    const bool has_gpus = !options_.settings.gpu_resource.empty();
    return {Protect("admission", true, "Kubernetes places each pod by the memory that it requests"),
            Protect("watchdog", true,
                    "samples the anonymous and shared memory of each job's whole process tree, "
                    "every 1 to 100 ms"),
            Protect("cgroup", true,
                    absl::StrCat("each attempt is a pod in the namespace ", Printable(name_space_),
                                 ", with a limit of its budget plus ",
                                 FormatSize(kubernetes::kWorkerAllowance))),
            Protect("cleanup", true, "each job's processes end with its pod"),
            Protect("GPU guard", has_gpus,
                    has_gpus ? "refuses each CUDA or HIP allocation past a job's budget"
                             : "--kube-gpus is none, so jobs run on the CPU")};
  }

 private:
  std::string NotifierName(const std::string& job) const {
    return absl::StrCat("trainshed-", job, "-notify-", server_.substr(0, 8));
  }

  std::string CacheOnClaim(const std::string& owner) const {
    return options_.layout.cache(owner).lexically_relative(options_.layout.jobs());
  }

  // Left to the kubelet, these folders would be root's.
  absl::Status MakeMounts(const Path& job_folder, const std::string& owner) const {
    RETURN_IF_ERROR(MakeFolders(job_folder, 0770));
    for (const Path& own :
         {options_.layout.jobs() / kubernetes::HomeOnClaim(owner), options_.layout.cache(owner)}) {
      RETURN_IF_ERROR(MakeFolders(own, 0770));
      // The kubelet must pass through to mount it, and on NFS root may be nobody.
      if (chmod(own.parent_path().c_str(), 0711) != 0)
        return ErrnoError("open up", own.parent_path());
    }
    return absl::OkStatus();
  }

  // False once the worker has been released, even if its attempt has started again.
  bool IsCurrent(WorkerId id, const std::string& name) {
    const absl::MutexLock lock(mutex_);
    const auto found = names_.find(id.attempt);
    return found != names_.end() && found->second == name;
  }

  std::string Assign(const v1::Attempt& attempt, std::string credential) const {
    v1::Assignment assignment;
    *assignment.mutable_server_address() = options_.address;
    assignment.set_credential(std::move(credential));
    assignment.set_job_dir(pod::kJobFolder);
    assignment.set_cache(pod::kCache);
    *assignment.mutable_start_time() = attempt.start_time();
    return assignment.SerializeAsString();
  }

  kubernetes::PodPlan Plan(const v1::Job& job) const {
    const v1::Attempt& attempt = *job.attempts().rbegin();
    // After a restore from a backup, IDs come round again.
    const std::string unique =
        Digest(absl::StrCat(server_, absl::ToUnixNanos(FromProto(attempt.start_time()))));
    kubernetes::PodPlan plan{
        .name =
            absl::StrCat("trainshed-", job.id(), "-", attempt.number(), "-", unique.substr(0, 8)),
        .job = job.id(),
        .attempt = attempt.number(),
        .pods = std::max(1, attempt.ranks_size()),
        .owner = job.owner(),
        .image = job.spec().image(),
        .memory = attempt.host_budget_bytes(),
        .cpus = job.spec().cpus(),
        .gpus = attempt.devices_size(),
        .gpu_memory = attempt.devices().empty() ? 0 : attempt.devices(0).budget_bytes(),
        .built_in = job.spec().built_in(),
        .has_packages = job.spec().has_packages(),
        .cache = CacheOnClaim(job.owner()),
        .stop_grace = FromProto(job.spec().stop_grace())};
    for (const v1::Attempt& earlier : job.attempts()) {
      if (const std::string node = FaultyNodeOf(earlier); !node.empty()) {
        plan.faulty_nodes.insert(node);
      }
    }
    return plan;
  }

  const KubernetesExecutorOptions options_;
  const std::string name_space_;
  const std::string server_;
  Listener* listener_ = nullptr;
  absl::Mutex mutex_;
  std::map<AttemptId, std::string> names_ ABSL_GUARDED_BY(mutex_);
  Fleet fleet_;
};

}  // namespace

absl::StatusOr<scheduler::ClusterLimits> DescribeCluster(const KubernetesSettings& settings) {
  scheduler::ClusterLimits cluster{.first_memory = std::min(settings.memory, settings.max_memory),
                                   .max_memory = settings.max_memory,
                                   .shares_gpus = settings.hami,
                                   .max_pending = settings.max_pending,
                                   .gang_timeout = settings.gang_timeout};
  const bool nvidia = settings.gpu_resource.starts_with("nvidia.com/");
  if (settings.hami && !nvidia) {
    return absl::InvalidArgumentError("--kube-gpu-sharing hami needs --kube-gpus nvidia");
  }
  if (settings.gpu_resource.empty()) return cluster;
  if (!settings.gpu_memory) {
    return absl::InvalidArgumentError(
        "--kube-gpus needs --kube-gpu-memory, the size of the cluster's largest GPU");
  }
  cluster.gpu_kind = nvidia ? scheduler::DeviceKind::kCuda : scheduler::DeviceKind::kHip;
  cluster.gpu_memory = *settings.gpu_memory;
  return cluster;
}

absl::StatusOr<std::unique_ptr<Executor>> MakeKubernetesExecutor(
    KubernetesExecutorOptions options) {
  const KubernetesSettings& settings = options.settings;
  if (settings.worker_image.empty() || settings.claim.empty()) {
    return absl::InvalidArgumentError(
        "--executor kubernetes needs --kube-worker-image and --kube-claim");
  }
  RETURN_IF_ERROR(Blame("--kube-worker-image", kubernetes::CheckImageName(settings.worker_image)));
  RETURN_IF_ERROR(Blame("--kube-image", kubernetes::CheckImageName(settings.image)));
  absl::StatusOr<kubernetes::Json> pod_template = LoadTemplate(settings.pod_template);
  RETURN_IF_ERROR(Blame("--kube-template", pod_template.status()));
  ASSIGN_OR_RETURN(const kubernetes::ApiAccess cluster, FindApiAccess(settings));
  return std::make_unique<KubernetesExecutor>(std::move(options), cluster,
                                              *std::move(pod_template));
}

}  // namespace trainshed::server
