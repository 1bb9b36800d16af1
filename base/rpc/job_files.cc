#include "base/rpc/job_files.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/file_copy.h"
#include "base/rpc/manifest.h"
#include "base/text.h"

namespace trainshed {
namespace {

constexpr size_t kMostComplaints = 100;

bool IsOneOf(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

// A job could have put a link or a FIFO in its place.
std::string ReadMark(const Path& path) {
  const absl::StatusOr<Fd> file = OpenFile(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  if (!file.ok()) return "";
  return ReadAt(*file, 0, std::min(FileSize(*file).value_or(0), kMaxManifestSize)).value_or("");
}

class Finder {
 public:
  void AddWholeFolder(const Path& root, bool is_output) {
    Walk(root, [&](const std::string& path, const struct stat& info) {
      std::error_code ignored;
      if (!S_ISDIR(info.st_mode) || std::filesystem::is_empty(root / path, ignored)) {
        Add(root, path, is_output, nullptr);
      }
    });
  }

  // Adds what differs from the upload.
  void AddWorkFolder(const JobFolders& folders, const v1::JobSpec& spec) {
    struct stat mark{};
    // Without the mark, no attempt got as far as running.
    if (stat(folders.unpacked().c_str(), &mark) != 0) return;
    v1::Manifest upload;
    (void)upload.ParseFromString(ReadMark(folders.unpacked()));
    const std::vector<std::string> inodes =
        absl::StrSplit(ReadMark(folders.unpacked_inodes()), '\n');
    std::map<std::string_view, int> uploaded;
    for (int index = 0; index < upload.entries_size(); ++index) {
      uploaded[upload.entries(index).path()] = index;
    }
    std::set<std::string_view> mounts;
    for (const v1::Mount& mount : spec.mounts()) mounts.insert(mount.name());

    Walk(folders.work(), [&](const std::string& path, const struct stat& info) {
      if (S_ISDIR(info.st_mode) || (S_ISLNK(info.st_mode) && mounts.contains(path))) return;
      const auto found = uploaded.find(path);
      if (found == uploaded.end()) return Add(folders.work(), path, false, nullptr);
      // Renaming a folder moves the files in it, and leaves their times alone.
      const bool untouched = Nanoseconds(info.st_ctim) < Nanoseconds(mark.st_mtim) &&
                             found->second < std::ssize(inodes) &&
                             inodes[found->second] == absl::StrCat(info.st_ino);
      if (!untouched) Add(folders.work(), path, false, &upload.entries(found->second));
    });
  }

  FoundFiles Finish() && {
    for (auto& [path, file] : files_) found_.files.push_back(std::move(file.found));
    return std::move(found_);
  }

 private:
  struct File {
    FoundFiles::File found;
    Path source;
  };

  void Walk(const Path& root,
            absl::FunctionRef<void(const std::string&, const struct stat&)> visit) {
    if (!Exists(root)) return;
    WalkFolder(
        root,
        [&](const std::string& path, const struct stat& info) {
          // Sockets and FIFOs hold nothing to lose.
          const bool holds_data =
              S_ISDIR(info.st_mode) || S_ISREG(info.st_mode) || S_ISLNK(info.st_mode);
          if (!holds_data || IsDisposable(root, path)) return false;
          visit(path, info);
          return true;
        },
        [&](const std::string& path, const absl::Status& error) {
          Complain(root / path, error.message());
        });
  }

  void Add(const Path& root, const std::string& path, bool in_output,
           const v1::ManifestEntry* original) {
    absl::StatusOr<v1::ManifestEntry> entry = OutlineEntry(root, path);
    if (!entry.ok()) return Complain(root / path, entry.status().message());
    if (original != nullptr && entry->has_link_target() &&
        original->link_target() == entry->link_target()) {
      return;
    }
    if (Clashes(path)) {
      const auto same = files_.find(path);
      if (same != files_.end() && HaveSameContent(same->second.source, root / path)) return;
      // Just after the unpacking, a file's time cannot show that it is untouched.
      if (original != nullptr &&
          original->digest() == DescribeEntry(root, path).value_or(*entry).digest()) {
        return;
      }
      return Complain(root / path, "the output folder has something else of that name");
    }
    entry->set_in_output(in_output);
    files_[path] = {{*std::move(entry), original == nullptr ? "" : original->digest()},
                    root / path};
  }

  bool Clashes(const std::string& path) const {
    const auto below = files_.lower_bound(path + "/");
    if (files_.contains(path) || (below != files_.end() && below->first.starts_with(path + "/"))) {
      return true;
    }
    for (Path parent = Path(path).parent_path(); !parent.empty(); parent = parent.parent_path()) {
      const auto found = files_.find(parent.native());
      if (found != files_.end() && !found->second.found.entry.has_directory()) return true;
    }
    return false;
  }

  void Complain(const Path& file, std::string_view reason) {
    if (found_.missing.size() == kMostComplaints) return;
    found_.missing.push_back(absl::StrCat(Printable(file.native()), ": ", Printable(reason)));
  }

  std::map<std::string, File> files_;
  FoundFiles found_;
};

}  // namespace

Path AreaFolder(const JobFolders& folders, const v1::JobSpec& spec, v1::FileArea area) {
  if (area == v1::FILE_AREA_OUTPUT) return folders.output();
  Path folder = spec.has_workdir() ? Path(spec.workdir()) : folders.work();
  if (area != v1::FILE_AREA_CHECKPOINTS) return folder;
  return spec.checkpoint_dir().empty() ? folders.checkpoints() : folder / spec.checkpoint_dir();
}

Path KeptFolder(const JobFolders& folders, int attempt, v1::FileArea area) {
  return folders.attempt(attempt) / (area == v1::FILE_AREA_OUTPUT        ? "output"
                                     : area == v1::FILE_AREA_CHECKPOINTS ? "checkpoints"
                                                                         : "folder");
}

bool IsDisposable(const Path& root, const std::string& path) {
  const size_t slash = path.rfind('/');
  const std::string_view name = std::string_view(path).substr(slash + 1);
  if (IsOneOf(name, {"__pycache__", ".cache", "node_modules", ".pytest_cache", ".mypy_cache",
                     ".ruff_cache", ".triton"})) {
    return true;
  }
  // Only an environment's own parts, in case a script has saved something beside them.
  if (slash == std::string::npos ||
      !IsOneOf(name, {"bin", "sbin", "lib", "lib64", "libexec", "include", "share", "etc", "man",
                      "ssl", "pkgs", "conda-meta", "compiler_compat", "x86_64-conda-linux-gnu",
                      "pyvenv.cfg", ".gitignore", ".lock", "CACHEDIR.TAG"})) {
    return false;
  }
  const Path parent = root / path.substr(0, slash);
  return Exists(parent / "pyvenv.cfg") || Exists(parent / "conda-meta");
}

bool IsLog(std::string_view path) {
  const std::string_view name = path.substr(path.rfind('/') + 1);
  return name.ends_with(".log") || name.ends_with(".err") || name.ends_with(".wandb") ||
         name.starts_with("events.out.tfevents") || path.starts_with("wandb/") ||
         absl::StrContains(path, "/wandb/") || absl::StrContains(path, ".trainshed-progress/") ||
         IsOneOf(name, {"nohup.out", "log", "log.txt", "logs.txt", "stdout", "stderr"});
}

bool IsTemporary(std::string_view path) {
  static constexpr std::array kEnds = {".tmp",        ".temp", ".part", ".partial",
                                       ".incomplete", ".lock", ".pid",  ".pyc"};
  const std::string_view name = path.substr(path.rfind('/') + 1);
  return name.starts_with("tmp") || name.starts_with(".tmp") || absl::StrContains(path, ".tmp/") ||
         absl::StrContains(path, "-checkpoint-tmp") ||
         std::ranges::any_of(kEnds, [&](const char* end) { return name.ends_with(end); });
}

FoundFiles FindFiles(const Path& root) {
  Finder finder;
  finder.AddWholeFolder(root, /*is_output=*/false);
  return std::move(finder).Finish();
}

FoundFiles FindResults(const JobFolders& folders, const v1::JobSpec& spec) {
  Finder finder;
  finder.AddWholeFolder(folders.output(), /*is_output=*/true);
  if (!spec.has_workdir()) finder.AddWorkFolder(folders, spec);
  return std::move(finder).Finish();
}

}  // namespace trainshed
