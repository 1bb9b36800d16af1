#include "worker/process/preload.h"

#include <fcntl.h>
#include <unistd.h>

#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/home.h"
#include "worker/guard/tally.h"
#include "worker/tracer/layout.h"

namespace trainshed::worker {
namespace {

constexpr char kSeparators[] = ": ";

// The loader cannot take a path with a separator in it, but the worker outlives the job, and so
// does a descriptor that it never closes.
std::string PreloadName(const Path& library) {
  if (library.native().find_first_of(kSeparators) == std::string::npos) return library;
  return absl::StrCat("/proc/", getpid(), "/fd/", open(library.c_str(), O_RDONLY | O_CLOEXEC));
}

}  // namespace

void DropInheritedLibraries(std::map<std::string, std::string>& environment) {
  const size_t variables =
      environment.erase(GuardTally::kVariable) + environment.erase(tracer::kTableVariable);
  const auto preload = environment.find("LD_PRELOAD");
  if (variables == 0 || preload == environment.end()) return;
  std::vector<std::string> libraries =
      absl::StrSplit(preload->second, absl::ByAnyChar(kSeparators), absl::SkipEmpty());
  std::erase_if(libraries, [](const std::string& library) {
    return library.ends_with(kGuardLibraryName) || library.ends_with(kTracerLibraryName) ||
           library.starts_with("/proc/");
  });
  preload->second = absl::StrJoin(libraries, ":");
  if (libraries.empty()) environment.erase(preload);
}

absl::Status Preload(std::string_view name, std::map<std::string, std::string>& environment) {
  const absl::StatusOr<Path> library = InstalledLibrary(name);
  if (!library.ok()) return absl::InternalError(library.status().message());
  std::string& list = environment["LD_PRELOAD"];
  list = absl::StrCat(PreloadName(*library), list.empty() ? "" : ":", list);
  return absl::OkStatus();
}

}  // namespace trainshed::worker
