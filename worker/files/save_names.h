// What a file's name says about the part that it plays in a training run.
#pragma once

#include <set>
#include <string>

#include "worker/files/areas.h"

namespace trainshed::worker {

// Whether its own name, or its folder's, has a word such as "checkpoint" or "model".
bool IsNamedAsCheckpoint(const Path& path);

// Whether a script could resume from it: it is no log, temporary file or copy of its settings.
bool IsSave(const WrittenFile& file);
// Whether it is text or a picture, which is more often a report than a checkpoint.
bool IsReport(const WrittenFile& file);

// The path with its numbers left out: equal for step-100/model.pt and step-200/model.pt.
std::string SeriesOf(const WrittenFile& file);

// Whether both could be items of one loop: a/1.npy and a/2.npy, or a/out.json and b/out.json.
bool AreSiblings(const WrittenFile& one, const WrittenFile& other);

// The numbered folder, such as checkpoint-500, that holds all of one save and this file. It may be
// the file itself. Empty if there is none.
std::string SaveFolderOf(const WrittenFile& file);

// Files that play the same part. Reports must be of one series. Other files need only share their
// name, or their folder and extension, or be in the checkpoint folder.
class Kinds {
 public:
  void Add(const WrittenFile& file);
  bool Includes(const WrittenFile& file) const;

 private:
  std::set<std::string> keys_;
};

}  // namespace trainshed::worker
