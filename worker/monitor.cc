#include "worker/monitor.h"

#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "base/host_memory.h"
#include "base/rpc/time.h"
#include "base/text.h"
#include "worker/files/checkpoints.h"
#include "worker/gang/gang_watch.h"
#include "worker/gang/launchers.h"
#include "worker/hang_detector.h"
#include "worker/hold.h"
#include "worker/memory/helpers.h"
#include "worker/memory/watchdog.h"
#include "worker/process/collectives.h"
#include "worker/process/cpu_meter.h"
#include "worker/process/leftovers.h"
#include "worker/process/signals.h"
#include "worker/process/traffic.h"
#include "worker/reach/stacks.h"
#include "worker/usage_news.h"

namespace trainshed::worker {
namespace {

// After the command has ended, time for a `tee` to flush or a cleaner to clean.
constexpr absl::Duration kLinger = absl::Milliseconds(200);
constexpr absl::Duration kKillInterval = absl::Milliseconds(5);
constexpr absl::Duration kSlowChecks = absl::Seconds(2);
constexpr absl::Duration kFrozenChecks = absl::Milliseconds(250);
constexpr absl::Duration kLongGpuWait = absl::Milliseconds(500);
constexpr absl::Duration kTimeToAnswerNudge = absl::Seconds(1);
constexpr absl::Duration kTimeToTakeInterrupt = absl::Seconds(1);
// A job that uses less of one CPU is only waiting.
constexpr double kBusyShare = 0.05;
// A Python may wait several times over: for threads, and then in handlers that run at its exit.
constexpr int kMostEndedWaits = 3;
constexpr size_t kLeftoversNamed = 5;
// With less of the host's memory free, a spare process is no longer worth its share.
constexpr Bytes kFreeMemoryForSpares = GiB(1);

int64_t SystemOomKills() {
  return FindNumber(ReadFile("/proc/vmstat").value_or(""), "oom_kill").value_or(0);
}

Fd WatchChildren() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  return Fd(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
}

class JobMonitor {
 public:
  explicit JobMonitor(const Watched& watched)
      : job_(watched),
        spec_(watched.claim_response->spec()),
        watchdog_(job_.tree, job_.meter, job_.claim_response->orders().host_budget_bytes(),
                  job_.claim_response->hard_cap() || job_.claim_response->placed_elsewhere()),
        hold_(job_.tree, &watchdog_, job_.gpus, job_.spool,
              FromProto(job_.claim_response->park_timeout())),
        hang_limit_(FromProto(spec_.hang().timeout())),
        hang_(
            hang_limit_ == absl::ZeroDuration() ? absl::InfiniteDuration() : hang_limit_,
            spec_.hang().idle_only(), [this] { return CheckpointAge(); },
            [this] { return Traffic(); }) {
    const v1::ClaimAttemptResponse& claim = *job_.claim_response;
    if (claim.workers() <= 1) return;
    gang_.emplace(job_.control, [this] { return ReadStuck(); });
    seen_.ending.first_rank = claim.rank() * ProcessesOnEachNode(claim);
  }

  Observation Run() {
    RaiseThreadPriority();
    while (ProcessTree::Reap([this](pid_t pid, int status) { OnEnded(pid, status); })) {
      const absl::Time start = MonotonicNow();
      if (start >= kill_time_) {
        Kill();
        Wait(kKillInterval);
        continue;
      }
      if (job_.door != nullptr) job_.door->guests().Serve();
      job_.tree->Refresh();
      // What `exec` started ends with the attempt, and must not draw it out.
      if ((command_ended_ || leftovers_) && job_.tree->has_guests() && Own().empty())
        job_.tree->KillGuests();
      ObeyOrders();
      if (MonotonicNow() < kill_time_) Check();
      // However large the tree, watching it takes at most half of one CPU.
      const absl::Time now = MonotonicNow();
      const absl::Duration cost = std::min(now - start, absl::Milliseconds(10));
      const absl::Duration patience = hold_.frozen() ? kFrozenChecks : watchdog_.Patience();
      Wait(std::min(std::max(patience, cost), kill_time_ - now));
    }
    return Conclude();
  }

 private:
  void Check() {
    // A frozen job cannot grow, and the watchdog would thaw it.
    if (!hold_.frozen() && !watchdog_.Check()) {
      return Intervene(Intervention::kOverBudget, absl::ZeroDuration());
    }
    if (job_.gpus->broke_cap()) return Intervene(Intervention::kOverGpuCap, absl::ZeroDuration());
    if (spec_.retry().on_demand() && job_.kernel_deaths->IsAsked()) {
      Ending ending;
      Describe(ending);
      job_.kernel_deaths->Answer(std::move(ending));
    }
    Publish();
    if (asking_to_end_) stop_.Ask(*job_.tree);
    if (kill_time_ == absl::InfiniteFuture() && !Paused()) CheckTime();
  }

