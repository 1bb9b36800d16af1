// The half of Algebra that computes. algebra_shapes.cc has the half that moves elements.
#include "worker/trainer/model/algebra.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"

namespace trainshed::trainer {
namespace {

bool AppendNumbers(Json json, size_t depth, Constant& constant) {
  if (depth == constant.shape.size()) {
    constexpr double kLargest = std::numeric_limits<float>::max();
    const double value = json.number().value_or(json.flag().value_or(false) ? 1 : 0);
    constant.values.push_back(static_cast<float>(std::clamp(value, -kLargest, kLargest)));
    return json.number() || json.flag();
  }
  const std::vector<Json> items = json.items();
  return std::ssize(items) == constant.shape[depth] && std::ranges::all_of(items, [&](Json item) {
           return AppendNumbers(item, depth + 1, constant);
         });
}

}  // namespace

std::optional<Constant> ConstantOf(Json json) {
  const std::string_view type = json["class_name"].text();
  if (type == "__numpy__" || type == "__tensor__") json = json["config"]["value"];
  Constant constant;
  for (std::vector<Json> items = json.items(); !items.empty(); items = items[0].items()) {
    if (constant.shape.size() > kMaxRank) return std::nullopt;
    constant.shape.push_back(std::ssize(items));
  }
  if (!AppendNumbers(json, 0, constant)) return std::nullopt;
  return constant;
}

std::vector<int> Algebra::Axes(std::string_view key, int rank, std::optional<int64_t> otherwise) {
  const Json option = call_.Get(key);
  std::vector<int> axes;
  for (const Json& item : option.is_list() ? option.items() : std::vector{option}) {
    const int64_t given = item.null() ? otherwise.value_or(0) : item.integer().value_or(0);
    const auto axis = static_cast<int>(given < 0 ? given + rank : given - 1);
    if (axis < 0 || axis >= rank || std::ranges::count(axes, axis) > 0) call_.RefuseOption(key);
    if (!call_.ok()) return {};
    axes.push_back(axis);
  }
  if (axes.empty()) call_.RefuseOption(key);
  return axes;
}

int Algebra::Axis(std::string_view key, int rank, std::optional<int64_t> otherwise) {
  const std::vector<int> axes = Axes(key, rank, otherwise);
  if (axes.size() == 1) return axes[0];
  call_.RefuseOption(key);
  return 0;
}

TensorId Algebra::Fill(float value, Shape shape) {
  return call_.AddNode(layer::Spread{.fill = value}, {}, std::move(shape));
}

TensorId Algebra::Of(const Constant& constant) {
  if (constant.values.size() == 1) return Fill(constant.values[0], constant.shape);
  std::vector<float>& pool = call_.graph().model.constants;
  const TensorId id =
      call_.AddNode(layer::Spread{.constant = std::ssize(pool)}, {}, constant.shape);
  if (call_.ok()) pool.insert(pool.end(), constant.values.begin(), constant.values.end());
  return id;
}

TensorId Algebra::OfVariable(VariableId id) {
  if (!call_.ok()) return kAbsent;
  return call_.AddNode(layer::Spread{.variable = id}, {}, call_.graph().model.variables[id].shape);
}

TensorId Algebra::Uniform(Shape shape, float low, float high, uint32_t stream) {
  return call_.AddNode(layer::Random{low, high, stream}, {}, std::move(shape));
}

TensorId Algebra::Map(MapFunction function, std::vector<TensorId> inputs) {
  Shape shape;
  for (const TensorId input : inputs) {
    Shape other = ShapeOf(input);
    if (other.size() > shape.size()) std::swap(shape, other);
    for (size_t back = 1; back <= other.size(); ++back) {
      int64_t& size = shape[shape.size() - back];
      const int64_t other_size = other[other.size() - back];
      if (size != other_size && std::min(size, other_size) != 1) {
        call_.Invalid(
            absl::StrCat("cannot broadcast ", FormatShape(shape), " and ", FormatShape(other)));
      }
      size = std::max(size, other_size);
    }
  }
  return call_.AddNode(layer::Elementwise{function}, std::move(inputs), shape);
}

TensorId Algebra::Add(TensorId a, TensorId b, float factor_of_b) {
  if (ShapeOf(a) == ShapeOf(b)) {
    return call_.AddNode(layer::Sum{{1, factor_of_b}}, {a, b}, ShapeOf(a));
  }
  if (factor_of_b == -1) return Map(MapFunction::kSubtract, {a, b});
  return Map(MapFunction::kAdd, {a, factor_of_b == 1 ? b : Affine(b, factor_of_b, 0)});
}

TensorId Algebra::Affine(TensorId x, float scale, float shift) {
  if (scale == 1 && shift == 0) return call_.AddNode(layer::Reshape{}, {x}, ShapeOf(x));
  return call_.AddNode(layer::Sum{{scale}, shift}, {x}, ShapeOf(x));
}

TensorId Algebra::Activate(TensorId x, Activation activation) {
  return call_.AddNode(layer::Activate{activation}, {x}, ShapeOf(x));
}

TensorId Algebra::Clip(TensorId x, float low, float high) {
  const TensorId capped = Map(MapFunction::kMinimum, {x, Fill(high)});
  return Map(MapFunction::kMaximum, {capped, Fill(low)});
}

TensorId Algebra::OneHot(TensorId x, int32_t classes) {
  if (classes > 1 << 20) call_.Refuse("so many classes");
  if (!call_.ok()) return kAbsent;
  Constant numbers{{classes}, std::vector<float>(classes)};
  std::iota(numbers.values.begin(), numbers.values.end(), 0.0f);
  Shape shape = ShapeOf(x);
  shape.push_back(1);
  const TensorId column = Reshape(Map(MapFunction::kTruncate, {x}), shape);
  return Map(MapFunction::kEqual, {column, Of(numbers)});
}

TensorId Algebra::Relu(TensorId x) {
  using enum ActivationKind;
  const float slope = call_.Float("negative_slope", 0), threshold = call_.Float("threshold", 0);
  const float ceiling = call_.Float("max_value", -1);
  if (slope < 0) call_.RefuseOption("negative_slope");
  if (threshold < 0) call_.RefuseOption("threshold");
  if (ceiling == 6 && slope == 0 && threshold == 0) return Activate(x, {kRelu6});
  TensorId y = kAbsent;
  if (threshold == 0) {
    y = Activate(x, {slope == 0 ? kRelu : kLeakyRelu, slope});
  } else {
    const TensorId above = Map(MapFunction::kLess, {Fill(threshold), x});
    y = Map(MapFunction::kSelect, {above, x, Affine(x, slope, -slope * threshold)});
  }
  return ceiling < 0 ? y : Map(MapFunction::kMinimum, {y, Fill(ceiling)});
}

TensorId Algebra::Fold(layer::Reduce reduce, TensorId x, const std::vector<int>& axes) {
  if (!call_.ok()) return kAbsent;
  Shape shape = ShapeOf(x);
  for (const int axis : axes) shape[axis] = 1;
  return call_.AddNode(reduce, {x}, shape);
}

TensorId Algebra::Fold(MapFunction fold, TensorId x, const std::vector<int>& axes) {
  return Fold(layer::Reduce{fold}, x, axes);
}

TensorId Algebra::Mean(TensorId x, const std::vector<int>& axes) {
  if (!call_.ok()) return kAbsent;
  int64_t terms = 1;
  for (const int axis : axes) terms *= ShapeOf(x)[axis];
  return Fold(layer::Reduce{.scale = 1 / static_cast<float>(terms)}, x, axes);
}

TensorId Algebra::MeanSquare(TensorId x, const std::vector<int>& axes) {
  return Mean(Multiply(x, x), axes);
}

TensorId Algebra::Softmax(TensorId x, const std::vector<int>& axes) {
  const TensorId moved = MoveLast(x, axes);
  if (!call_.ok()) return kAbsent;
  const Shape shape = ShapeOf(moved);
  Shape rows(shape.begin(), shape.end() - std::ssize(axes));
  rows.push_back(-1);
  const TensorId flat = Reshape(moved, rows);
  return MoveBack(Reshape(call_.AddNode(layer::Softmax{}, {flat}, ShapeOf(flat)), shape), axes);
}

TensorId Algebra::LogSoftmax(TensorId x, int axis) {
  const TensorId fixed = call_.AddNode(layer::Detach{}, {x}, ShapeOf(x));
  const TensorId lowered = Add(x, Fold(MapFunction::kMaximum, fixed, {axis}), -1);
  const TensorId total =
      Fold(MapFunction::kAdd, Activate(lowered, {ActivationKind::kExponential}), {axis});
  return Add(lowered, Map(MapFunction::kLog, {total}), -1);
}

TensorId Algebra::UnitNorm(TensorId x, const std::vector<int>& axes, float epsilon) {
  const TensorId squares = Fold(MapFunction::kAdd, Multiply(x, x), axes);
  const float least = std::max(epsilon * epsilon, std::numeric_limits<float>::min());
  return Divide(x, Sqrt(Map(MapFunction::kMaximum, {squares, Fill(least)})));
}

TensorId Algebra::Contract(TensorId a, std::string_view of_a, TensorId b, std::string_view of_b,
                           std::string_view of_result) {
  const auto count = [](std::string_view text, char c) { return std::ranges::count(text, c); };
  bool plain = std::ssize(of_a) == RankOf(a) && std::ssize(of_b) == RankOf(b);
  std::string shared, rows, depth, columns;
  for (const char c : of_a) (!count(of_b, c) ? rows : count(of_result, c) ? shared : depth) += c;
  for (const char c : of_b) {
    if (!count(of_a, c)) columns += c;
    plain = plain && count(of_b, c) == 1 && count(of_a, c) <= 1 &&
            (!count(of_a, c) || ShapeOf(a)[of_a.find(c)] == ShapeOf(b)[of_b.find(c)]);
  }
  const std::string made = shared + rows + columns;
  plain &= std::ranges::is_permutation(made, of_result) &&
           std::ranges::all_of(made, [&](char c) { return count(made, c) == 1; });
  if (!plain) {
    call_.Refuse(absl::StrCat("such a product of ", FormatShape(ShapeOf(a)), " and ",
                              FormatShape(ShapeOf(b))));
  }
  if (!call_.ok()) return kAbsent;

  const auto sizes = [&](std::string_view letters) {
    Shape shape;
    for (const char c : letters) {
      shape.push_back(count(of_a, c) ? ShapeOf(a)[of_a.find(c)] : ShapeOf(b)[of_b.find(c)]);
    }
    return shape;
  };
  const auto arrange = [this](TensorId x, std::string_view from, std::string_view to) {
    std::vector<int> order;
    for (const char c : to) order.push_back(static_cast<int>(from.find(c)));
    return Transpose(x, order);
  };
  const int64_t batches = ElementCount(sizes(shared)), k = ElementCount(sizes(depth));
  const int64_t m = ElementCount(sizes(rows)), n = ElementCount(sizes(columns));
  const TensorId left = Reshape(arrange(a, of_a, shared + rows + depth), {batches, m, k});
  const TensorId right = Reshape(arrange(b, of_b, shared + depth + columns), {batches, k, n});
  const TensorId product = call_.AddNode(layer::MatrixProduct{}, {left, right}, {batches, m, n});
  return arrange(Reshape(product, sizes(made)), made, of_result);
}

}  // namespace trainshed::trainer
