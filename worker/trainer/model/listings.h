// Where the weights file keeps each layer that a config lists.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/trainer/model/graph.h"

namespace trainshed::trainer {

// The places of a model's layers, as if none were shared.
std::vector<Place> PlacesOf(const Place& model, const std::vector<Json>& layers);

// A layer that several models or wrappers share is listed by each, and saved only under the first.
// Returns that first place for the path of each later listing.
absl::StatusOr<std::map<std::string, Place>> FindFirstListings(Json model);

}  // namespace trainshed::trainer
