#include "server/jobs/planner.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/folder.h"
#include "base/home.h"
#include "base/rpc/results.h"
#include "base/rpc/trainer_job.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/trainer_protocol.h"
#include "base/units.h"
#include "nlohmann/json.hpp"
#include "server/machine/capped_child.h"

namespace trainshed::server {
namespace {

// Well within the time that clients give a call.
constexpr absl::Duration kLongestRun = absl::Seconds(20);
constexpr absl::Duration kLongestWait = absl::Seconds(8);

constexpr auto kKinds = std::to_array<std::pair<v1::DeviceKind, const char*>>(
    {{v1::DEVICE_KIND_HOST, "cpu"}, {v1::DEVICE_KIND_CUDA, "cuda"}, {v1::DEVICE_KIND_HIP, "hip"}});

// Of the job's variables, only those that change the plan: another could load the user's code.
std::vector<std::string> EnvironmentFor(const v1::JobSpec& spec, const Path& scratch) {
  std::map<std::string, std::string> variables = {
      {"TMPDIR", scratch.native()},
      {"TRAINSHED_INPUT_DIR", (scratch / "input").native()},
      {"TRAINSHED_MICROBATCH", absl::StrCat(spec.microbatch())}};
  // As the worker chooses: the user's own word, then --cpus, then what was inherited.
  if (spec.cpus() > 0) variables["OMP_NUM_THREADS"] = absl::StrCat(spec.cpus());
  for (const v1::EnvironmentVariable& variable : spec.environment()) {
    if (variable.name() == "OMP_NUM_THREADS" && (spec.cpus() == 0 || !variable.inherited())) {
      variables[variable.name()] = variable.value();
    }
  }
  for (const char* name : {"TRAINSHED_PLUGINS", "ASAN_OPTIONS", "UBSAN_OPTIONS"}) {
    if (const char* own = std::getenv(name)) variables[name] = own;
  }
  std::vector<std::string> environment;
  environment.reserve(variables.size());
  for (const auto& [name, value] : variables) environment.push_back(absl::StrCat(name, "=", value));
  return environment;
}

absl::Status CheckCap(Bytes cap, Bytes needed, bool whole_batches, std::string_view flag) {
  if (cap >= needed) return absl::OkStatus();
  // The size that is shown may be rounded down, and must be enough if the user passes it.
  if (ParseSize(FormatSize(needed)).value_or(needed) < needed) needed += needed / 200;
  return absl::InvalidArgumentError(absl::StrCat(
      "this model needs ", FormatSize(needed),
      whole_batches ? " for a batch, which it cannot split, even if it recomputes activations"
                    : " to train on one example at a time",
      ", and ", flag, " is ", FormatSize(cap)));
}

// The top goes last, so nobody else can change the tree while it is walked.
absl::Status HandOver(const Path& top, const Account& account) {
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator at(top, error), end; !error && at != end;
       at.increment(error)) {
    if (is_directory(at->symlink_status(error))) {
      RETURN_IF_ERROR(Accounts::MakeFolderFor(account, at->path()));
    }
  }
  return error ? absl::ErrnoToStatus(error.value(), "cannot prepare the job's files")
               : Accounts::MakeFolderFor(account, top);
}

}  // namespace

