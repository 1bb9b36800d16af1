#include "server/jobs/code_snapshot.h"

#include <dirent.h>
#include <fcntl.h>

#include <deque>
#include <map>
#include <memory>
#include <set>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/code_names.h"
#include "base/file_copy.h"
#include "base/process.h"
#include "base/rpc/editable_installs.h"

namespace trainshed::server {
namespace {

constexpr Bytes kLargestSource = MiB(2);
constexpr Bytes kLargestConfig = KiB(256);
constexpr Bytes kMostBytes = MiB(32);
constexpr int kMostSources = 10'000;
constexpr int kMostConfigs = 2'000;
// A folder with no source holds data if it has this many of anything, or so many small text files.
constexpr int kEntriesOfData = 2'000;
constexpr size_t kConfigsOfData = 200;
// Folders with no source beside or above them get this much looking into.
constexpr int kMostUnlikelyFolders = 5'000;
constexpr int kMostUnlikelyEntries = 100'000;
constexpr int kMostFolders = 20'000;
// Only a slow file server takes this long.
constexpr absl::Duration kLongestSearch = absl::Seconds(10);
// The coarsest clock that a file system stamps files by.
constexpr absl::Duration kCoarsestClock = absl::Seconds(2);

Path Resolve(const Path& path) {
  std::error_code ignored;
  const Path resolved = std::filesystem::weakly_canonical(path, ignored);
  return resolved.has_filename() || !resolved.has_relative_path() ? resolved
                                                                  : resolved.parent_path();
}

bool IsPassedOver(std::string_view folder) {
  return folder.starts_with('.') || folder == "__pycache__" || folder == "node_modules" ||
         folder == "site-packages" || folder == "dist-packages" || folder == "wandb";
}

struct Listing {
  std::vector<std::string> sources;
  std::vector<std::string> configs;
  std::vector<std::string> folders;
  std::vector<std::string> links;
  int entries = 0;
  bool is_environment = false;
  dev_t device = 0;
};

// It asks for nothing but names, which is what makes a large folder cheap.
Listing List(const Path& folder, bool to_the_end) {
  Listing listing;
  const std::unique_ptr<DIR, int (*)(DIR*)> opened(opendir(folder.c_str()), closedir);
  struct stat info{};
  if (!opened || fstat(dirfd(opened.get()), &info) != 0) return listing;
  listing.device = info.st_dev;
  while (const dirent* entry = readdir(opened.get())) {
    if (++listing.entries > kEntriesOfData && listing.sources.empty() && !to_the_end) {
      return {.entries = listing.entries};
    }
    const std::string_view name = entry->d_name;
    int type = entry->d_type;
    if (type == DT_UNKNOWN &&
        fstatat(dirfd(opened.get()), entry->d_name, &info, AT_SYMLINK_NOFOLLOW) == 0) {
      type = IFTODT(info.st_mode);
    }
    listing.is_environment |= name == "pyvenv.cfg" || name == "conda-meta";
    if (type == DT_DIR) {
      if (!IsPassedOver(name)) listing.folders.emplace_back(name);
    } else if (IsSourceName(name)) {
      listing.sources.emplace_back(name);
    } else if (IsConfigName(name)) {
      listing.configs.emplace_back(name);
    } else if (type == DT_LNK && !IsPassedOver(name) && !Path(name).has_extension()) {
      listing.links.emplace_back(name);
    }
  }
  for (auto* names : {&listing.sources, &listing.configs, &listing.folders, &listing.links}) {
    std::ranges::sort(*names);
  }
  return listing;
}

class Snapshotter {
 public:
  explicit Snapshotter(std::set<Path> passed_over) : visited_(std::move(passed_over)) {}

  // A file that the command names, of whatever name if it is the program.
  void AddNamed(const Path& path, bool is_program) {
    const Path file = Resolve(path.parent_path()) / path.filename();
    const bool is_source = IsSourceName(file.native());
    if (!is_source && !is_program && !IsConfigName(file.native())) return;
    if (AddFile(file, is_source || is_program, /*only_script=*/is_program && !is_source) &&
        is_source) {
      AddRoot(Resolve(file).parent_path());
    }
  }

  void AddRoot(const Path& folder) { roots_.push_back(Resolve(folder)); }

  store::v1::CodeSnapshot Finish() && {
    const absl::Time deadline = MonotonicNow() + kLongestSearch;
    for (const Path& root : roots_) {
      likely_.push_back({.path = root, .is_root = true});
      for (; !likely_.empty() || !unlikely_.empty(); ++folders_) {
        if (folders_ >= kMostFolders || MonotonicNow() > deadline) {
          snapshot_.set_incomplete(snapshot_.incomplete() || !likely_.empty());
          likely_.clear();
          unlikely_.clear();
          break;
        }
        std::deque<Place>& queue = likely_.empty() ? unlikely_ : likely_;
        const Place place = std::move(queue.front());
        queue.pop_front();
        Visit(place, &queue == &unlikely_);
      }
    }
    for (auto& [path, file] : files_) *snapshot_.add_files() = std::move(file);
    return std::move(snapshot_);
  }

