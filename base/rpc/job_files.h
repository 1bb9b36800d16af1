// Where a job's files are, and which of them are its results. Workers and the server must agree.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/job_folders.h"
#include "trainshed/v1/file_service.pb.h"
#include "trainshed/v1/spec.pb.h"

namespace trainshed {

// The folder of an area. That of the checkpoints may be inside the job's, and may be a file.
Path AreaFolder(const JobFolders& folders, const v1::JobSpec& spec, v1::FileArea area);
// The copy of it that was kept when `attempt` died.
Path KeptFolder(const JobFolders& folders, int attempt, v1::FileArea area);

// Whether `path`, below `root`, is part of a virtual environment or a cache. Those can be made
// again, and would break their like on another machine. Its parents are not judged.
bool IsDisposable(const Path& root, const std::string& path);

// Whether the name is that of a log or of a temporary file, which no script resumes from. What is
// saved in the middle of a notebook's cell counts as a log: only a person ever asks for it.
bool IsLog(std::string_view path);
bool IsTemporary(std::string_view path);

struct FoundFiles {
  struct File {
    // The file's path, size and mode. Its digest is left unset.
    v1::ManifestEntry entry;
    // The digest that this path had in the upload, if any.
    std::string uploaded_digest;
  };
  // In the order of a manifest.
  std::vector<File> files;
  // One line for each that a manifest cannot hold: where it is, and why.
  std::vector<std::string> missing;
};

// Everything below `root`. No file is read.
FoundFiles FindFiles(const Path& root);
// The output folder, and what may differ from the upload in a private working folder.
FoundFiles FindResults(const JobFolders& folders, const v1::JobSpec& spec);

}  // namespace trainshed
