#include "worker/packages/packages.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/digest.h"
#include "base/file_copy.h"
#include "base/home.h"
#include "base/rpc/results.h"
#include "base/spawn.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "re2/re2.h"
#include "worker/authorities.h"
#include "worker/packages/recipe.h"
#include "worker/packages/uv_failure.h"
#include "worker/process/copy_paths.h"
#include "worker/process/preload.h"
#include "worker/process/python.h"
#include "worker/step.h"

namespace trainshed::worker {
namespace {

constexpr char kMakingEnvironment[] = "making its Python environment";
// In the folder of an environment that uv could not make with the client's version of Python.
constexpr char kNoSuchPythonMark[] = "trainshed-no-python";
constexpr absl::Duration kTrustNoSuchPython = absl::Hours(1);
constexpr size_t kKeyLength = 24;

using Variables = std::map<std::string, std::string>;

Variables VariablesForUv(const v1::JobSpec& spec, const CacheLayout& cache, Variables variables) {
  DropInheritedLibraries(variables);
  // A job from a socket has its caller's way to the package index, and any other the operator's.
  if (std::ranges::none_of(spec.environment(), &v1::EnvironmentVariable::inherited)) {
    for (const std::string& variable : OwnEnvironment()) {
      std::pair<std::string, std::string> pair = absl::StrSplit(variable, absl::MaxSplits('=', 1));
      if (pair.first.starts_with("UV_") || pair.first.starts_with("SSL_CERT_") ||
          absl::EndsWithIgnoreCase(pair.first, "_proxy")) {
        variables.insert(std::move(pair));
      }
    }
  }
  for (const char* name :
       {"PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "UV_PYTHON", "UV_SYSTEM_PYTHON",
        "UV_PROJECT_ENVIRONMENT", "UV_RUN_RECURSION_DEPTH", "FORCE_COLOR"}) {
    variables.erase(name);
  }
  variables["UV_CACHE_DIR"] = cache.downloads();
  variables["UV_NO_PROGRESS"] = variables["UV_NO_WRAP"] = variables["NO_COLOR"] = "1";
  variables.try_emplace("UV_PYTHON_INSTALL_DIR", cache.pythons());
  variables.try_emplace("UV_PYTHON_PREFERENCE", "system");
  // A lab's own index or proxy often has a certificate that only its machines trust. Where
  // the system trusts nobody, uv has a list of its own.
  if (!SystemAuthorities().empty()) variables.try_emplace("UV_SYSTEM_CERTS", "1");
  return variables;
}

// "3.12", or empty.
std::string VersionOfEnvironment(const Path& folder) {
  static constexpr LazyRE2 kVersion = {R"((?m)^version_info = (\d+\.\d+))"};
  std::string version;
  RE2::PartialMatch(ReadFile(folder / "pyvenv.cfg").value_or(""), *kVersion, &version);
  return version;
}

Path PackagesOfEnvironment(const Path& folder) {
  return folder / "lib" / ("python" + VersionOfEnvironment(folder)) / "site-packages";
}

// Whether a job has installed or removed something there, as root can whatever the modes say.
bool WasChangedByJob(const Path& environment) {
  struct stat mark{};
  struct stat packages{};
  return stat((environment / CacheLayout::kWholeMark).c_str(), &mark) == 0 &&
         stat(PackagesOfEnvironment(environment).c_str(), &packages) == 0 &&
         Nanoseconds(packages.st_mtim) > Nanoseconds(mark.st_mtim);
}

// Runs uv. A step that ends the attempt gives ABORTED, and leaves its result in `failure`.
class EnvironmentMaker {
 public:
  EnvironmentMaker(const AttemptContext& context, Path tools, Path python, Variables variables,
                   Chore& chore, PackagesOutcome& outcome)
      : context_(context),
        packages_(context.claim_response->spec().packages()),
        workspace_(*context.workspace),
        tools_(std::move(tools)),
        python_(std::move(python)),
        variables_(std::move(variables)),
        chore_(chore),
        outcome_(outcome) {}

  // Leaves the environment in the outcome, unless there is no Python of `version`. That may be
  // empty.
  absl::Status Obtain(const std::string& recipe, const std::string& version) {
    std::string key = Digest(recipe + version).substr(0, kKeyLength);
    // The job that changed one may still run in it, so it is left for the cache to drop.
    while (WasChangedByJob(workspace_.cache.environment(key)))
      key = Digest(key).substr(0, kKeyLength);
    ASSIGN_OR_RETURN(CacheEntry entry, CacheEntry::Hold(workspace_.cache.environment(key), chore_));
    folder_ = entry.folder();
    if (!IsWhole()) {
      chore_.Begin("waiting for another job to make the same Python environment");
      ASSIGN_OR_RETURN(const Fd filling, entry.LockToFill(chore_));
      chore_.End();
      if (!IsWhole() && !IsKnownToLackPython()) RETURN_IF_ERROR(Make(version));
    }
    if (IsWhole()) outcome_.environment = std::move(entry);
    return absl::OkStatus();
  }

