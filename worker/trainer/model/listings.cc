#include "worker/trainer/model/listings.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace trainshed::trainer {
namespace {

struct Listing {
  Json layer;
  Place place;
  std::string model;  // The path of the nearest model that holds it.
};

// In the order in which Keras writes both the config and the weights.
void ListLayers(Json parent, const Place& place, const std::string& model,
                std::vector<Listing>& listings) {
  if (place.order.size() > 32 || listings.size() > 100'000) return;  // The reader refuses these.
  const auto list = [&](Json layer, const Place& at, const std::string& holder) {
    if (layer.null() || IsOperation(layer) || layer["class_name"].text() == "InputLayer") return;
    listings.push_back({layer, at, holder});
    ListLayers(layer, at, holder, listings);
  };
  const Json config = parent["config"];
  const std::vector<Json> layers = config["layers"].items();
  const std::vector<Place> places = PlacesOf(place, layers);
  for (size_t i = 0; i < layers.size(); ++i) list(layers[i], places[i], place.path);
  // A Bidirectional makes its own copy of the layer that it is given.
  if (config["backward_layer"].null()) list(config["layer"], place.Child("layer", 0), model);
  list(config["cell"], place.Child("cell", 0), model);
}

}  // namespace

// The file names each layer by its class, and numbers the second of a class and those after.
std::vector<Place> PlacesOf(const Place& model, const std::vector<Json>& layers) {
  std::vector<Place> places;
  std::map<std::string, int> seen;
  for (const Json& layer : layers) {
    std::string name = SnakeCase(layer["class_name"].text().substr(0, 100));
    if (name == "group_query_attention") name = "grouped_query_attention";  // Its class in Python.
    if (IsOperation(layer)) name = "operation";
    if (const int before = seen[name]++) absl::StrAppend(&name, "_", before);
    places.push_back(model.Child("layers/" + name, static_cast<int>(places.size())));
  }
  return places;
}

// Keras gives every later listing a "shared_object_id". The first has it only if the second is
// inside the same model, and must otherwise be recognized by its class and name.
absl::StatusOr<std::map<std::string, Place>> FindFirstListings(Json model) {
  std::vector<Listing> listings;
  ListLayers(model, {}, "", listings);
  std::map<double, std::vector<const Listing*>> by_id;
  std::map<std::pair<std::string_view, std::string_view>, std::vector<const Listing*>> unmarked;
  const auto namesakes = [&](const Listing& listing) -> std::vector<const Listing*>& {
    return unmarked[{listing.layer["class_name"].text(), listing.layer["config"]["name"].text()}];
  };
  for (const Listing& listing : listings) {
    const std::optional<double> id = listing.layer["shared_object_id"].number();
    (id ? by_id[*id] : namesakes(listing)).push_back(&listing);
  }

  std::map<std::string, Place> firsts;
  for (const auto& [id, marked] : by_id) {
    const Listing* first = marked[0];
    const std::vector<const Listing*>& others = namesakes(*first);
    const auto earlier = std::ranges::lower_bound(others, first) - others.begin();
    const bool may_be_first =
        marked.size() > 1 &&
        (first->model.empty() || marked[1]->place.path.starts_with(first->model + "/"));
    if (earlier > (may_be_first ? 0 : 1)) {
      return absl::UnimplementedError(absl::StrCat(
          "the built-in trainer does not support sharing the layer '",
          Printable(first->layer["config"]["name"].text(), 80), "' while another has its name"));
    }
    if (earlier == 1) first = others[0];
    for (const Listing* listing : marked) firsts[listing->place.path] = first->place;
  }
  return firsts;
}

}  // namespace trainshed::trainer
