#include "worker/trainer/program/data_files.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/array_names.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "worker/trainer/files/errors.h"

namespace trainshed::trainer {
namespace {

// By the model's inputs or outputs if they were named, and otherwise as they were given.
using PlacedPaths = std::vector<std::optional<NamedPath>>;

absl::StatusOr<PlacedPaths> PlaceByName(const std::vector<NamedPath>& given,
                                        std::string_view config, bool inputs) {
  const auto named = [](const NamedPath& path) {
    return SplitArrayName(path.path).name.has_value();
  };
  if (std::ranges::none_of(given, named)) return PlacedPaths(given.begin(), given.end());

  const std::string_view noun = inputs ? "input" : "output";
  const EndNames ends = ReadEndNames(config);
  const std::vector<std::string>& names = inputs ? ends.inputs : ends.outputs;
  PlacedPaths placed(names.size());
  for (const NamedPath& path : given) {
    const auto [name, rest] = SplitArrayName(path.path);
    if (!name) return BadInput(path.name, " needs the name of its ", noun, ", as the others have");
    const auto found = std::ranges::find(names, *name);
    if (found == names.end()) {
      return BadInput("the model has no ", noun, " named '", Printable(*name, 80), "', but only ",
                      Printable(absl::StrJoin(names, ", "), 300));
    }
    std::optional<NamedPath>& place = placed[found - names.begin()];
    if (place) return BadInput("the ", noun, " '", Printable(*name, 80), "' is given twice");
    place = Locate(rest);
  }
  for (size_t i = 0; inputs && i < names.size(); ++i) {
    if (!placed[i]) return BadInput("the input '", Printable(names[i], 80), "' has no array");
  }
  return placed;
}

struct OpenedArrays {
  std::vector<ArrayFile> arrays;
  DataShapes shapes;
};

// Appends to `arrays`, and returns the shapes of their examples.
absl::StatusOr<std::vector<std::optional<Shape>>> OpenPlaced(const PlacedPaths& paths,
                                                             std::string_view usual_key,
                                                             std::vector<ArrayFile>& arrays) {
  std::vector<std::optional<Shape>> shapes;
  for (const std::optional<NamedPath>& path : paths) {
    std::optional<Shape>& shape = shapes.emplace_back();
    if (!path) continue;
    ASSIGN_OR_RETURN(ArrayFile array, ArrayFile::Open(path->path, path->name, usual_key));
    if (!arrays.empty() && array.examples() != arrays.front().examples()) {
      return BadInput(arrays.front().name(), " has ", Count(arrays.front().examples(), "example"),
                      ", but ", array.name(), " has ", array.examples());
    }
    shape = Shape(array.example_shape().begin(), array.example_shape().end());
    arrays.push_back(std::move(array));
  }
  return shapes;
}

absl::StatusOr<OpenedArrays> OpenAll(const ArrayPaths& paths, std::string_view config) {
  OpenedArrays opened;
  ASSIGN_OR_RETURN(const PlacedPaths inputs, PlaceByName(paths.inputs, config, /*inputs=*/true));
  ASSIGN_OR_RETURN(const PlacedPaths targets, PlaceByName(paths.targets, config, /*inputs=*/false));
  ASSIGN_OR_RETURN(const PlacedPaths weights,
                   PlaceByName(paths.sample_weights, config, /*inputs=*/false));
  ASSIGN_OR_RETURN(const auto input_shapes, OpenPlaced(inputs, "x", opened.arrays));
  for (const std::optional<Shape>& shape : input_shapes) {
    opened.shapes.inputs.push_back(shape.value_or(Shape{}));
  }
  ASSIGN_OR_RETURN(opened.shapes.targets, OpenPlaced(targets, "y", opened.arrays));
  ASSIGN_OR_RETURN(opened.shapes.sample_weights,
                   OpenPlaced(weights, "sample_weight", opened.arrays));
  return opened;
}

// As in Keras, they apply to the examples of one output, and not in validation.
absl::Status AddClassWeights(const Settings& settings, std::string_view config,
                             OpenedArrays& training, OpenedArrays& validation) {
  const std::vector<std::optional<Shape>>& targets = training.shapes.targets;
  if (targets.size() != 1 || targets[0].value_or(Shape{}).size() > 1) {
    return BadInput("--class-weight needs one output, whose targets give one class to an example");
  }
  if (settings.validation_split > 0) {
    ASSIGN_OR_RETURN(validation, OpenAll(settings.training, config));
  }
  ASSIGN_OR_RETURN(OpenedArrays again, OpenAll({.targets = settings.training.targets}, config));
  training.arrays.push_back(std::move(again.arrays.front()));
  training.shapes.sample_weights = {Shape{}};
  return absl::OkStatus();
}

absl::Status CheckAlike(const OpenedArrays& training, const OpenedArrays& validation) {
  const size_t feeds =
      training.shapes.inputs.size() +
      std::ranges::count_if(training.shapes.targets, &std::optional<Shape>::has_value);
  for (size_t i = 0; i < feeds; ++i) {
    const ArrayFile &array = validation.arrays[i], &like = training.arrays[i];
    if (std::ranges::equal(array.example_shape(), like.example_shape())) continue;
    return absl::UnimplementedError(absl::StrCat(
        "the examples in ", array.name(), " have the shape ", FormatTuple(array.example_shape()),
        ", and those in ", like.name(), " ", FormatTuple(like.example_shape()),
        "; the trainer needs one shape for training and validation"));
  }
  if (training.shapes.targets != validation.shapes.targets) {
    return BadInput("--y and --validation-y must be for the same outputs, and both named or not");
  }
  const auto &weights = training.shapes.sample_weights, &others = validation.shapes.sample_weights;
  if (weights.empty() || others.empty() || weights == others) return absl::OkStatus();
  return absl::UnimplementedError(
      "the trainer needs sample weights of one shape, and for the same outputs, in training and "
      "validation");
}

}  // namespace

absl::StatusOr<DataFiles> OpenDataFiles(const Settings& settings, std::string_view config) {
  ASSIGN_OR_RETURN(OpenedArrays training, OpenAll(settings.training, config));
  ASSIGN_OR_RETURN(OpenedArrays validation, OpenAll(settings.validation, config));
  if (!settings.class_weights.empty()) {
    RETURN_IF_ERROR(AddClassWeights(settings, config, training, validation));
  }
  if (!validation.arrays.empty()) RETURN_IF_ERROR(CheckAlike(training, validation));
  if (training.shapes.sample_weights.empty()) {
    training.shapes.sample_weights = validation.shapes.sample_weights;
  }
  return DataFiles{std::move(training.arrays), std::move(validation.arrays),
                   std::move(training.shapes)};
}

}  // namespace trainshed::trainer