 private:
  bool IsWhole() const { return Exists(folder_ / CacheLayout::kWholeMark); }

  // Finding that out again would slow every start by a failed download.
  bool IsKnownToLackPython() const {
    struct stat info{};
    return stat((folder_ / kNoSuchPythonMark).c_str(), &info) == 0 &&
           absl::Now() - absl::TimeFromTimespec(info.st_mtim) < kTrustNoSuchPython;
  }

  absl::Status Make(const std::string& version) {
    outcome_.made = true;
    ASSIGN_OR_RETURN(const CacheEntry downloads,
                     CacheEntry::Hold(workspace_.cache.downloads(), chore_));
    RETURN_IF_ERROR(RemoveTree(folder_));
    const bool is_project = !packages_.project().empty();
    bool adds_to_python = !is_project && !python_.empty();
    if (adds_to_python) RETURN_IF_ERROR(MakeEmpty(python_));
    if (!version.empty() && version != VersionOfEnvironment(folder_)) {
      if (const absl::Status status = MakeEmpty(version); !status.ok())
        return NoteMissingPython(version, status);
      if (std::exchange(adds_to_python, false)) {
        context_.spool->Notice(absl::StrCat("The environment has the client's Python, ", version,
                                            ", and so none of the packages of ",
                                            Printable(python_.native()),
                                            ", which is another version."));
      }
    } else if (!is_project && !adds_to_python) {
      RETURN_IF_ERROR(MakeEmpty("3"));
    }
    if (is_project) RETURN_IF_ERROR(Sync(version));
    if (adds_to_python) RETURN_IF_ERROR(Run({python_, tools_ / "layer.py", "before", folder_}));
    RETURN_IF_ERROR(Install());
    if (adds_to_python) RETURN_IF_ERROR(Run({python_, tools_ / "layer.py", "after", folder_}));
    return Seal();
  }

  absl::Status MakeEmpty(const std::string& python) {
    RETURN_IF_ERROR(RemoveTree(folder_));
    return Run({tools_ / "uv", "venv", "--quiet", "--no-project", "--python", python, folder_});
  }

  absl::Status NoteMissingPython(const std::string& version, absl::Status error) {
    if (!outcome_.failure || outcome_.failure->cause() != v1::CAUSE_MISSING_DEPENDENCY)
      return error;
    outcome_.failure.reset();
    context_.spool->Notice(
        absl::StrCat("uv has no Python ", version, ", the client's, so the job gets another."));
    RETURN_IF_ERROR(MakeFolders(folder_));
    return WriteFile(folder_ / kNoSuchPythonMark, "");
  }

  absl::Status Sync(const std::string& version) {
    std::vector<std::string> command = {tools_ / "uv", "sync"};
    if (!version.empty()) command.insert(command.end(), {"--python", version});
    if (packages_.project() == "uv.lock") {
      command.emplace_back("--frozen");
      return Run(std::move(command), "UV_PROJECT_ENVIRONMENT");
    }
    const Path script = workspace_.workdir / packages_.project();
    ASSIGN_OR_RETURN(const std::string text, ReadFile(script));
    // uv finds no header behind a byte order mark, which Python allows. So it gets a copy without
    // one, in the same folder, since the header may name neighbours.
    std::string_view unmarked = text;
    const bool is_marked = absl::ConsumePrefix(&unmarked, "\xEF\xBB\xBF");
    const Path copy = script.parent_path() / (".trainshed-" + script.filename().native());
    const Path copy_of_lock = copy.native() + ".lock";
    const absl::Cleanup remove_copies = [&] {
      for (const Path& path : {copy, copy_of_lock}) unlink(path.c_str());
    };
    if (is_marked) {
      RETURN_IF_ERROR(WriteFile(copy, unmarked));
      if (const absl::StatusOr<std::string> lock = ReadFile(script.native() + ".lock"); lock.ok())
        RETURN_IF_ERROR(WriteFile(copy_of_lock, *lock));
    }
    command.insert(command.end(), {"--active", "--script", is_marked ? copy : script});
    return Run(std::move(command), "VIRTUAL_ENV");
  }

  absl::Status Install() {
    std::vector<std::string> files;
    const auto add = [&](const std::string& content) {
      files.push_back(workspace_.folders.trace() /
                      absl::StrCat("requirements-", files.size() + 1, ".txt"));
      return WriteFile(files.back(), content);
    };
    for (const v1::RequirementsFile& file : packages_.requirements()) {
      // In its own place it can name its neighbours. But it may have been edited or left out.
      const Path place = workspace_.workdir / file.path();
      std::error_code ignored;
      if (std::filesystem::is_regular_file(place, ignored) &&
          ReadFile(place).value_or("") == file.content()) {
        files.push_back(file.path().starts_with('-') ? place.native() : file.path());
      } else {
        RETURN_IF_ERROR(add(file.content()));
      }
    }
    // In a file, since a URL may hold a password, and every user can read a command's arguments.
    const std::string named = absl::StrCat(absl::StrJoin(packages_.pip(), "\n"), "\n",
                                           absl::StrJoin(packages_.for_client(), "\n"));
    if (named != "\n") RETURN_IF_ERROR(add(named));
    if (files.empty()) return absl::OkStatus();
    std::vector<std::string> command = {tools_ / "uv", "pip", "install", "--python",
                                        folder_ / "bin/python"};
    for (const std::string& file : files) command.insert(command.end(), {"--requirements", file});
    return Run(std::move(command));
  }

