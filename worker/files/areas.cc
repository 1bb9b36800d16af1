#include "worker/files/areas.h"

#include "absl/strings/match.h"
#include "base/rpc/job_files.h"

namespace trainshed::worker {
namespace {

Path Resolve(const Path& path) {
  std::error_code ignored;
  const Path resolved = std::filesystem::weakly_canonical(path, ignored);
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

// The rest of `path`, if it is below `root`.
std::optional<std::string> Below(const Path& root, const std::string& path) {
  const size_t size = root == "/" ? 0 : root.native().size();
  if (path.size() <= size + 1 || path[size] != '/' || !path.starts_with(root.native())) {
    return std::nullopt;
  }
  return path.substr(size + 1);
}

bool IsInDisposable(const Path& root, const std::string& path) {
  for (size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    const std::string part = path.substr(0, end);
    if (IsDisposable(root, part) || part == ".git") return true;
  }
  return false;
}

}  // namespace

Areas::Areas(const Workspace& workspace)
    : folders_(workspace.folders),
      folder_(Resolve(workspace.workdir)),
      output_(Resolve(workspace.folders.output())),
      checkpoints_(Resolve(workspace.checkpoints)),
      // The folder of all jobs is in the server's state folder, which may be inside the job's.
      state_(Resolve(workspace.folders.root).parent_path()) {
  if (state_.filename() == "jobs") state_ = state_.parent_path();
}

const Path& Areas::RootOf(v1::FileArea area) const {
  return area == v1::FILE_AREA_OUTPUT        ? output_
         : area == v1::FILE_AREA_CHECKPOINTS ? checkpoints_
                                             : folder_;
}

Path Areas::PathOf(const WrittenFile& file) const {
  return file.area() == v1::FILE_AREA_UNSPECIFIED ? Path(file.path())
                                                  : RootOf(file.area()) / file.path();
}

Path Areas::KeptPathOf(const WrittenFile& file, int attempt) const {
  if (file.area() == v1::FILE_AREA_UNSPECIFIED) return {};
  return KeptFolder(folders_, attempt, file.area()) / file.path();
}

std::optional<WrittenFile> Areas::Locate(const std::string& path) const {
  WrittenFile file;
  const bool in_state = Below(state_, path).has_value();
  for (const v1::FileArea area :
       {v1::FILE_AREA_OUTPUT, v1::FILE_AREA_CHECKPOINTS, v1::FILE_AREA_FOLDER}) {
    const Path& root = RootOf(area);
    const std::optional<std::string> below = Below(root, path);
    if (!below || (in_state && !Below(state_, root))) continue;
    if (IsInDisposable(root, *below)) return std::nullopt;
    file.set_area(area);
    file.set_path(*below);
    return file;
  }
  // Libraries keep their caches in hidden folders, or under their own names.
  const bool is_cache = absl::StrContains(path, "/.") || absl::StrContains(path, "/torchinductor_");
  if (in_state || is_cache || path.starts_with("/dev/") || IsTemporary(path)) return std::nullopt;
  file.set_path(path);
  return file;
}

}  // namespace trainshed::worker
