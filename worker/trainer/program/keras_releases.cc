#include "worker/trainer/program/keras_releases.h"

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "nlohmann/json.hpp"

namespace trainshed::trainer {
namespace {

// `fault` says what the releases before 3.`minor` do.
absl::Status NeedRelease(const KerasFile& file, int minor, std::string_view fault) {
  const auto metadata = nlohmann::json::parse(file.metadata(), nullptr, /*allow_exceptions=*/false);
  const auto entry = metadata.find("keras_version");
  if (entry == metadata.end() || !entry->is_string()) return absl::OkStatus();
  const auto version = entry->get<std::string>();
  const std::vector<std::string_view> parts = absl::StrSplit(version, absl::MaxSplits('.', 2));
  std::pair<int, int> release;
  if (parts.size() < 2 || !absl::SimpleAtoi(parts[0], &release.first) ||
      !absl::SimpleAtoi(parts[1], &release.second) || release >= std::pair(3, minor)) {
    return absl::OkStatus();
  }
  return absl::UnimplementedError(absl::StrCat(
      file.name(), " was saved by Keras ", Printable(version, 40), ", which ", fault,
      "; build and compile the model with Keras 3.", minor,
      " or later, give it this file's weights with model.load_weights(), and save it again"));
}

}  // namespace

absl::Status CheckFileIsComplete(const KerasFile& file) {
  return NeedRelease(file, 4, "leaves options such as activity_regularizer out of its files");
}

absl::Status FollowKerasRelease(const KerasFile& file, Model& model) {
  const absl::Status masks = NeedRelease(file, 12, "masks a metric only where it has weights");
  for (Measure& metric : model.metrics) {
    if (masks.ok() || metric.mask == kAbsent) continue;
    // The trainer gives ones to data without weights, and so cannot tell the two apart.
    if (metric.weights != kAbsent) RETURN_IF_ERROR(masks);
    metric.mask = kAbsent;
  }
  if (!model.activity_penalties.empty()) {
    RETURN_IF_ERROR(
        NeedRelease(file, 14, "does not divide an activity regularizer by the batch size"));
  }
  if (model.losses.size() == 1) return absl::OkStatus();
  return NeedRelease(file, 7, "reports the losses of several outputs in another way");
}

}  // namespace trainshed::trainer
