#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "trainshed/v1/spec.pb.h"

namespace trainshed::server {

// The parts of jobs' specs that may hold secrets: variables, packages, the URL to notify and the
// Git diff. They are in files of their own, since RocksDB erases a value only by rewriting all that
// is near it. Jobs from one shell share a file, so most submits write none. Only Read is
// thread-safe.
class Environments {
 public:
  explicit Environments(Path folder) : folder_(std::move(folder)) {}

  // Moves those parts out of `spec` into a synced file, and returns its name. Empty if there are
  // none.
  absl::StatusOr<std::string> Take(v1::JobSpec& spec);
  // Puts them back.
  absl::Status Read(const std::string& name, v1::JobSpec& spec) const;
  absl::Status Remove(const std::string& name);
  absl::StatusOr<std::vector<std::string>> List() const;

 private:
  const Path folder_;
  // The names of the latest files, by their digests. No digest is stored, as it would outlive the
  // secret and confirm a guess at it.
  std::map<std::string, std::string> recent_;
};

}  // namespace trainshed::server