  bool Paused() const { return watchdog_.paused() || job_.gpus->waiting() || hold_.holds(); }

  std::vector<ProcessInfo> Own() const { return job_.tree->OwnProcesses(); }

  void OnEnded(pid_t pid, int status) {
    if (hold_.parker().OnEnded(pid)) return;
    if (job_.door != nullptr && job_.door->guests().OnEnded(pid, status)) return;
    // The failure of a trainer in the background is the job's.
    const bool work_failed = leftovers_ && leftovers_->HasWorked(pid) && status != 0;
    if (command_ended_ || (leftovers_ ? !work_failed : pid != job_.command)) return;
    AdvanceClock();
    seen_.ending.exit_code.reset();
    if (WIFSIGNALED(status)) {
      seen_.ending.signal = WTERMSIG(status);
    } else {
      seen_.ending.exit_code = WEXITSTATUS(status);
    }
    if (status == 0 && kill_time_ == absl::InfiniteFuture() && !spec_.retry().on_demand()) {
      leftovers_.emplace(seen_.run_time, [this] { return Traffic(); });
      return;
    }
    command_ended_ = true;
    // A shell that dies of SIGTERM leaves a trainer that is still saving, within the same grace.
    if (!asking_to_end_) kill_time_ = std::min(kill_time_, MonotonicNow() + kLinger);
  }

  void ObeyOrders() {
    // The time since the last look is counted as the job was then: paused or not.
    AdvanceClock();
    const bool current = job_.control->connected();
    const v1::AttendResponse orders = job_.control->orders();
    watchdog_.SetBudget(orders.host_budget_bytes());
    if (spec_.has_lease() &&
        std::exchange(budget_told_, watchdog_.budget()) != watchdog_.budget()) {
      LeaveForJob(job_.workspace->folders.budget(), absl::StrCat(budget_told_));
    }
    signs_from_server_ = orders.waits() + orders.gang().ended();
    // A job that has nothing left but idle processes has succeeded already.
    if (orders.stop().cancelled() && leftovers_ && !leftovers_->have_worked())
      command_ended_ = true;
    // The time to save begins once the job can reach its GPU memory, if it is to have that back.
    if (orders.has_stop() && !(orders.stop().graceful() && hold_.IsInTransit(orders))) {
      Stop(orders.stop());
    }
    time_left_ = orders.has_time_left() && job_.preparing.empty() ? FromProto(orders.time_left())
                                                                  : absl::InfiniteDuration();
    timeout_ = FromProto(orders.timeout());
    if (std::exchange(interrupts_, orders.interrupts()) != orders.interrupts() &&
        interrupts_ != 0) {
      Interrupt();
    }
    if (HasHelper(*job_.tree, kSpareProcess) &&
        (orders.crowded() ||
         AvailableHostMemory().value_or(kFreeMemoryForSpares) < kFreeMemoryForSpares)) {
      SignalHelpers(*job_.tree, kSpareProcess, SIGTERM);
    }
    // After any signal, so that the job sees that before it sees an allocation fail.
    job_.gpus->Check(orders, current, MonotonicNow());
    hold_.Obey(orders, /*ending=*/orders.has_stop() || kill_time_ != absl::InfiniteFuture());
    if (!hold_.parker().loss().empty() && kill_time_ == absl::InfiniteFuture()) {
      seen_.gpu_loss = hold_.parker().loss();
      kill_time_ = absl::InfinitePast();
    }
  }

  void Interrupt() {
    if (!spec_.retry().on_demand()) {
      for (const ProcessInfo& process : Own()) SignalProcess(process.id, SIGINT);
    }
    if (!hold_.frozen()) watchdog_.Reprieve();
    job_.gpus->RefuseToWaitUntil(MonotonicNow() + kTimeToTakeInterrupt);
  }

  void Stop(const v1::StopOrder& order) {
    if (gang_ && order.hung()) return EndAsHung();
    if (gang_ && order.peer_failed() && !order.graceful() && gang_->Lingers(order)) return;
    const absl::Duration grace =
        order.graceful() ? FromProto(spec_.stop_grace()) : absl::ZeroDuration();
    if (!order.cancelled() && grace > absl::ZeroDuration() && !asking_to_end_ && !command_ended_) {
      job_.spool->Notice(absl::StrCat("Stopping the job, as ", order.reason(),
                                      ". It gets SIGTERM, and ", trainshed::FormatDuration(grace),
                                      " to save."));
    }
    Intervene(Intervention::kStopOrder, grace);
    job_.gpus->RefuseToWaitUntil(absl::InfiniteFuture());
  }