  absl::Status Seal() {
    // So that a `pip install` in one job does not change what others get.
    const Path packages = PackagesOfEnvironment(folder_);
    RETURN_IF_ERROR(MakeFolders(packages / "__pycache__"));
    chmod(packages.c_str(), S_IRUSR | S_IXUSR);
    // One call, where a sync of each of its many files would take minutes.
    ASSIGN_OR_RETURN(const Fd folder, OpenFile(folder_, O_RDONLY | O_DIRECTORY));
    if (syncfs(folder.get()) != 0) return ErrnoError("sync", folder_);
    std::error_code ignored;
    return ReplaceFile(folder_ / CacheLayout::kWholeMark,
                       std::filesystem::weakly_canonical(workspace_.workdir, ignored).native());
  }

  // `folder_variable`, if any, tells uv where the environment is.
  absl::Status Run(std::vector<std::string> command, const char* folder_variable = nullptr) {
    Invocation invocation{.command = std::move(command), .environment = variables_};
    if (folder_variable != nullptr) invocation.environment[folder_variable] = folder_;
    ASSIGN_OR_RETURN(StepOutcome step, RunStep(context_, invocation, kMakingEnvironment));
    v1::AttemptResult& result = step.result;
    if (result.cause() == v1::CAUSE_NONE) return absl::OkStatus();
    if (result.has_exit_code() && !result.obeyed_stop() && !result.hit_budget() &&
        result.cause() != v1::CAUSE_DISK_FULL) {
      const std::string& project = packages_.project();
      result = MakeResult(
          Cause::kMissingDependency,
          absl::StrCat(
              "uv could not make the job's Python environment: ", ReasonOfUv(step.last_words), "."),
          project.empty()
              ? "Check the names and versions, and that the server can reach the package index."
              : absl::StrCat("Mend ", Printable(project), ", or give --python to run without it."));
    } else {
      result.set_summary(absl::StrCat(result.summary(), " It was still ", kMakingEnvironment, "."));
    }
    outcome_.failure = std::move(result);
    return absl::AbortedError("");
  }

  const AttemptContext& context_;
  const v1::Packages& packages_;
  const Workspace& workspace_;
  const Path tools_;
  // Empty if the host has none.
  const Path python_;
  const Variables variables_;
  Chore& chore_;
  PackagesOutcome& outcome_;
  Path folder_;
};

// An environment's editable installs lead to the folder of the job that made it.
absl::Status LeadInstallsHere(const Path& environment, const Workspace& workspace,
                              Invocation& invocation) {
  ASSIGN_OR_RETURN(const std::string origin, ReadFile(environment / CacheLayout::kWholeMark));
  ASSIGN_OR_RETURN(const std::vector<std::string> folders,
                   InstallsInCopy(FindEditableInstalls({environment}), origin, workspace));
  if (!folders.empty())
    invocation.environment["PYTHONPATH"].insert(0, absl::StrJoin(folders, ":") + ":");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<PackagesOutcome> UsePackages(const AttemptContext& context,
                                            const std::optional<Path>& python, Chore& chore,
                                            Invocation& invocation) {
  const v1::JobSpec& spec = context.claim_response->spec();
  const Workspace& workspace = *context.workspace;
  const absl::StatusOr<Path> tools = InstalledLibrary(kToolsName);
  if (!tools.ok()) return absl::InternalError(tools.status().message());
  const Variables variables = VariablesForUv(spec, workspace.cache, invocation.environment);
  const std::string recipe =
      RecipeOf(*context.claim_response, workspace.workdir, python.value_or(""), variables);

  PackagesOutcome outcome;
  EnvironmentMaker maker(context, *tools, python.value_or(""), variables, chore, outcome);
  absl::Status status = maker.Obtain(recipe, spec.packages().python_version());
  if (status.ok() && !outcome.environment) status = maker.Obtain(recipe, "");
  if (outcome.failure) return outcome;
  RETURN_IF_ERROR(status);
  if (!outcome.environment)
    return absl::InternalError("its Python environment was removed meanwhile");

  const Path& folder = outcome.environment->folder();
  // The command may name the very Python that the packages were added to.
  if (python && Path(invocation.command[0]).filename() == python->filename())
    invocation.command[0] = "python";
  PutFirstOnPath(folder / "bin/python", invocation);
  RunWithPython(folder / "bin/python", invocation);
  invocation.environment["VIRTUAL_ENV"] = folder;
  if (spec.has_upload()) RETURN_IF_ERROR(LeadInstallsHere(folder, workspace, invocation));
  return outcome;
}

}  // namespace trainshed::worker
