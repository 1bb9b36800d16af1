#include "worker/files/workspace.h"

#include <fcntl.h>

#include "absl/strings/str_cat.h"
#include "base/folder.h"
#include "base/process.h"
#include "base/rpc/job_files.h"
#include "base/rpc/manifest.h"
#include "base/status_macros.h"
#include "worker/files/chore.h"
#include "worker/link/server_link.h"

namespace trainshed::worker {
namespace {

class Preparer {
 public:
  Preparer(const Workspace& workspace, const v1::JobSpec& spec, const ServerLink& link,
           Chore& chore)
      : workspace_(workspace),
        folders_(workspace.folders),
        spec_(spec),
        link_(link),
        chore_(chore) {}

  absl::Status Prepare() {
    chore_.Begin("preparing its files");
    RETURN_IF_ERROR(MakeFolders(folders_.output()));
    if (!workspace_.home.empty()) RETURN_IF_ERROR(MakeFolders(workspace_.home));
    RETURN_IF_ERROR(PrepareLocalFiles(folders_));
    if (!spec_.inputs().empty()) RETURN_IF_ERROR(UnpackInputs());

    const bool unpacks = !spec_.has_workdir() && !Exists(folders_.unpacked());
    const bool resumes = !spec_.resume_from().empty() && !Exists(folders_.inherited());
    if (resumes || (unpacks && !spec_.after().empty())) {
      v1::ListFilesRequest request;
      request.set_inherited(true);
      ASSIGN_OR_RETURN(inherited_, link_.files().List(request));
    }
    // If it has gone since the submit, making the checkpoint folder must not bring it back empty.
    if (spec_.has_workdir()) {
      RETURN_IF_ERROR(OpenFile(workspace_.workdir, O_PATH | O_DIRECTORY).status());
    }
    if (unpacks) RETURN_IF_ERROR(UnpackWorkdir());
    if (resumes) {
      RETURN_IF_ERROR(Inherit(/*own=*/true).status());
      RETURN_IF_ERROR(ReplaceFile(folders_.inherited(), ""));
    }
    // A script may keep its checkpoint in one file, and name that.
    return Exists(workspace_.checkpoints) ? absl::OkStatus()
                                          : MakeFolders(workspace_.checkpoints, 0777);
  }

 private:
  // Replaces `root` with the content of the manifest `digest`, or with nothing if that is empty.
  absl::StatusOr<v1::Manifest> Download(const std::string& digest, const Path& root) {
    v1::Manifest manifest;
    if (!digest.empty()) {
      ASSIGN_OR_RETURN(manifest, link_.blobs().ReceiveManifest(digest));
    }
    RETURN_IF_ERROR(RemoveTree(root));
    ASSIGN_OR_RETURN(const Folder folder, Folder::Open(root));
    std::vector<const v1::ManifestEntry*> placed;
    for (const v1::ManifestEntry& entry : manifest.entries()) placed.push_back(&entry);
    RETURN_IF_ERROR(
        link_.blobs().Receive(placed, folder, [&](Bytes size) { return chore_.Step(size); }));
    DateFolders(folder, placed);
    return manifest;
  }

  // Inputs can always be had again, so rather than being synced they are trusted for one boot.
  absl::Status UnpackInputs() {
    const std::string mark = "boot " + BootId();
    if (ReadFile(folders_.input_unpacked()).value_or("") == mark) return absl::OkStatus();
    RETURN_IF_ERROR(Download(spec_.inputs(), folders_.input()).status());
    return WriteFile(folders_.input_unpacked(), mark);
  }

