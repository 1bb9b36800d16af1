#include "base/code_fingerprint.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/digest.h"

namespace trainshed {
namespace {

constexpr size_t kMaxSources = 300;
constexpr int kMaxEntriesInFolder = 2000;
constexpr Bytes kMaxHashedSize = KiB(256);

void CollectSources(const Path& folder, std::set<Path>& sources) {
  namespace fs = std::filesystem;
  std::set<Path> files;
  std::set<Path> folders;
  std::error_code error;
  int seen = 0;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    // Which entries come first is arbitrary, so a crowded folder counts whole or not at all.
    if (++seen > kMaxEntriesInFolder) return;
    std::error_code ignored;
    if (!entry->is_symlink(ignored) && entry->is_directory(ignored)) {
      folders.insert(entry->path());
    } else if (IsFingerprinted(entry->path())) {
      files.insert(entry->path());
    }
  }
  for (const Path& file : files) {
    if (sources.size() < kMaxSources) sources.insert(file);
  }
  for (const Path& child : folders) {
    if (sources.size() < kMaxSources && Exists(child / "__init__.py")) {
      CollectSources(child, sources);
    }
  }
}

void AddSource(const Path& path, Hasher& hasher) {
  struct stat info{};
  if (stat(path.c_str(), &info) != 0 || !S_ISREG(info.st_mode)) return;
  hasher.AddField(path.filename().native());
  hasher.AddField(absl::StrCat(info.st_size));
  if (info.st_size > kMaxHashedSize) {
    hasher.AddField(absl::StrCat(info.st_mtim.tv_sec, ".", info.st_mtim.tv_nsec));
  } else if (const absl::StatusOr<Fd> file = OpenFile(path, O_RDONLY); file.ok()) {
    hasher.AddFile(*file).IgnoreError();  // An unreadable file is the job's to report.
  }
}

}  // namespace

bool IsFingerprinted(const Path& path) {
  static constexpr std::array<std::string_view, 7> kExtensions = {".py", ".sh",  ".R", ".r",
                                                                  ".jl", ".lua", ".js"};
  return std::ranges::find(kExtensions, path.extension().native()) != kExtensions.end();
}

std::string CodeFingerprint(const Path& workdir, const std::vector<std::string>& command) {
  std::set<Path> sources;
  std::set<Path> folders = {(workdir / "").lexically_normal().parent_path()};
  for (const std::string& argument : command) {
    const Path path = (workdir / argument).lexically_normal();
    const bool is_program = &argument == &command.front() && absl::StrContains(argument, '/');
    if (!(is_program || IsFingerprinted(path)) || !Exists(path)) continue;
    sources.insert(path);
    if (IsFingerprinted(path)) folders.insert(path.parent_path());
  }
  for (const Path& folder : folders) CollectSources(folder, sources);
  Hasher hasher;
  for (const Path& source : sources) AddSource(source, hasher);
  return std::move(hasher).Finish();
}

}  // namespace trainshed
