// One step of a model's graph.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "worker/trainer/model/array_nodes.h"     // IWYU pragma: export
#include "worker/trainer/model/product_nodes.h"   // IWYU pragma: export
#include "worker/trainer/model/sequence_nodes.h"  // IWYU pragma: export
#include "worker/trainer/model/tensor.h"          // IWYU pragma: export

namespace trainshed::trainer {

#define TRAINSHED_FOR_EACH_NODE(X) \
  TRAINSHED_PRODUCT_NODES(X) TRAINSHED_ARRAY_NODES(X) TRAINSHED_SEQUENCE_NODES(X)

// Drops its first argument, which only stands before the macro's first comma.
template <typename Dropped, typename... Kinds>
using VariantOfRest = std::variant<Kinds...>;
#define TRAINSHED_NODE_KIND(Name) , layer::Name
using Layer = VariantOfRest<void TRAINSHED_FOR_EACH_NODE(TRAINSHED_NODE_KIND)>;
#undef TRAINSHED_NODE_KIND

struct Node {
  std::string name;  // Of the Keras layer that it came from.
  Layer layer;
  std::vector<TensorId> inputs;
  TensorId mask = kAbsent;  // Only if the layer heeds it.
  TensorId output = kAbsent;
  bool bfloat16 = false;  // The layer's policy is mixed_bfloat16.
};

}  // namespace trainshed::trainer
