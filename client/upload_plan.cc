#include "client/upload_plan.h"

#include <sys/stat.h>

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/home.h"
#include "base/rpc/manifest.h"
#include "base/spawn.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"
#include "client/ignore_rules.h"

namespace trainshed {
namespace {

constexpr std::string_view kHowToShrink =
    "name what the job does not need in .trainshedignore, and use --mount for data";

std::string Join(std::string_view folder, std::string_view name) {
  return absl::StrCat(folder, folder.empty() || name.empty() ? "" : "/", name);
}

// The ignore rules that bear on one folder and what is below it.
class IgnoreTree {
 public:
  static absl::StatusOr<IgnoreTree> Of(const Path& root) {
    for (Path top = root; top.has_relative_path(); top = top.parent_path()) {
      if (!Exists(top / ".git")) continue;
      IgnoreTree tree(top);
      ASSIGN_OR_RETURN(const bool in_checkout, tree.DescendTo(root));
      if (in_checkout) return tree;
      break;
    }
    return IgnoreTree(root);
  }

  // Reads the ignore files of `folder`, before anything in it is judged.
  absl::Status Enter(std::string_view folder) {
    const std::string from_top = Join(root_from_top_, folder);
    for (const std::string_view name : {".gitignore", ".trainshedignore"}) {
      ASSIGN_OR_RETURN(const auto lines, ReadLinesIfPresent(top_ / from_top / name));
      rules_.Add(from_top, lines);
      if (name == ".trainshedignore") own_rules_.Add(from_top, lines);
    }
    return absl::OkStatus();
  }

  bool Ignores(std::string_view path, bool is_folder) const {
    return rules_.Ignores(Join(root_from_top_, path), is_folder);
  }

  // The same by .trainshedignore files alone.
  bool OwnRulesIgnore(std::string_view path, bool is_folder) const {
    return own_rules_.Ignores(Join(root_from_top_, path), is_folder);
  }

 private:
  explicit IgnoreTree(Path top) : top_(std::move(top)) {}

  // Returns false if the checkout ignores `root` itself: then its rules are not meant for it.
  absl::StatusOr<bool> DescendTo(const Path& root) {
    ASSIGN_OR_RETURN(const auto excluded, ReadLinesIfPresent(top_ / ".git/info/exclude"));
    rules_.Add("", excluded);
    if (root == top_) return true;
    for (const Path& part : root.lexically_relative(top_)) {
      RETURN_IF_ERROR(Enter(""));
      if (Ignores(part.native(), /*is_folder=*/true)) return false;
      root_from_top_ = Join(root_from_top_, part.native());
    }
    return true;
  }

  Path top_;
  std::string root_from_top_;
  IgnoreRules rules_;
  IgnoreRules own_rules_;
};

// What is sent whatever Git's ignore rules say.
class Wanted {
 public:
  Wanted(Path root, const Path& checkpoint_dir) : root_(std::move(root)) {
    const Path below = checkpoint_dir.lexically_normal();
    if (!below.empty() && below.is_relative() && below != ".") checkpoints_ = (below / "").native();
  }

  // Whether `path` is such a file, or a folder that has one below it.
  bool Includes(const std::string& path) {
    const std::string as_folder = path + "/";
    if (!checkpoints_.empty() &&
        (as_folder.starts_with(checkpoints_) || checkpoints_.starts_with(as_folder)))
      return true;
    if (!tracked_) {
      // Outside a checkout it prints nothing.
      const std::string names =
          OutputOf({"git", "-C", root_, "ls-files", "-z", "--recurse-submodules"}).value_or("");
      tracked_ = std::set<std::string>(absl::StrSplit(names, '\0', absl::SkipEmpty()));
    }
    const auto below = tracked_->lower_bound(as_folder);
    return tracked_->contains(path) || (below != tracked_->end() && below->starts_with(as_folder));
  }