 private:
  struct Place {
    Path path;
    bool is_root = false;
    // That of its parent, or 0 if it was reached through a link.
    dev_t device = 0;
  };

  void Visit(const Place& place, bool is_unlikely) {
    if (is_unlikely &&
        (++unlikely_folders_ > kMostUnlikelyFolders || unlikely_entries_ > kMostUnlikelyEntries))
      return;
    if (!visited_.insert(place.path).second) return;
    const Listing listing = List(place.path, place.is_root);
    if (is_unlikely) unlikely_entries_ += listing.entries;
    // Links and mounts mostly lead to data, which may be far away.
    const bool leads_away =
        listing.device != place.device && listing.sources.empty() && listing.configs.empty();
    if (!place.is_root && (listing.is_environment || leads_away)) return;
    for (const std::string& name : listing.sources) AddFile(place.path / name, /*is_source=*/true);
    for (const std::string& name : listing.configs) {
      const bool may_be_data = name.ends_with(".json") || name.ends_with(".txt");
      if (!may_be_data || listing.configs.size() <= kConfigsOfData)
        AddFile(place.path / name, /*is_source=*/false);
    }
    std::deque<Place>& queue = place.is_root || !listing.sources.empty() ? likely_ : unlikely_;
    for (const std::string& name : listing.folders) {
      (listing.folders.size() > kConfigsOfData ? unlikely_ : queue)
          .push_back({place.path / name, false, listing.device});
    }
    if (listing.links.size() > kConfigsOfData) return;
    for (const std::string& name : listing.links) queue.push_back({Resolve(place.path / name)});
  }

  bool AddFile(const Path& path, bool is_source, bool only_script = false) {
    if (files_.contains(path)) return true;
    int& count = is_source ? sources_ : configs_;
    const bool has_room = count < (is_source ? kMostSources : kMostConfigs) && bytes_ < kMostBytes;
    if (!has_room && is_source) snapshot_.set_incomplete(true);
    const absl::StatusOr<Fd> opened = has_room ? OpenFile(path, O_RDONLY | O_NONBLOCK) : Fd();
    struct stat info{};
    if (!opened.ok() || fstat(opened->get(), &info) != 0 || !S_ISREG(info.st_mode) ||
        info.st_size > (is_source ? kLargestSource : kLargestConfig)) {
      return false;
    }
    absl::StatusOr<std::string> content = ReadAt(*opened, 0, info.st_size);
    if (!content.ok() || (only_script && !content->starts_with("#!"))) return false;
    ++count;
    bytes_ += info.st_size;
    store::v1::CodeFile& file = files_[path];
    file.set_path(path.native());
    file.set_content(*std::move(content));
    file.set_mode(info.st_mode & 0777);
    file.set_modify_time_ns(Nanoseconds(info.st_mtim));
    file.set_change_time_ns(Nanoseconds(info.st_ctim));
    file.set_inode(info.st_ino);
    file.set_fresh(absl::TimeFromTimespec(info.st_ctim) > now_ - kCoarsestClock);
    file.set_source(is_source);
    return true;
  }

  const absl::Time now_ = absl::Now();
  std::vector<Path> roots_;
  // Folders that are near sources come first.
  std::deque<Place> likely_;
  std::deque<Place> unlikely_;
  std::set<Path> visited_;
  std::map<std::string, store::v1::CodeFile> files_;
  store::v1::CodeSnapshot snapshot_;
  Bytes bytes_ = 0;
  int sources_ = 0;
  int configs_ = 0;
  int folders_ = 0;
  int unlikely_folders_ = 0;
  int unlikely_entries_ = 0;
};

}  // namespace

store::v1::CodeSnapshot SnapshotCode(const v1::JobSpec& spec, const Path& home) {
  const Path workdir = Resolve(spec.workdir());
  std::set<Path> passed_over = {Resolve(home), Resolve(workdir / spec.checkpoint_dir())};
  passed_over.erase(workdir);
  Snapshotter snapshotter(std::move(passed_over));
  snapshotter.AddRoot(workdir);
  if (spec.command(0).find('/') != std::string::npos) {
    snapshotter.AddNamed(workdir / spec.command(0), /*is_program=*/true);
  }
  for (const std::string& argument : spec.command()) {
    // It may be a whole command line, or a flag with its value.
    for (const std::string_view word : absl::StrSplit(argument, absl::ByAnyChar(" =;'\"\n"))) {
      if (IsSourceName(word) || IsConfigName(word)) snapshotter.AddNamed(workdir / word, false);
    }
    if (IsSourceName(argument) || IsConfigName(argument))
      snapshotter.AddNamed(workdir / argument, false);
  }
  const std::string search_path = VariableOf(spec, "PYTHONPATH");
  for (const std::string_view folder : absl::StrSplit(search_path, ':', absl::SkipEmpty())) {
    if (!IsPassedOver(Resolve(workdir / folder).filename().native()))
      snapshotter.AddRoot(workdir / folder);
  }
  for (const EditableInstall& install : FindEditableInstalls(spec, workdir)) {
    if (!IsPassedOver(install.path.filename().native())) snapshotter.AddRoot(install.path);
  }
  return std::move(snapshotter).Finish();
}

}  // namespace trainshed::server
