// Layers that make one tensor of several.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

std::vector<TensorId> Each(const LayerCall& call, TensorId Value::* member) {
  std::vector<TensorId> ids;
  for (const Value& input : call.inputs()) ids.push_back(input.*member);
  return ids;
}

// `merged` holds the masks of the inputs, added up or joined.
TensorId AddMergedMask(LayerCall& call, TensorId merged) {
  if (!call.ok()) return kAbsent;
  return call.AddMask(merged, call.TensorOf(merged).shape, 0);
}

// A row is masked only if it is in every input.
TensorId UniteMasks(LayerCall& call) {
  const std::vector<TensorId> masks = Each(call, &Value::mask);
  if (!call.ok() || std::ranges::count(masks, kAbsent) > 0) return kAbsent;
  if (std::ranges::count(masks, masks[0]) == std::ssize(masks)) return masks[0];
  const layer::Sum sum{std::vector<float>(masks.size(), 1)};
  return AddMergedMask(call, call.AddNode(sum, masks, call.TensorOf(masks[0]).shape));
}

bool ExpectEqualShapes(LayerCall& call) {
  for (const Value& input : call.inputs()) {
    if (call.TensorOf(input.tensor).shape != call.input_shape()) call.Refuse("broadcasting");
  }
  return call.ok();
}

Value AddSum(LayerCall& call, std::vector<float> factors) {
  if (factors.size() != call.inputs().size()) call.Invalid("has the wrong number of inputs");
  if (!ExpectEqualShapes(call)) return {};
  const TensorId mask = UniteMasks(call);
  return {
      call.AddNode(layer::Sum{std::move(factors)}, Each(call, &Value::tensor), call.input_shape()),
      mask};
}

bool HasMask(const LayerCall& call) {
  return std::ranges::count(Each(call, &Value::mask), kAbsent) < std::ssize(call.inputs());
}

Value ReadAdd(LayerCall& call) { return AddSum(call, std::vector<float>(call.inputs().size(), 1)); }

Value ReadAverage(LayerCall& call) {
  const size_t count = call.inputs().size();
  return AddSum(call, std::vector<float>(count, 1 / static_cast<float>(count)));
}

Value ReadMultiply(LayerCall& call) {
  if (HasMask(call)) call.Refuse("a mask");
  if (!ExpectEqualShapes(call)) return {};
  TensorId product = call.input().tensor;
  for (size_t i = 1; i < call.inputs().size(); ++i) {
    product =
        call.AddNode(layer::Multiply{}, {product, call.inputs()[i].tensor}, call.input_shape());
  }
  return {product};
}

Value ReadConcatenate(LayerCall& call) {
  Shape shape = call.input_shape();
  const int64_t rank = std::ssize(shape);
  const int64_t given = call.Get("axis").integer().value_or(0);
  const auto axis = static_cast<int>(given < 0 ? given + rank : given - 1);
  if (axis < 0 || axis >= rank) {
    call.RefuseOption("axis");
    return {};
  }
  int64_t length = 0;
  for (const Value& input : call.inputs()) {
    const Shape part = call.TensorOf(input.tensor).shape;
    if (std::ssize(part) == rank) length += shape[axis] = part[axis];
    if (part != shape) {
      call.Invalid(absl::StrCat("cannot join ", FormatShape(call.input_shape()), " and ",
                                FormatShape(part)));
    }
  }
  shape[axis] = length;

  TensorId mask = kAbsent;
  if (axis == rank - 1) {
    mask = UniteMasks(call);
  } else if (std::ranges::count(Each(call, &Value::mask), kAbsent) == 0) {
    mask = AddMergedMask(call, call.AddNode(layer::Concatenate{axis}, Each(call, &Value::mask),
                                            Shape(shape.begin(), shape.end() - 1)));
  } else if (HasMask(call)) {
    call.Refuse("a mask on only some of the inputs");
  }
  return {call.AddNode(layer::Concatenate{axis}, Each(call, &Value::tensor), shape), mask};
}

constexpr LayerReader kMergingReaders[] = {
    {"Add", ReadAdd},
    {"Average", ReadAverage},
    {"Concatenate", ReadConcatenate},
    {"Multiply", ReadMultiply},
    {"Subtract", [](LayerCall& call) { return AddSum(call, {1, -1}); }},
};

}  // namespace

std::span<const LayerReader> MergingLayers() { return kMergingReaders; }

}  // namespace trainshed::trainer