 private:
  const Path root_;
  std::string checkpoints_;
  std::optional<std::set<std::string>> tracked_;
};

// The state folder holds credentials and every job's environment.
std::optional<struct stat> InspectHome() {
  const absl::StatusOr<Path> home = FindHome();
  struct stat info{};
  if (!home.ok() || stat(home->c_str(), &info) != 0) return std::nullopt;
  return info;
}

absl::Status CheckSize(const std::map<std::string, Bytes>& top_level_sizes, Bytes max_bytes) {
  constexpr size_t kNamed = 3;
  Bytes total = 0;
  std::vector<std::pair<Bytes, std::string>> parts;
  for (const auto& [name, size] : top_level_sizes) {
    total += size;
    parts.emplace_back(size, name);
  }
  if (total <= max_bytes) return absl::OkStatus();
  std::ranges::sort(parts, std::greater());
  parts.resize(std::min(parts.size(), kNamed));
  const std::string largest = absl::StrJoin(parts, ", ", [](std::string* text, const auto& part) {
    absl::StrAppend(text, Printable(part.second), " ", FormatSize(part.first));
  });
  return absl::FailedPreconditionError(
      absl::StrCat("the upload would be ", FormatSize(total), ", over the server's limit of ",
                   FormatSize(max_bytes), " (largest: ", largest, "); ", kHowToShrink));
}

void NoteUnsendable(const std::string& path, const absl::Status& why, UploadPlan& plan) {
  plan.unsendable.push_back(absl::StrCat(Printable(path), ": ", why.message()));
}

// The paths to send, of folders only the empty ones. Notes in `plan` what it leaves out.
absl::StatusOr<std::vector<std::string>> ChoosePaths(const Path& root,
                                                     const std::vector<std::string>& excluded,
                                                     Bytes max_bytes, Wanted wanted,
                                                     UploadPlan& plan) {
  ASSIGN_OR_RETURN(IgnoreTree ignore, IgnoreTree::Of(root));
  RETURN_IF_ERROR(ignore.Enter(""));
  const std::optional<struct stat> home = InspectHome();
  std::vector<std::string> paths;
  std::map<std::string, Bytes> top_level_sizes;
  std::set<std::string> ignored_folders;
  absl::Status status;
  const auto visit = [&](const std::string& path, const struct stat& info) {
    if (!status.ok()) return false;
    const bool is_folder = S_ISDIR(info.st_mode);
    const bool is_home = home && home->st_dev == info.st_dev && home->st_ino == info.st_ino;
    const bool is_ignored =
        ignored_folders.contains(Path(path).parent_path()) || ignore.Ignores(path, is_folder);
    if (is_ignored && is_folder) ignored_folders.insert(path);
    if (is_home || Path(path).filename() == ".git" || std::ranges::count(excluded, path) > 0 ||
        (is_ignored && (ignore.OwnRulesIgnore(path, is_folder) || !wanted.Includes(path)))) {
      plan.ignored.push_back(is_folder ? path + "/" : path);
      return false;
    }
    if (is_folder) {
      if (const absl::Status listing = ListFolder(root / path).status(); !listing.ok()) {
        NoteUnsendable(path, listing, plan);
        return false;
      }
      status = ignore.Enter(path);
    }
    if (!paths.empty() && path.starts_with(paths.back() + "/")) paths.pop_back();
    paths.push_back(path);
    if (S_ISREG(info.st_mode)) top_level_sizes[path.substr(0, path.find('/'))] += info.st_size;
    if (std::ssize(paths) > kMaxManifestEntries) {
      status = absl::FailedPreconditionError(
          absl::StrCat("the upload would pass the limit of ", kMaxManifestEntries, " files in ",
                       Printable(Path(path).parent_path().native()), "/; ", kHowToShrink));
    }
    return status.ok();
  };
  WalkFolder(root, visit, [&](const std::string& path, const absl::Status& why) {
    if (path.empty()) status = why;
    NoteUnsendable(path, why, plan);
  });
  RETURN_IF_ERROR(status);
  RETURN_IF_ERROR(CheckSize(top_level_sizes, max_bytes));
  return paths;
}

}  // namespace

absl::StatusOr<UploadPlan> PlanUpload(const Path& root, const std::vector<std::string>& excluded,
                                      Bytes max_bytes, const Path& checkpoint_dir) {
  UploadPlan plan;
  ASSIGN_OR_RETURN(const auto paths,
                   ChoosePaths(root, excluded, max_bytes, Wanted(root, checkpoint_dir), plan));
  for (const std::string& path : paths) {
    absl::StatusOr<v1::ManifestEntry> entry = DescribeEntry(root, path);
    if (entry.ok()) {
      *plan.manifest.add_entries() = *std::move(entry);
    } else {
      NoteUnsendable(path, entry.status(), plan);
    }
  }
  SortManifest(plan.manifest);
  return plan;
}

}  // namespace trainshed
