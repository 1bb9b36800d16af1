#include "server/jobs/notifier.h"

#include <fcntl.h>
#include <unistd.h>

#include <map>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "base/cache_layout.h"
#include "base/cause.h"
#include "base/process.h"
#include "base/rpc/editable_installs.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

// For each owner, so that one whose URL is slow holds up nobody else.
constexpr int kMostAtOnce = 16;
// The process itself gives up much sooner, but a pod may have to wait for a node.
constexpr absl::Duration kLongestWaitForOutcome = absl::Hours(1);
constexpr absl::Duration kOutcomeInterval = absl::Milliseconds(100);
constexpr Bytes kLongestOutcome = 500;

// "Job 7 (resnet) failed with host_oom: The job outgrew its cap of 4 GiB."
std::string Announce(const v1::Job& job) {
  std::string text = absl::StrCat("Job ", job.id());
  // Not its command, which may hold what is not meant for a chat.
  if (!job.name().empty()) absl::StrAppend(&text, " (", Printable(job.name()), ")");
  if (job.state() == v1::JOB_STATE_SUCCEEDED) {
    return absl::StrCat(text, " succeeded", job.attempts_size() > 1 ? ": " + job.summary() : ".");
  }
  absl::StrAppend(&text, job.state() == v1::JOB_STATE_FAILED ? " failed" : " was cancelled");
  if (job.state() == v1::JOB_STATE_FAILED && !job.attempts().empty()) {
    absl::StrAppend(&text, " with ",
                    CauseName(static_cast<Cause>(job.attempts().rbegin()->cause())));
  }
  return absl::StrCat(text, ": ", job.summary());
}

}  // namespace

absl::Status Notifier::Recover() {
  ASSIGN_OR_RETURN(const std::vector<JobRecord> records, store_->UnnotifiedJobs());
  for (const JobRecord& record : records) Take(record);
  StartSome();
  return absl::OkStatus();
}

void Notifier::Open(Coordinator* coordinator) {
  coordinator_ = coordinator;
  thread_ = std::thread(&Notifier::Run, this);
}

void Notifier::Close() {
  {
    const absl::MutexLock lock(mutex_);
    closing_ = true;
  }
  doorbell_.Ring();
  if (thread_.joinable()) thread_.join();
}

void Notifier::Add(const JobRecord& record) {
  if (record.job().notification() != kNotificationPending) return;
  const absl::MutexLock lock(mutex_);
  added_.push_back(record);
  doorbell_.Ring();
}

void Notifier::Run() {
  for (bool closing = false; !closing;) {
    doorbell_.Wait(pending_.empty() ? absl::InfiniteDuration() : kOutcomeInterval);
    std::vector<JobRecord> added;
    {
      const absl::MutexLock lock(mutex_);
      added.swap(added_);
      closing = closing_;
    }
    for (const JobRecord& record : added) Take(record);
    pending_.remove_if([&](Pending& pending) { return Finish(pending); });
    StartSome();
  }
}

// The URL is read at once, since the job may be removed before its turn comes.
void Notifier::Take(const JobRecord& record) {
  const v1::Job& job = record.job();
  Pending& pending = pending_.emplace_back(JobId{record.id()}, job.owner());
  const absl::StatusOr<v1::JobSpec> spec = store_->GetSpec(pending.job);
  if (!spec.ok()) {
    pending.outcome = absl::StrCat("not sent: ", spec.status().message());
    return;
  }
  pending.notification.set_job_id(job.id());
  pending.notification.set_url(spec->notify());
  pending.notification.set_text(Announce(job));
  pending.notification.set_trusted_file(VariableOf(*spec, "SSL_CERT_FILE"));
}

void Notifier::StartSome() {
  std::map<std::string_view, int> under_way;
  for (Pending& pending : pending_) {
    if (!pending.outcome.empty() || ++under_way[pending.owner] > kMostAtOnce || pending.deadline)
      continue;
    pending.deadline = MonotonicNow() + kLongestWaitForOutcome;
    const absl::Status status = executor_->StartNotifier(pending.owner, pending.notification);
    if (!status.ok()) pending.outcome = absl::StrCat("not sent: ", status.message());
  }
}

bool Notifier::Finish(Pending& pending) {
  const std::string job = ToString(pending.job);
  const Path note = CacheLayout{layout_.cache(pending.owner)}.notified(job);
  if (pending.outcome.empty() && pending.deadline) {
    // Jobs write to that folder, so the name may lead anywhere.
    const absl::StatusOr<Fd> file = OpenFile(note, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
    if (file.ok()) pending.outcome = ReadAt(*file, 0, kLongestOutcome).value_or("");
    if (pending.outcome.empty() && MonotonicNow() > *pending.deadline) {
      pending.outcome = "not sent: the process that was to send it never finished";
    }
  }
  if (pending.outcome.empty()) return false;
  const absl::Status noted = coordinator_->NoteNotified(pending.job, Printable(pending.outcome));
  if (!noted.ok() && !absl::IsNotFound(noted)) {
    LOG_EVERY_N_SEC(WARNING, 30) << "cannot record a notification: " << noted.message();
    return false;
  }
  executor_->ReleaseNotifier(job);
  // A second process, from before a restart, may not have opened the note yet. So that stays for as
  // long as the job does.
  if (!noted.ok()) unlink(note.c_str());
  return true;
}

}  // namespace trainshed::server