  absl::Duration CpuTime() const {
    absl::Duration sum;
    for (const ProcessInfo& process : Own()) sum += process.cpu_time;
    return sum;
  }

  Bytes Traffic() { return traffic_.Sample(Own()); }

  // False until they have been seen at work.
  bool CheckLeftovers() {
    const bool had_worked = leftovers_.value().have_worked();
    if (!leftovers_.value().Check(seen_.run_time, Own())) {
      command_ended_ = true;
      kill_time_ = MonotonicNow();
      return false;
    }
    if (!had_worked && leftovers_.value().have_worked()) {
      job_.spool->Notice(absl::StrCat(
          "The command has ended, and the job waits for what it left at work: ", NameProcesses(),
          "."));
    }
    return leftovers_.value().have_worked();
  }

  std::string NameProcesses() const {
    std::set<std::string> names;
    for (const ProcessInfo& process : Own()) {
      if (names.size() < kLeftoversNamed)
        names.insert(absl::StrCat("'", Printable(process.name), "'"));
    }
    const size_t more = Own().size() - names.size();
    return absl::StrJoin(names, ", ") + (more == 0 ? "" : absl::StrCat(" and ", more, " more"));
  }

  // Whether the silence was only that of a finished script, which now goes on to exit.
  bool EndWaitForThreads() {
    if (ended_waits_ == kMostEndedWaits || !hang_.IsIdle(seen_.run_time)) return false;
    const int64_t before = job_.trace->EndedWaits();
    if (!NudgePythons(*job_.tree)) return false;
    const absl::Time limit = MonotonicNow() + kTimeToAnswerNudge;
    while (job_.trace->EndedWaits() == before) {
      if (MonotonicNow() > limit) return false;
      absl::SleepFor(kKillInterval);
    }
    if (++ended_waits_ == 1) {
      job_.spool->Notice(absl::StrCat(
          "The script had ended, and only waited for a thread that it had not stopped. After ",
          trainshed::FormatDuration(hang_limit_), " of silence that wait was ended."));
    }
    return true;
  }

  void CheckTime() {
    if (leftovers_ && !CheckLeftovers()) return;
    if (seen_.run_time >= time_left_) {
      seen_.ending.limit = timeout_;
      return Intervene(Intervention::kTimeout, FromProto(spec_.stop_grace()));
    }
    // A person at the job's terminal may think for as long as they like.
    if (job_.door != nullptr && job_.door->is_attended()) ++attended_checks_;
    HangDetector::Signs signs{
        .activity = job_.pump->activity() + signs_from_server_ + ended_waits_ + attended_checks_,
        .gpu_busy = job_.gpus->busy(),
        .display_busy = job_.gpus->busy_on_display()};
    if (gang_ && !gang_->IsCheckDue(signs.activity)) return;
    signs.cpu_time = CpuTime();
    const HangDetector::Verdict verdict = hang_.Check(seen_.run_time, signs);
    if (verdict == HangDetector::Verdict::kBusyButSilent && job_.claim_response->rank() == 0) {
      job_.spool->Notice(absl::StrCat(
          "No output, metric or checkpoint for ", trainshed::FormatDuration(hang_limit_),
          ", but the ", signs.gpu_busy ? "GPU" : "CPU",
          " is busy, so the job goes on. With --hang-timeout this would be a hang."));
    }
    const bool hung = verdict == HangDetector::Verdict::kHung && !EndWaitForThreads();
    if (gang_) return gang_->ReportSilence(hung, signs.activity);
    if (hung) EndAsHung();
  }

  Stuck ReadStuck() const {
    if (job_.door == nullptr) return {};
    return FindStuck(ReadStacks(Own(), job_.workspace->workdir, job_.door->guests()));
  }

  void EndAsHung() {
    seen_.ending.limit = hang_limit_;
    Intervene(Intervention::kHang, absl::ZeroDuration());
    job_.tree->Freeze();
    seen_.ending.stuck = gang_ ? gang_->FindStuck() : ReadStuck();
    PrintPythonStacks(*job_.tree);
  }

  // The first reason stands, and so does the earliest time.
  void Intervene(Intervention reason, absl::Duration grace) {
    if (!command_ended_ && seen_.ending.intervention == Intervention::kNone) {
      seen_.ending.intervention = reason;
    }
    kill_time_ = std::min(kill_time_, MonotonicNow() + grace);
    if (grace > absl::ZeroDuration() && !command_ended_ && !std::exchange(asking_to_end_, true)) {
      // Before the thaw, so that a paused job hears it first.
      stop_.Ask(*job_.tree);
      watchdog_.StopPausing();
    }
  }

