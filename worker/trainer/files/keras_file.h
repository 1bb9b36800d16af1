// A .keras file: a zip file of the model's description and an HDF5 file of its variables.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "worker/trainer/files/hdf5_index.h"
#include "worker/trainer/files/zip_archive.h"

namespace trainshed::trainer {

// A variable's place in the HDF5 file, such as "layers/dense/vars/0".
struct SavedVariable {
  std::string path;
  std::vector<int64_t> shape;
};

// What every optimizer saves before its slots.
struct OptimizerCounters {
  int64_t iterations = 0;
  std::optional<float> learning_rate;  // An optimizer with a schedule saves none.
};

// Moves a piece of the variable with the given position in a list, from its element `first` on.
using VariableSink =
    absl::FunctionRef<absl::Status(size_t variable, int64_t first, std::span<const float>)>;
using VariableSource =
    absl::FunctionRef<absl::Status(size_t variable, int64_t first, std::span<float>)>;

// Variables pass through in pieces, so memory does not depend on their size. Not thread-safe.
class KerasFile {
 public:
  // Messages use `name` for `path`. Reads the description alone.
  static absl::StatusOr<KerasFile> Open(const Path& path, std::string name);

  const std::string& name() const { return name_; }
  // The text of config.json.
  const std::string& config() const { return config_; }
  // The text of metadata.json, which may be empty.
  const std::string& metadata() const { return metadata_; }
  // What Save was given. Empty in a file that Keras wrote.
  absl::StatusOr<std::string> ReadNote() const;
  uint32_t weights_checksum() const { return weights_member_.checksum; }

  // The rest need this first. `quick` leaves out the checksum of weights that are not compressed.
  absl::Status OpenWeights(const Path& scratch_folder, bool quick);

  // Nothing if the file has no state of an optimizer. `scheduled` says that it has no rate.
  absl::StatusOr<std::optional<OptimizerCounters>> ReadCounters(bool scheduled) const;
  // Those after the counters. An optimizer that has never run has none.
  int64_t CountOptimizerSlots(bool scheduled) const;
  // That each is here, with its shape.
  absl::Status Check(std::span<const SavedVariable> variables) const;
  // That the file's layers have no variable but these and counts, which Save keeps as they are.
  absl::Status CheckNoOthers(std::span<const SavedVariable> variables) const;
  absl::Status Read(std::span<const SavedVariable> variables, VariableSink sink) const;

  // Replaces `path`, atomically, with this model and new variables. The same ones give the same
  // bytes. A `note` is kept beside them, where Keras does not look.
  absl::Status Save(const Path& path, OptimizerCounters counters,
                    std::span<const SavedVariable> variables, VariableSource source,
                    const std::string& note) const;

 private:
  KerasFile(std::string name, ZipArchive archive)
      : name_(std::move(name)), archive_(std::move(archive)) {}

  absl::StatusOr<std::string> ReadText(std::string_view member_name, Bytes limit) const;
  absl::StatusOr<double> ReadScalar(const std::string& path) const;

  std::string name_;
  ZipArchive archive_;
  std::string metadata_;
  std::string config_;
  ZipMember weights_member_;
  Extent weights_;
  Hdf5Index index_;
};

}  // namespace trainshed::trainer