  absl::Status UnpackWorkdir() {
    ASSIGN_OR_RETURN(v1::Manifest manifest, Download(spec_.upload(), workspace_.workdir));
    ASSIGN_OR_RETURN(const Folder folder, Folder::Open(workspace_.workdir));
    for (const v1::Mount& mount : spec_.mounts()) {
      // An upload may hold an empty folder for the mount to take the place of.
      std::error_code ignored;
      std::filesystem::remove(workspace_.workdir / mount.name(), ignored);
      RETURN_IF_ERROR(folder.MakeLink(
          mount.name(), mount.job().empty() ? mount.server_path()
                                            : workspace_.cache.results(mount.job()).native()));
    }
    // After a loss of power the mark must not vouch for empty files, nor be lost and have a job's
    // own files unpacked over.
    std::vector<Path> files;
    for (const v1::ManifestEntry& entry : manifest.entries()) {
      if (entry.has_digest()) files.push_back(workspace_.workdir / entry.path());
    }
    RETURN_IF_ERROR(SyncAll(files));
    // What the jobs before it wrote is no result of this one.
    ASSIGN_OR_RETURN(const v1::Manifest earlier, Inherit(/*own=*/false));
    manifest.MergeFrom(earlier);
    std::string inodes;
    for (const v1::ManifestEntry& entry : manifest.entries()) {
      struct stat info{};
      lstat((workspace_.workdir / entry.path()).c_str(), &info);
      absl::StrAppend(&inodes, info.st_ino, "\n");
    }
    RETURN_IF_ERROR(WriteFile(folders_.unpacked_inodes(), inodes));
    return ReplaceFile(folders_.unpacked(), manifest.SerializeAsString());
  }

  // Places those of the inherited files, and returns their entries.
  absl::StatusOr<v1::Manifest> Inherit(bool own) {
    v1::Manifest all;
    for (const v1::FileArea area : {v1::FILE_AREA_FOLDER, v1::FILE_AREA_OUTPUT,
                                    v1::FILE_AREA_CHECKPOINTS, v1::FILE_AREA_HISTORY}) {
      const Path root =
          area == v1::FILE_AREA_HISTORY ? folders_.root : AreaFolder(folders_, spec_, area);
      // Nothing of the user's own is ever replaced.
      const bool is_private = root.native().starts_with(folders_.root.native());
      std::optional<Folder> folder;
      std::vector<const v1::ManifestEntry*> placed;
      for (const v1::JobFile& file : inherited_.files()) {
        const v1::ManifestEntry& entry = file.entry();
        if (file.destination() != area || file.own() != own) continue;
        if (!is_private && Exists(root / entry.path())) continue;
        if (!folder) {
          ASSIGN_OR_RETURN(folder, Folder::Open(root));
        }
        RETURN_IF_ERROR(
            link_.files().Receive(file, *folder, [&](Bytes size) { return chore_.Step(size); }));
        if (entry.has_digest()) RETURN_IF_ERROR(Sync(root / entry.path()));
        placed.push_back(&entry);
        *all.add_entries() = entry;
      }
      if (folder) DateFolders(*folder, placed);
    }
    return all;
  }

  const Workspace& workspace_;
  const JobFolders& folders_;
  const v1::JobSpec& spec_;
  const ServerLink& link_;
  Chore& chore_;
  v1::ListFilesResponse inherited_;
};

}  // namespace

Workspace LocateWorkspace(const Path& job_dir, const v1::JobSpec& spec) {
  Workspace workspace{.folders = {job_dir}};
  workspace.workdir = AreaFolder(workspace.folders, spec, v1::FILE_AREA_FOLDER);
  workspace.checkpoints = AreaFolder(workspace.folders, spec, v1::FILE_AREA_CHECKPOINTS);
  return workspace;
}

absl::Status PrepareLocalFiles(const JobFolders& folders) {
  RETURN_IF_ERROR(RemoveTree(folders.metrics()));
  RETURN_IF_ERROR(WriteFile(folders.metrics(), ""));
  RETURN_IF_ERROR(RemoveTree(folders.observed()));
  return RemoveTree(folders.channel());
}

absl::Status PrepareWorkspace(const Workspace& workspace, const v1::JobSpec& spec,
                              const ServerLink& link, Chore& chore) {
  return Preparer(workspace, spec, link, chore).Prepare();
}

}  // namespace trainshed::worker