absl::StatusOr<TrainerPlan> ReadPlan(std::string_view output) {
  output = absl::StripSuffix(output, "\n");
  std::string_view line = output.substr(output.rfind('\n') + 1);
  if (absl::ConsumePrefix(&line, absl::StrCat(kTrainerProgram, ": "))) {
    const std::pair<std::string_view, std::string_view> parts =
        absl::StrSplit(line, absl::MaxSplits(": ", 1));
    return absl::Status(parts.first == kTrainerUnsupported ? absl::StatusCode::kUnimplemented
                                                           : absl::StatusCode::kInvalidArgument,
                        Printable(parts.second));
  }
  TrainerPlan plan;
  const auto json = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
  for (const auto& [kind, name] : kKinds) {
    if (!json.is_object() || !json.contains(name)) continue;
    const auto size = [&, &sizes = json[name]](const char* key) {
      return sizes.contains(key) && sizes[key].is_number_integer() ? sizes[key].get<Bytes>() : 0;
    };
    plan[kind] = {size("least"), size("least_host"), size("minimum"), size("preferred"),
                  json[name].contains("whole_batches") && json[name]["whole_batches"] == true};
  }
  if (plan.contains(v1::DEVICE_KIND_HOST)) return plan;
  return absl::InvalidArgumentError(absl::StrCat(
      "the trainer gave no plan for the model and the data, so one of the files may be damaged",
      output.empty() ? "" : ": ", Printable(line, 300)));
}

v1::AttemptResult ToRefusal(const absl::Status& error) {
  v1::AttemptResult result =
      MakeResult(Cause::kUserError, absl::StrCat("Could not start: ", error.message(), "."),
                 "Change the job's flags: running it again would fail in the same way.");
  const std::string_view kind =
      absl::IsUnimplemented(error) ? kTrainerUnsupported : CauseName(Cause::kUserError);
  result.add_evidence(absl::StrCat(kTrainerProgram, ": ", kind, ": ", error.message()));
  return result;
}

absl::StatusOr<v1::JobSpec> WithPlan(v1::JobSpec spec, const TrainerPlan& plan) {
  const v1::GpuRequest& gpu = spec.gpu();
  std::map<v1::DeviceKind, v1::MemoryRequest> declared;
  for (const v1::MemoryRequest& memory : spec.memory()) declared[memory.kind()] = memory;
  const bool insists = gpu.kind() != v1::DEVICE_KIND_HOST && !gpu.fallback_cpu() &&
                       (gpu.kind() != v1::DEVICE_KIND_UNSPECIFIED || gpu.count() > 0 ||
                        gpu.exclusive() || declared.size() > declared.count(v1::DEVICE_KIND_HOST));
  spec.clear_memory();
  spec.clear_unplanned();
  bool has_gpu = false;
  for (const auto& [kind, needs] : plan) {
    const bool is_host = kind == v1::DEVICE_KIND_HOST;
    if (!is_host && gpu.kind() != v1::DEVICE_KIND_UNSPECIFIED && gpu.kind() != kind) continue;
    has_gpu |= !is_host;
    if (is_host != insists && declared.contains(v1::DEVICE_KIND_HOST)) {
      RETURN_IF_ERROR(CheckCap(declared[v1::DEVICE_KIND_HOST].preferred_bytes(), needs.least_host,
                               needs.whole_batches, "--memory"));
    }
    v1::MemoryRequest& memory = *spec.add_memory();
    if (declared.contains(kind)) {
      memory = declared[kind];
      if (!is_host)
        RETURN_IF_ERROR(
            CheckCap(memory.preferred_bytes(), needs.least, needs.whole_batches, "--gpu-memory"));
      continue;
    }
    memory.set_kind(kind);
    memory.set_minimum_bytes(needs.least);
    if (needs.minimum > needs.least) memory.set_awaited_bytes(needs.minimum);
    memory.set_preferred_bytes(needs.preferred);
    memory.set_cpu_only(is_host);
    memory.set_planned(true);
  }
  if (has_gpu || !insists) return spec;
  const std::string_view name = gpu.kind() == v1::DEVICE_KIND_CUDA  ? "CUDA"
                                : gpu.kind() == v1::DEVICE_KIND_HIP ? "HIP"
                                                                    : "GPU";
  return absl::UnimplementedError(
      absl::StrCat("the job insists on a GPU, and the server's trainer has no ", name,
                   " plug-in; install one, or train on the CPU with --device cpu"));
}