  void Kill() {
    if (!std::exchange(killed_, true) && seen_.ending.exit_code == 0 &&
        seen_.ending.intervention == Intervention::kNone && !asking_to_end_ &&
        !job_.tree->Refresh().empty() && !Own().empty()) {
      job_.spool->Notice(absl::StrCat("The command ended and left ", NameProcesses(),
                                      " running idle; a job's processes all end with it."));
    }
    hold_.parker().Abandon();
    job_.tree->Kill();
  }

  // The job's own clock stands still while it is paused.
  void AdvanceClock() {
    const absl::Time now = MonotonicNow();
    const absl::Duration elapsed = now - std::exchange(last_tick_, now);
    if (!Paused() && !command_ended_) seen_.run_time += elapsed;
    if (cpu_.IsDue(seen_.run_time)) cpu_.Sample(seen_.run_time, Own());
    if (now >= next_slow_check_) {
      next_slow_check_ = now + kSlowChecks;
      oom_kills_ = {oom_kills_[1], SystemOomKills()};
      const absl::Duration before = std::exchange(cpu_time_, CpuTime());
      cpu_busy_ = absl::AbsDuration(cpu_time_ - before) > kBusyShare * kSlowChecks;
    }
  }

  void Publish() {
    const Bytes budget = watchdog_.budget();
    const Bytes used = watchdog_.used();
    v1::AttendRequest usage;
    usage.set_host_bytes(used);
    usage.set_peak_host_bytes(watchdog_.peak());
    usage.set_paused_at_budget_bytes(watchdog_.paused() ? budget : 0);
    usage.set_phase(watchdog_.paused() || hold_.frozen() ? v1::PHASE_SUSPENDED : v1::PHASE_RUNNING);
    *usage.mutable_run_time() = ToProto(seen_.run_time);
    usage.set_busy(cpu_busy_ || job_.gpus->busy());
    job_.gpus->Describe(usage);
    hold_.Describe(usage);
    if (cpu_.recent() && job_.preparing.empty()) *usage.mutable_cpu() = ToCpuUse(*cpu_.recent());
    const bool pause_changed = !SameRequests(usage, told_);
    // A GPU budget grows in many small steps, and looking at the checkpoints may be slow.
    const bool paused_long = job_.gpus->waiting() && MonotonicNow() >= next_checkpoint_look_;
    if ((pause_changed && watchdog_.paused()) || paused_long) {
      has_checkpoint_ = HasCheckpoint(job_.workspace->checkpoints);
      has_collectives_ = HasCollectives(job_.tree->processes());
    }
    if (paused_long || !job_.gpus->waiting()) next_checkpoint_look_ = MonotonicNow() + kLongGpuWait;
    if (std::string warning = job_.pump->loss_warning(); !warning.empty())
      usage.add_warnings(std::move(warning));
    if (job_.preparing.empty()) {
      for (const std::string& death : job_.kernel_deaths->outlived()) usage.add_warnings(death);
      if (v1::Progress progress = job_.pump->progress(); progress.ByteSizeLong() > 0)
        *usage.mutable_progress() = std::move(progress);
    } else {
      usage.set_phase(v1::PHASE_PREPARING);
      usage.set_activity(job_.preparing);
      usage.clear_peak_host_bytes();
      usage.clear_run_time();
    }
    usage.set_has_helpers(watchdog_.paused() &&
                          (job_.tree->has_guests() || HasHelper(*job_.tree, kSpareProcess) ||
                           HasHelper(*job_.tree, kSaverProcess)));
    usage.set_has_checkpoint(has_checkpoint_);
    usage.set_has_collectives(has_collectives_);
    const bool urgent = IsNews(usage, told_, budget);
    if (urgent) told_ = usage;
    job_.control->Publish(usage, urgent);
  }

  v1::CpuUse ToCpuUse(const CpuMeter::Use& use) const {
    v1::CpuUse proto;
    proto.set_demand(use.demand);
    proto.set_least_demand(
        std::max(std::min(use.demand, 1.0), use.demand - (job_.pool_threads - 1)));
    *proto.mutable_time() = ToProto(use.time);
    return proto;
  }

  absl::Duration CheckpointAge() {
    const absl::Time written = LastCheckpointWrite(job_.workspace->checkpoints);
    // Comparing with the last time seen keeps a file from the future from excusing every silence.
    if (std::exchange(last_checkpoint_, written) == written) return absl::InfiniteDuration();
    return std::max(absl::Now() - written, absl::ZeroDuration());
  }

