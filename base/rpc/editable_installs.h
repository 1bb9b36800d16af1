#pragma once

#include <set>
#include <string>
#include <vector>

#include "base/file.h"
#include "trainshed/v1/spec.pb.h"

namespace trainshed {

// Code that Python imports from where it is being edited, after `pip install -e`.
struct EditableInstall {
  // The package or module that `path` is. Empty if `path` is a folder to search.
  std::string name;
  Path path;
};

// Those of the Python that the job would run, of a virtual environment in `folder`, and of the
// user's own packages. It only reads files.
std::vector<EditableInstall> FindEditableInstalls(const v1::JobSpec& spec, const Path& folder);
// Those of the environments in these folders.
std::vector<EditableInstall> FindEditableInstalls(const std::set<Path>& prefixes);

// The value that the job's spec gives a variable, or empty.
std::string VariableOf(const v1::JobSpec& spec, std::string_view name);

}  // namespace trainshed