Planner::Planner(Path scratch, const BlobStore* blobs, const Accounts* accounts)
    : scratch_(std::move(scratch)), blobs_(blobs), accounts_(accounts) {
  // What a crash left only takes up room.
  for (const std::string& name : ListFolder(scratch_).value_or(std::vector<std::string>())) {
    RemoveTree(scratch_ / name).IgnoreError();
  }
}

absl::StatusOr<TrainerPlan> Planner::Plan(const std::string& owner, const v1::JobSpec& spec,
                                          absl::Time deadline) const {
  ASSIGN_OR_RETURN(const Path program, SiblingProgram(kTrainerProgram));
  ASSIGN_OR_RETURN(const Accounts::Place place, accounts_->PlaceOf(owner));
  const bool for_another = place.account.has_value();
  if (!turns_.try_acquire_for(absl::ToChronoMilliseconds(
          std::clamp(deadline - absl::Now(), absl::ZeroDuration(), kLongestWait)))) {
    return absl::UnavailableError("the server is busy checking other jobs' files");
  }
  const Path scratch = scratch_ / RandomToken();
  const absl::Cleanup finish = [&] {
    RemoveTree(scratch).IgnoreError();
    turns_.release();
  };

  // The job's folders as the worker will make them.
  const Path work = scratch / "work";
  ASSIGN_OR_RETURN(const Folder folder, Folder::Open(work));
  if (spec.has_upload()) RETURN_IF_ERROR(LinkManifest({owner, spec.upload()}, work, for_another));
  for (const v1::Mount& mount : spec.mounts()) {
    RETURN_IF_ERROR(folder.MakeLink(mount.name(), mount.server_path()));
  }
  if (!spec.inputs().empty()) {
    RETURN_IF_ERROR(LinkManifest({owner, spec.inputs()}, scratch / "input", for_another));
  }
  if (place.account) RETURN_IF_ERROR(HandOver(scratch, *place.account));

  std::vector<std::string> command = {
      program.native(), "--plan",
      "--folder=" + (spec.has_workdir() ? spec.workdir() : work.native())};
  command.insert(command.end(), spec.command().begin() + TrainerPlace(spec) + 1,
                 spec.command().end());
  const absl::StatusOr<std::string> output = RunCapped(
      std::move(command), EnvironmentFor(spec, scratch),
      {.memory = MiB(512), .output = KiB(64), .time = kLongestRun, .account = place.account});
  if (absl::IsOutOfRange(output.status())) {
    return absl::InvalidArgumentError(absl::StrCat("checking the model and the data ",
                                                   output.status().message(),
                                                   ", so one of the files may be damaged"));
  }
  RETURN_IF_ERROR(output.status());
  return ReadPlan(*output);
}

absl::Status Planner::LinkManifest(const BlobId& manifest, const Path& folder,
                                   bool for_another) const {
  ASSIGN_OR_RETURN(const v1::Manifest content, blobs_->ReadManifest(manifest));
  ASSIGN_OR_RETURN(const Folder links, Folder::Open(folder));
  for (const v1::ManifestEntry& entry : content.entries()) {
    if (entry.has_directory()) {
      RETURN_IF_ERROR(links.MakeFolder(entry.path()));
    } else if (!entry.has_digest()) {
      RETURN_IF_ERROR(links.MakeLink(entry.path(), entry.link_target()));
    } else if (const Path blob = blobs_->FileOf({manifest.owner, entry.digest()}); !for_another) {
      RETURN_IF_ERROR(links.MakeLink(entry.path(), blob.native()));
    } else {
      // This also proves that no link lies on the way.
      const Path parent = Path(entry.path()).parent_path();
      if (!parent.empty()) RETURN_IF_ERROR(links.MakeFolder(parent.native()));
      if (chmod(blob.c_str(), 0644) != 0 ||
          link(blob.c_str(), (folder / entry.path()).c_str()) != 0) {
        return ErrnoError("prepare", entry.path());
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace trainshed::server
