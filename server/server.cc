#include "server/server.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "absl/cleanup/cleanup.h"
#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/doorbell.h"
#include "base/home.h"
#include "base/process.h"
#include "base/rpc/channel.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "scheduler/host/host_pool.h"
#include "server/executor/kubernetes/executor.h"
#include "server/executor/local/cgroup_root.h"
#include "server/executor/local/executor.h"
#include "server/jobs/notifier.h"
#include "server/machine/allocation.h"
#include "server/machine/host_record.h"
#include "server/machine/login_session.h"
#include "server/rpc/backend.h"
#include "server/rpc/listener.h"
#include "server/web/dashboard.h"

namespace trainshed::server {
namespace {

// Wait reasons and memory figures drift without any event.
constexpr absl::Duration kFollowerRefresh = absl::Seconds(1);
constexpr int kMaxRunningPods = 1000;

std::string UserName() {
  const passwd* user = getpwuid(getuid());
  return user == nullptr ? absl::StrCat(getuid()) : Printable(user->pw_name);
}

bool IsLocal(const Settings& settings) { return settings.executor == ExecutorKind::kLocal; }

scheduler::Config Configure(const Settings& settings, const Users& users) {
  scheduler::Config config{.cpus = settings.cpus.value_or(UsableCpus()),
                           .pause_limit = settings.pause_limit,
                           .silence_limit = settings.kubernetes.node_timeout};
  config.max_running = settings.max_running.value_or(
      IsLocal(settings) ? std::max(32, 8 * std::min(config.cpus, 4096)) : kMaxRunningPods);
  for (const v1::User& user : users.List()) config.quotas[user.name()] = ToQuota(user.quota());
  return config;
}

absl::StatusOr<scheduler::DeviceLimits> LimitHostMemory(const Settings& settings, Bytes total) {
  scheduler::DeviceLimits limits{.total = total};
  limits.headroom =
      settings.headroom.value_or(std::min(std::clamp(total / 16, MiB(256), GiB(2)), total / 4));
  limits.limit = settings.host_memory.value_or(SlurmMemory().value_or(limits.limit));
  if (limits.headroom <= total - MiB(16)) return limits;
  return absl::InvalidArgumentError(absl::StrCat("--headroom: ", FormatSize(limits.headroom),
                                                 " leaves nothing of this machine's ",
                                                 FormatSize(total)));
}

absl::StatusOr<scheduler::PoolMaker> ChoosePool(const Settings& settings,
                                                const scheduler::DeviceLimits& host) {
  if (IsLocal(settings)) return scheduler::HostPoolOf(host);
  ASSIGN_OR_RETURN(const scheduler::ClusterLimits cluster, DescribeCluster(settings.kubernetes));
  return scheduler::ClusterPoolOf(cluster);
}

// Empty if the kernel will not be enforcing budgets.
absl::StatusOr<Path> SetUpCgroup(const Settings& settings) {
  if (!settings.cgroup.empty()) {
    RETURN_IF_ERROR(AdoptCgroup(settings.cgroup));
    return settings.cgroup;
  }
  const Path found = FindSystemdCgroup();
  const absl::Status adopted = found.empty() ? absl::OkStatus() : AdoptCgroup(found);
  if (!adopted.ok()) LOG(WARNING) << adopted.message();
  return adopted.ok() ? found : Path();
}

void ListPaths(const std::vector<NamedPath>& paths,
               google::protobuf::RepeatedPtrField<v1::NamedPath>& list) {
  for (const NamedPath& named : paths) {
    v1::NamedPath& proto = *list.Add();
    proto.set_name(named.name);
    proto.set_path(named.path.native());
  }
}

v1::ServerInfo Describe(const Layout& layout, const Settings& settings,
                        const scheduler::Config& config, Bytes headroom, const Executor& executor,
                        const std::optional<Network>& network) {
  v1::ServerInfo info;
  info.set_pid(getpid());
  info.set_version(TRAINSHED_VERSION);
  info.set_home(layout.home.native());
  *info.mutable_start_time() = ToProto(absl::Now());
  info.set_cpus(config.cpus);
  info.set_executor(IsLocal(settings) ? "local" : "kubernetes");
  if (network) info.set_address(ToString(network->advertised));
  ListPaths(settings.pythons, *info.mutable_pythons());
  ListPaths(settings.data_folders, *info.mutable_data_folders());
  v1::Limits& limits = *info.mutable_limits();
  limits.set_max_request_bytes(kMaxRequestSize);
  limits.set_max_upload_bytes(settings.max_upload);
  limits.set_max_log_bytes(settings.max_log);
  limits.set_max_queued_jobs(settings.max_queued);
  limits.set_max_running_jobs(config.max_running);
  if (settings.retention != absl::InfiniteDuration()) {
    *limits.mutable_retention() = ToProto(settings.retention);
  }
  if (IsLocal(settings)) {
    const std::optional<Bytes> slurm = settings.host_memory ? std::nullopt : SlurmMemory();
    *info.add_protections() =
        Protect("admission", true,
                absl::StrCat("jobs get only host memory that is measured to be free, less ",
                             FormatSize(headroom), " of headroom",
                             slurm ? ", and at most Slurm's " + FormatSize(*slurm) : ""));
  }
  for (v1::Protection& protection : executor.Protections()) {
    *info.add_protections() = std::move(protection);
  }
  return info;
}

}  // namespace

// A cluster's attempts belong to no one machine.
absl::Status CheckOwnHost(const Layout& layout, const Settings& settings, bool deliberate) {
  return IsLocal(settings) ? CheckHost(layout, deliberate) : absl::OkStatus();
}

absl::Status Serve(const Layout& layout, const Settings& settings, int stop_descriptor,
                   const std::function<void()>& on_ready) {
  // On a full disk the server must still start, so that room can be made.
  if (const absl::Status recorded = IsLocal(settings) ? RecordHost(layout) : absl::OkStatus();
      !absl::IsResourceExhausted(recorded)) {
    RETURN_IF_ERROR(recorded);
  }
  ASSIGN_OR_RETURN(const Path worker_program, SiblingProgram("trainshed-worker"));
  ASSIGN_OR_RETURN(const Path cgroup, SetUpCgroup(settings));
  ASSIGN_OR_RETURN(const Bytes machine, TotalHostMemory());
  const std::optional<ContainerLimit> container =
      ContainerLimit::Find(settings.sysfs / "fs/cgroup", ReadProcFile(getpid(), "cgroup"), machine);

  const bool local = IsLocal(settings);

  DiskReserve reserve(layout.reserve());
  absl::StatusOr<std::unique_ptr<Store>> opened = Store::Open(layout, UserName());
  while (absl::IsResourceExhausted(opened.status()) && reserve.Spend(DiskReserve::Share::kAll)) {
    opened = Store::Open(layout, UserName());
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<Store> store, std::move(opened));
  for (const Path& folder : {layout.logs(), layout.blobs(), layout.jobs()}) {
    RETURN_IF_ERROR(MakeFolders(folder));
  }
  RETURN_IF_ERROR(Sync(layout.home));
  const LogStore logs(layout.logs());
  const BlobStore blobs(layout.blobs());
  ASSIGN_OR_RETURN(const std::unique_ptr<Users> users, Users::Load(store.get()));
  const scheduler::Config config = Configure(settings, *users);
  ASSIGN_OR_RETURN(const scheduler::DeviceLimits host,
                   LimitHostMemory(settings, container ? container->limit() : machine));
  ASSIGN_OR_RETURN(const scheduler::PoolMaker make_pool, ChoosePool(settings, host));
  ASSIGN_OR_RETURN(const std::optional<Network> network, SetUpNetwork(layout, settings));
  ASSIGN_OR_RETURN(
      const Accounts accounts,
      Accounts::Open(layout, users.get(), store->identity().local_owner(), network && local));
  if (network) {
    LOG(INFO) << "listening on " << ToString(network->listen)
              << (network->certificate ? " with TLS; " : " without TLS; ")
              << (local ? accounts.Describe() : "jobs run in pods");
  }

  const MarkerFamily markers(store->identity().secret());
  HostProbe probe([&](pid_t process) { return markers.Includes(process); }, container);
  ASSIGN_OR_RETURN(
      const std::unique_ptr<Executor> executor,
      local ? MakeLocalExecutor({layout, worker_program, markers, cgroup, &accounts, &reserve})
            : MakeKubernetesExecutor({layout, settings.kubernetes, network.value().ForWorkers(),
                                      store->identity().secret()}));
  GpuSettings own_gpus = static_cast<const GpuSettings&>(settings);
  if (!local) own_gpus.chosen.emplace();
  ASSIGN_OR_RETURN(const std::unique_ptr<GpuInventory> gpus,
                   GpuInventory::Open(own_gpus, executor.get(), layout.park_trials()));

  const Doorbell doorbell;
  std::atomic<bool> stopping = false;
  const auto stop = [&] {
    stopping = true;
    doorbell.Ring();
  };
  StreamHub followers(kFollowerRefresh);
  StreamHub workers(absl::InfiniteDuration());
  ChannelBoard channels;
  const JobFiles files(layout, store.get(), &blobs, local ? &accounts : nullptr);
  Janitor janitor(layout, store.get(), &blobs, &files, settings.retention);
  Notifier notifier(layout, store.get(), executor.get());
  RETURN_IF_ERROR(notifier.Recover());
  web::JobTally tally(absl::Now());
  Coordinator::Hooks hooks{.changed =
                               [&](JobId job) {
                                 workers.Wake(job);
                                 followers.Wake(job);
                               },
                           .ended =
                               [&](const JobRecord& record) {
                                 janitor.Tidy(record);
                                 notifier.Add(record);
                               },
                           .drained = stop,
                           .stored = [&](const JobRecord& record) { tally.Observe(record); }};
  ASSIGN_OR_RETURN(const std::unique_ptr<Coordinator> coordinator,
                   Coordinator::Recover({store.get(), &reserve, executor.get(), &probe, gpus.get()},
                                        std::move(hooks), config, make_pool, settings.max_queued));
  janitor.Open(coordinator.get());
  notifier.Open(coordinator.get());
  const absl::Cleanup close_helpers = [&] {
    notifier.Close();
    janitor.Close();
  };
  const Planner planner(layout.plans(), &blobs, &accounts);
  const Intake intake({coordinator.get(), store.get(), executor.get(), &blobs, &reserve,
                       local ? &planner : nullptr, local ? &accounts : nullptr},
                      layout.home, settings.max_upload);

  const auto changing_protections = [&](bool check_logout) {
    // Neither this machine's GPUs nor a logout from it concern jobs in a cluster.
    if (!local) return std::vector<v1::Protection>();
    std::vector<v1::Protection> protections = gpus->Protections();
    if (check_logout) std::ranges::move(LogoutProtections(), std::back_inserter(protections));
    return protections;
  };

  Backend backend{.store = store.get(),
                  .logs = &logs,
                  .blobs = &blobs,
                  .reserve = &reserve,
                  .probe = &probe,
                  .gpus = gpus.get(),
                  .coordinator = coordinator.get(),
                  .intake = &intake,
                  .files = &files,
                  .janitor = &janitor,
                  .followers = &followers,
                  .workers = &workers,
                  .channels = &channels,
                  .users = users.get(),
                  .accounts = local ? &accounts : nullptr,
                  .catalog = &settings,
                  .own_certificate = network ? network->OwnCertificate() : "",
                  .pause_limit = settings.pause_limit,
                  .park_timeout = settings.park_timeout,
                  .max_kept = settings.max_kept,
                  .max_cache = settings.max_cache,
                  .info = Describe(layout, settings, config, host.headroom, *executor, network),
                  .changing_protections = changing_protections,
                  .stop = stop,
                  .layout = layout};
  ASSIGN_OR_RETURN(const std::unique_ptr<web::Dashboard> dashboard,
                   web::Dashboard::Start(&settings, &backend, &tally));
  backend.dashboard_link = std::bind_front(&web::Dashboard::Link, dashboard.get());
  const Listener::Doors doors{
      .own_socket = ServerSocket(layout.home),
      .worker_socket = accounts.separate() ? layout.worker_socket() : Path(),
      .network = network ? &*network : nullptr};
  ASSIGN_OR_RETURN(const std::unique_ptr<Listener> listener, Listener::Start(doors, backend));
  dashboard->SetReady();
  on_ready();
  std::array<pollfd, 1> signalled = {{{.fd = stop_descriptor, .events = POLLIN}}};
  while (!stopping && signalled[0].revents == 0) {
    doorbell.Wait(absl::InfiniteDuration(), absl::MakeSpan(signalled));
  }
  coordinator->ReleaseDrains();
  return absl::OkStatus();
}

}  // namespace trainshed::server
