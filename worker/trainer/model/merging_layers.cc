// Layers that make one tensor of several.
#include <algorithm>
#include <string>
#include <utility>

#include "worker/trainer/model/algebra.h"
#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

std::vector<TensorId> Each(const LayerCall& call, TensorId Value::* member) {
  std::vector<TensorId> ids;
  for (const Value& input : call.inputs()) ids.push_back(input.*member);
  return ids;
}

// A row is masked only if it is in every input.
TensorId UniteMasks(LayerCall& call) {
  const std::vector<TensorId> masks = Each(call, &Value::mask);
  if (std::ranges::count(masks, kAbsent) > 0) return kAbsent;
  TensorId united = masks[0];
  for (const TensorId mask : masks) {
    if (mask != united) united = Algebra(call).Map(MapFunction::kMaximum, {united, mask});
  }
  return united;
}

// Refuses masks that do not have one shape with their inputs' rows.
void ExpectMasksOfOneRank(LayerCall& call) {
  size_t rank = 0;
  for (const Value& input : call.inputs()) {
    rank = std::max(rank, call.TensorOf(input.tensor).shape.size());
  }
  for (const Value& input : call.inputs()) {
    if (input.mask != kAbsent && call.TensorOf(input.tensor).shape.size() != rank) {
      call.Refuse("a mask on an input with fewer axes than another");
    }
  }
}

// The mask with a last axis, so that it broadcasts over its tensor.
TensorId MaskOfElements(LayerCall& call, TensorId mask) {
  Shape shape = call.TensorOf(mask).shape;
  shape.push_back(1);
  return Algebra(call).Reshape(mask, shape);
}

Value AddSum(LayerCall& call, std::vector<float> factors) {
  if (factors.size() != call.inputs().size()) call.Invalid("has the wrong number of inputs");
  ExpectMasksOfOneRank(call);
  if (!call.ok()) return {};
  Algebra algebra(call);
  const TensorId mask = UniteMasks(call);
  const std::vector<TensorId> terms = Each(call, &Value::tensor);
  const Shape shape = call.input_shape();
  if (std::ranges::all_of(terms, [&](TensorId id) { return algebra.ShapeOf(id) == shape; })) {
    return {call.AddNode(layer::Sum{std::move(factors)}, terms, shape), mask};
  }
  TensorId sum = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    sum = algebra.Add(sum, terms[i], factors[i] / factors[0]);
  }
  return {factors[0] == 1 ? sum : algebra.Affine(sum, factors[0], 0), mask};
}

Value ReadAdd(LayerCall& call) { return AddSum(call, std::vector<float>(call.inputs().size(), 1)); }

Value ReadAverage(LayerCall& call) {
  const size_t count = call.inputs().size();
  return AddSum(call, std::vector<float>(count, 1 / static_cast<float>(count)));
}

// A masked row counts as ones, and a row that is masked in every input gives zeros.
Value ReadMultiply(LayerCall& call) {
  ExpectMasksOfOneRank(call);
  Algebra algebra(call);
  const auto unless_masked = [&](TensorId x, TensorId mask, float otherwise) {
    if (mask == kAbsent) return x;
    return algebra.Map(MapFunction::kSelect,
                       {MaskOfElements(call, mask), x, algebra.Fill(otherwise)});
  };
  TensorId product = kAbsent;
  for (const Value& input : call.inputs()) {
    const TensorId factor = unless_masked(input.tensor, input.mask, 1);
    product = product == kAbsent ? factor : algebra.Multiply(product, factor);
  }
  const TensorId mask = UniteMasks(call);
  return {unless_masked(product, mask, 0), mask};
}

// A masked row gives way to the other input's.
template <MapFunction kFunction>
Value ReadExtreme(LayerCall& call) {
  ExpectMasksOfOneRank(call);
  Algebra algebra(call);
  const auto choose = [&](Value value, TensorId other) {
    if (value.mask == kAbsent) return value.tensor;
    return algebra.Map(MapFunction::kSelect,
                       {MaskOfElements(call, value.mask), value.tensor, other});
  };
  Value result = call.input();
  for (const Value& input : std::span(call.inputs()).subspan(1)) {
    const TensorId next = choose(input, result.tensor);
    result.tensor = algebra.Map(kFunction, {choose(result, next), next});
    result.mask = result.mask == kAbsent || input.mask == kAbsent
                      ? kAbsent
                      : algebra.Map(MapFunction::kMaximum, {result.mask, input.mask});
  }
  return result;
}

Value ReadConcatenate(LayerCall& call) {
  Algebra algebra(call);
  const int rank = algebra.RankOf(call.input().tensor);
  const int axis = algebra.Axis("axis", rank, -1);
  const TensorId joined = algebra.Concatenate(Each(call, &Value::tensor), axis);
  std::vector<TensorId> masks = Each(call, &Value::mask);
  if (!call.ok() || std::ranges::count(masks, kAbsent) == std::ssize(masks)) return {joined};
  for (size_t i = 0; i < masks.size(); ++i) {
    Shape rows = algebra.ShapeOf(call.inputs()[i].tensor);
    rows.pop_back();
    if (masks[i] != kAbsent) continue;
    masks[i] = algebra.Fill(1, rows);
    if (axis == rank - 1) return {joined, masks[i]};
  }
  return {joined, axis == rank - 1 ? UniteMasks(call) : algebra.Concatenate(masks, axis)};
}

Value ReadDot(LayerCall& call) {
  if (call.inputs().size() != 2) call.Invalid("has the wrong number of inputs");
  const std::vector<int64_t> given = call.Integers("axes");
  if (given.empty() || given.size() > 2) call.RefuseOption("axes");
  const bool normalize = call.Flag("normalize", false);
  if (!call.ok()) return {};
  Algebra algebra(call);
  std::vector<TensorId> operands = Each(call, &Value::tensor);
  std::string letters[2] = {"abcdefgh", "ABCDEFGH"}, result;
  for (const int i : {0, 1}) {
    const int rank = algebra.RankOf(operands[i]);
    const int64_t named = i == 0 ? given.front() : given.back();
    const auto axis = static_cast<int>(named < 0 ? named + rank : named - 1);
    if (axis < 0 || axis >= rank) call.RefuseOption("axes");
    if (!call.ok()) return {};
    if (normalize) operands[i] = algebra.UnitNorm(operands[i], {axis}, 1e-7f);
    letters[i].resize(rank);
    result += std::string(letters[i]).erase(axis, 1);
    letters[i][axis] = '*';
  }
  const TensorId product =
      algebra.Contract(operands[0], letters[0], operands[1], letters[1], result);
  return {result.empty() ? algebra.Reshape(product, {1}) : product};
}

constexpr LayerReader kMergingReaders[] = {
    {"Add", ReadAdd},
    {"Average", ReadAverage},
    {"Concatenate", ReadConcatenate},
    {"Dot", ReadDot},
    {"Maximum", ReadExtreme<MapFunction::kMaximum>},
    {"Minimum", ReadExtreme<MapFunction::kMinimum>},
    {"Multiply", ReadMultiply},
    {"Subtract", [](LayerCall& call) { return AddSum(call, {1, -1}); }},
};

}  // namespace

std::span<const LayerReader> MergingLayers() { return kMergingReaders; }

}  // namespace trainshed::trainer
