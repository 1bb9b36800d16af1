#include "worker/files/attempt_files.h"

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/digest.h"
#include "base/file_copy.h"
#include "base/process.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "worker/files/checkpoints.h"
#include "worker/files/save_names.h"

namespace trainshed::worker {
namespace {

// This folder lies in the job's output folder.
constexpr char kEditsFolder[] = "overwritten-edits";
constexpr size_t kFilesNamed = 3;
// A retry that fails much later than the attempt before it has not just stumbled.
constexpr absl::Duration kStumbleSlack = absl::Seconds(30);

bool WasKilled(const v1::AttemptResult& result) {
  constexpr int kExitSignalBase = 128;
  return result.cause() != v1::CAUSE_NONE &&
         (!result.has_exit_code() || result.exit_code() > kExitSignalBase || result.obeyed_stop() ||
          result.hit_budget() || result.cause() == v1::CAUSE_TIMEOUT ||
          result.cause() == v1::CAUSE_HANG);
}

// A script may keep its checkpoints in the output folder, and look for them there.
bool IsCheckpointInOutput(const WrittenFile& file) {
  return file.area() == v1::FILE_AREA_OUTPUT && IsSave(file) &&
         (absl::StrContainsIgnoreCase(file.path(), "checkpoint") ||
          absl::StrContainsIgnoreCase(file.path(), "ckpt"));
}

}  // namespace

absl::Status AttemptFiles::Prepare(const BlobClient& blobs, Chore& chore) {
  const v1::JobSpec& spec = claim_response_.spec();
  const Areas areas(workspace_);
  // A notebook's kernel repeats nothing by itself.
  if (!spec.retry().on_demand()) RETURN_IF_ERROR(SecureEarlierWork(areas, chore));
  // A folder with no code in it has an empty copy, which is not worth a call.
  if (!spec.code().empty() && spec.code() != Digest("")) {
    ASSIGN_OR_RETURN(const std::string bytes, blobs.ReceiveWhole(spec.code()));
    if (!code_.ParseFromString(bytes))
      return absl::DataLossError("its copy of the code is damaged");
  }
  return BeginTrace(areas);
}

absl::Status AttemptFiles::PrepareToFollow() {
  LoadHistory();
  const Areas areas(workspace_);
  Trace::Plan plan;
  for (int number = 0; number < history_.files_size(); ++number) {
    if (struct stat info{}; lstat(areas.PathOf(history_.files(number)).c_str(), &info) == 0) {
      plan.earlier.push_back({info.st_ino, info.st_dev, Nanoseconds(info.st_mtim), number});
    }
  }
  return trace_.Begin(std::move(plan));
}

absl::Status AttemptFiles::SecureEarlierWork(const Areas& areas, Chore& chore) {
  LoadHistory();
  v1::AttemptResult unseen;
  unseen.set_cause(v1::CAUSE_WORKER_LOST);
  // An attempt that died with its pod had nobody to do this.
  if (const Start start = ReadStart(); start.attempt > history_.attempt())
    Examine(areas, start, unseen);
  if (history_.attempt() == 0) return absl::OkStatus();
  if (!history_.kept()) {
    const std::string why = Keep(areas, chore, unseen);
    RETURN_IF_ERROR(chore.Step(0));
    if (!why.empty()) return absl::ResourceExhaustedError(why);
  }
  RETURN_IF_ERROR(SetAside(areas, history_, chore));
  return MoveOutputAway(workspace_.folders, history_);
}

absl::Status AttemptFiles::BeginTrace(const Areas& areas) {
  Trace::Plan plan{.code = &code_,
                   .edits = areas.RootOf(v1::FILE_AREA_OUTPUT) / kEditsFolder,
                   .shared_writes = workspace_.shared_writes};
  std::set<std::string> configuration;
  for (const store::v1::CodeFile& file : code_.files()) {
    if (!file.source() && !history_.files().empty()) configuration.insert(file.path());
  }
  const auto files = std::move(*history_.mutable_files());
  history_.clear_files();
  for (WrittenFile file : files) {
    const Path path = areas.PathOf(file);
    struct stat info{};
    if (lstat(path.c_str(), &info) != 0) continue;
    const bool as_left = file.directory() || (info.st_size == file.size_bytes() &&
                                              Nanoseconds(info.st_mtim) == file.modify_time_ns());
    // A source that the user has edited since goes back to how it was submitted.
    if (file.traced() && (as_left || configuration.contains(path))) plan.released.insert(path);
    if (!as_left) {
      file.clear_torn();
      file.clear_under_way();
    }
    file.set_size_bytes(info.st_size);
    file.set_modify_time_ns(Nanoseconds(info.st_mtim));
    // A program that was not traced shows its reads only by a file's access time.
    const std::array<timespec, 2> never_read = {{{}, {.tv_nsec = UTIME_OMIT}}};
    if (!file.traced()) utimensat(AT_FDCWD, path.c_str(), never_read.data(), AT_SYMLINK_NOFOLLOW);
    plan.earlier.push_back(
        {info.st_ino, info.st_dev, file.modify_time_ns(), history_.files_size()});
    *history_.add_files() = std::move(file);
  }
  // The journal numbers the files by their order here.
  if (!files.empty()) RETURN_IF_ERROR(SaveHistory());
  TellOfChangedCode(plan.released);
  return trace_.Begin(std::move(plan));
}

void AttemptFiles::TellOfChangedCode(const std::set<std::string>& released) const {
  std::vector<std::string> changed;
  int64_t count = 0;
  for (const store::v1::CodeFile& file : code_.files()) {
    struct stat info{};
    const bool untouched = stat(file.path().c_str(), &info) == 0 && !file.fresh() &&
                           Nanoseconds(info.st_ctim) == file.change_time_ns();
    // Configuration may have been written by a job, which only the tracer finds out.
    if (untouched || !file.source() || released.contains(file.path()) ||
        ReadFile(file.path()).value_or("") == file.content()) {
      continue;
    }
    if (++count <= int64_t{kFilesNamed})
      changed.push_back(Printable(Path(file.path()).filename().native()));
  }
  if (count > 0) {
    log_.Notice(absl::StrCat("The code has changed since the submit (",
                             absl::StrJoin(changed, ", "),
                             count > int64_t{kFilesNamed} ? ", ..." : "",
                             "); this attempt runs it as it was submitted."));
  }
  if (code_.incomplete() && claim_response_.attempt() == 1) {
    log_.Notice(
        "The folder has too much code to keep all of it as it was submitted, so the job sees later "
        "edits to its deepest files.");
  }
}

absl::Status AttemptFiles::MarkStart() const {
  return WriteFile(workspace_.folders.started(),
                   absl::StrCat(claim_response_.attempt(), " ", BootId()));
}

AttemptFiles::Start AttemptFiles::ReadStart() const {
  const std::string text = ReadFile(workspace_.folders.started()).value_or("");
  Start start{.in_this_boot = text.ends_with(BootId())};
  struct stat info{};
  if (!absl::SimpleAtoi(text.substr(0, text.find(' ')), &start.attempt) ||
      stat(workspace_.folders.started().c_str(), &info) != 0) {
    return {};
  }
  start.time_ns = Nanoseconds(info.st_mtim);
  return start;
}

void AttemptFiles::LoadHistory() {
  const JobFolders& folders = workspace_.folders;
  if (const absl::StatusOr<std::string> own = ReadFile(folders.history()); own.ok()) {
    if (!history_.ParseFromString(*own)) history_.Clear();
    return;
  }
  WriteHistory inherited;
  if (!inherited.ParseFromString(ReadFile(folders.inherited_history()).value_or(""))) return;
  *history_.mutable_files() = inherited.files();
  for (WrittenFile& file : *history_.mutable_files()) {
    file.clear_attempt();
    file.clear_under_way();
    file.clear_set_aside();
  }
}

absl::Status AttemptFiles::SaveHistory() const {
  const Path partial = workspace_.folders.history().native() + ".new";
  RETURN_IF_ERROR(WriteFile(partial, history_.SerializeAsString()));
  return rename(partial.c_str(), workspace_.folders.history().c_str()) == 0
             ? absl::OkStatus()
             : ErrnoError("replace", workspace_.folders.history());
}

void AttemptFiles::Settle(v1::AttemptResult& result, Chore& chore) {
  trace_.ShareUntracedWrites(code_, workspace_.shared_writes);
  if (Exists(workspace_.folders.output() / kEditsFolder)) {
    result.add_warnings(absl::StrCat("It wrote over files that were edited after the submit; the ",
                                     "edits are among its results, in ", kEditsFolder, "."));
  }
  const bool succeeded = result.cause() == v1::CAUSE_NONE;
  if (succeeded && history_.files().empty()) return;
  const Start start = ReadStart();
  LoadHistory();
  if (start.attempt != claim_response_.attempt() || history_.attempt() == start.attempt) return;
  const Areas areas(workspace_);
  const Review review = Examine(areas, start, result);
  if (claim_response_.spec().retry().on_demand()) return;

  result.set_resumed(review.resumed);
  result.set_made_progress(review.made_progress);
  // It has got further than those before it, so it has not failed as they did.
  if (review.first_to_save && !result.signature().empty()) *result.mutable_signature() += " saved";
  // Two kills from outside are alike by chance, and a job with a save has work to go on with.
  if (result.cause() == v1::CAUSE_KILLED && std::ranges::any_of(history_.files(), IsSave)) {
    result.clear_signature();
  }
  if (review.resumed) RestoreOutput(workspace_.folders, history_, chore).IgnoreError();
  if (!review.torn.empty()) result.set_set_aside(Printable(review.torn));
  const bool stumbled = !review.in_the_way.empty() &&
                        FromProto(result.run_time()) <
                            FromProto(claim_response_.previous().run_time()) + kStumbleSlack;
  if (stumbled) {
    BlameFirstCause(absl::StrCat("The retry only tripped over ", Printable(review.in_the_way),
                                 ", which that attempt had left."),
                    result);
  } else if (!review.skipped.empty()) {
    BlameFirstCause(absl::StrCat("The retry exited with 0, but neither read nor wrote ",
                                 Printable(review.skipped),
                                 ", which that attempt was writing and may not have finished."),
                    result);
  } else if (result.no_retry().empty() && MayBeRetried(result, chore)) {
    result.set_no_retry(Keep(areas, chore, result));
  }
  if (result.cause() != v1::CAUSE_NONE) SaveHistory().IgnoreError();
}

Review AttemptFiles::Examine(const Areas& areas, const Start& start,
                             const v1::AttemptResult& result) {
  std::vector<Path> of_other_ranks;
  for (int rank = 1; rank < claim_response_.workers(); ++rank) {
    of_other_ranks.push_back(workspace_.folders.journal(rank));
  }
  Journal journal = trace_.ReadJournal(of_other_ranks);
  journal.has_gaps |= !start.in_this_boot;
  if (WasKilled(result)) FreeSharedMemory(areas, journal, start.time_ns);
  if (claim_response_.spec().retry().on_demand()) return {};
  for (int number = 0; number < history_.files_size(); ++number) {
    struct statx info{};
    const WrittenFile& file = history_.files(number);
    if (file.traced() ||
        statx(AT_FDCWD, areas.PathOf(file).c_str(), 0, STATX_ATIME | STATX_BTIME, &info) != 0)
      continue;
    const auto is_recent = [&](const statx_timestamp& time) {
      return Nanoseconds({time.tv_sec, time.tv_nsec}) >= start.time_ns;
    };
    if (is_recent(info.stx_atime) && !is_recent(info.stx_btime)) journal.reads.emplace(number, 0);
  }
  Review review = ReviewAttempt(areas, history_, journal,
                                FindWrites(areas, journal, history_, start.attempt, start.time_ns),
                                result, start.attempt);
  history_ = std::move(review.history);
  history_.set_starts_over(!review.resumed && claim_response_.spec().resume_from().empty() &&
                           !HasCheckpoint(workspace_.checkpoints) &&
                           std::ranges::none_of(history_.files(), IsCheckpointInOutput));
  return review;
}

// A wrong guess costs little: the next attempt keeps the files if this one has not.
bool AttemptFiles::MayBeRetried(const v1::AttemptResult& result, const Chore& chore) const {
  if (chore.cancelled() || claim_response_.spec().retry().retries() == 0) return false;
  switch (result.cause()) {
    case v1::CAUSE_NONE:
    case v1::CAUSE_TIMEOUT:
    case v1::CAUSE_MISSING_DEPENDENCY:
    case v1::CAUSE_DISK_FULL:
    case v1::CAUSE_SHM_EXHAUSTED:
      return false;
    case v1::CAUSE_USER_ERROR:
      return !result.set_aside().empty();
    default:
      return true;
  }
}

std::string AttemptFiles::Keep(const Areas& areas, Chore& chore, v1::AttemptResult& result) {
  const Kept kept = history_.files().empty() ? Kept()
                                             : KeepFiles(areas, workspace_.folders, history_,
                                                         claim_response_.max_kept_bytes(), chore);
  result.set_kept_file_count(kept.file_count);
  result.set_kept_bytes(kept.size);
  history_.set_kept(!absl::IsCancelled(kept.error));
  if (kept.error.ok() || absl::IsCancelled(kept.error)) return "";
  const std::string problem =
      absl::StrCat("the files of attempt ", history_.attempt(), " could not all be kept (",
                   Printable(kept.error.message()), ")");
  if (claim_response_.spec().checkpoint_dir().empty() && !HasCheckpoint(workspace_.checkpoints)) {
    return absl::StrCat(problem,
                        ", and with no checkpoint folder another attempt might write over them");
  }
  log_.Notice(absl::StrCat("The job can go on from its checkpoints, but ", problem, "."));
  return "";
}

void AttemptFiles::BlameFirstCause(std::string_view what_happened,
                                   v1::AttemptResult& result) const {
  const v1::Attempt& first = claim_response_.previous();
  if (first.cause() == v1::CAUSE_UNSPECIFIED || first.cause() == v1::CAUSE_NONE) return;
  const std::string own = result.cause() == v1::CAUSE_NONE ? "" : "the retry: " + result.summary();
  result.set_cause(first.cause());
  result.set_summary(absl::StrCat(first.summary(), " ", what_happened));
  result.set_advice(
      absl::StrCat("Check or remove what it left before you run the job again. ", first.advice()));
  *result.mutable_evidence() = first.evidence();
  if (!own.empty()) result.add_evidence(own);
  result.set_no_retry("another attempt would find the same leftovers");
}

}  // namespace trainshed::worker