  void Wait(absl::Duration timeout) {
    // Nothing silences the guard's bell once the killing has begun.
    std::array<pollfd, 3> watched = {{{.fd = children_.get(), .events = POLLIN},
                                      {.fd = warden_dead_ ? -1 : job_.warden, .events = POLLIN},
                                      {.fd = killed_ ? -1 : job_.gpus->bell(), .events = POLLIN}}};
    job_.control->doorbell().Wait(timeout, absl::MakeSpan(watched));
    for (signalfd_siginfo info{};
         watched[0].revents != 0 && read(children_.get(), &info, sizeof info) > 0;) {
    }
    if (watched[1].revents == 0) return;
    if (char notice = 0; read(job_.warden, &notice, 1) == 1) return Evict();
    // Nobody would be left to kill the job if this process died too.
    warden_dead_ = true;
    seen_.warden_lost = !command_ended_ && seen_.ending.intervention == Intervention::kNone;
    kill_time_ = absl::InfinitePast();
  }

  // The job gets its grace, in which it may save a checkpoint.
  void Evict() {
    if (!command_ended_ && seen_.ending.intervention == Intervention::kNone) seen_.evicted = true;
    if (gang_ && seen_.evicted) gang_->ReportEviction();
    Intervene(Intervention::kStopOrder, FromProto(spec_.stop_grace()));
  }

  // Fills in what is known of the job's memory.
  void Describe(Ending& ending) {
    ending.host_budget = watchdog_.budget();
    ending.hard_cap = job_.claim_response->hard_cap();
    ending.peak_host = watchdog_.peak();
    // The job's last allocations, granted or refused, came after the last look.
    job_.gpus->Check(job_.control->orders(), /*current=*/false, MonotonicNow());
    ending.gpu = job_.gpus->Conclude(MonotonicNow());
  }

  Observation Conclude() {
    Ending& ending = seen_.ending;
    Describe(ending);
    seen_.cpu = ToCpuUse(cpu_.Whole(seen_.run_time));
    if (gang_) {
      seen_.standstill = gang_->stuck();
      seen_.failures_since = gang_->failures_since();
    }
    if (ending.exit_code == 0 && ending.intervention == Intervention::kNone) return seen_;
    job_.meter->FreeLeftovers();
    if (ending.intervention != Intervention::kNone) return seen_;
    if (job_.meter->KernelEnforced()) {
      ending.intervention = Intervention::kCgroupOom;
      ending.peak_host = std::max(ending.peak_host, ending.host_budget);
    } else if (SystemOomKills() > oom_kills_[0]) {
      ending.intervention = Intervention::kSystemOom;
    }
    return seen_;
  }

  const Watched job_;
  const v1::JobSpec& spec_;
  const Fd children_ = WatchChildren();
  Watchdog watchdog_;
  Hold hold_;
  CpuMeter cpu_;
  const absl::Duration hang_limit_;
  HangDetector hang_;
  std::optional<GangWatch> gang_;

  Observation seen_;
  bool command_ended_ = false;
  bool warden_dead_ = false;
  bool killed_ = false;
  absl::Time kill_time_ = absl::InfiniteFuture();
  bool asking_to_end_ = false;
  PoliteStop stop_;
  // Set while the job goes on after its command has succeeded.
  std::optional<Leftovers> leftovers_;
  TrafficMeter traffic_;
  int64_t signs_from_server_ = 0;
  int64_t attended_checks_ = 0;
  int64_t interrupts_ = 0;
  absl::Duration timeout_;
  absl::Duration time_left_ = absl::InfiniteDuration();
  Bytes budget_told_ = 0;
  int ended_waits_ = 0;
  // These two are as of the last slow check.
  absl::Duration cpu_time_;
  bool cpu_busy_ = false;

  absl::Time last_tick_ = MonotonicNow();
  absl::Time next_slow_check_ = last_tick_ + kSlowChecks;
  // The machine's count at the last two slow checks: only a recent kill can explain the job's end.
  std::array<int64_t, 2> oom_kills_ = {SystemOomKills(), SystemOomKills()};
  absl::Time last_checkpoint_ = absl::InfinitePast();
  bool has_checkpoint_ = false;
  bool has_collectives_ = false;
  absl::Time next_checkpoint_look_ = absl::InfiniteFuture();
  v1::AttendRequest told_;
};

}  // namespace

Observation Monitor(const Watched& watched) { return JobMonitor(watched).Run(); }

}  // namespace trainshed::worker
