// The half of Algebra that moves elements.
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "worker/trainer/model/algebra.h"

namespace trainshed::trainer {
namespace {

// The view of all of a tensor as it is.
layer::Rearrange WholeView(const Shape& shape) {
  layer::Rearrange view{shape, std::vector<int64_t>(shape.size(), 1)};
  for (size_t i = shape.size(); i > 1; --i)
    view.strides[i - 2] = view.strides[i - 1] * shape[i - 1];
  return view;
}

std::vector<int> OrderEndingIn(const std::vector<int>& axes, int rank) {
  std::vector<int> order;
  for (int axis = 0; axis < rank; ++axis) {
    if (std::ranges::count(axes, axis) == 0) order.push_back(axis);
  }
  order.insert(order.end(), axes.begin(), axes.end());
  return order;
}

}  // namespace

TensorId Algebra::View(TensorId x, const layer::Rearrange& view, Shape shape) {
  // This also keeps the products below from overflowing.
  if (!call_.CheckSize(shape, /*frames=*/0)) return kAbsent;
  layer::Rearrange plain{.start = view.start};
  for (size_t i = 0; i < view.extents.size(); ++i) {
    if (view.extents[i] == 1) continue;
    plain.extents.push_back(view.extents[i]);
    plain.strides.push_back(view.strides[i]);
  }
  if (plain.extents.size() > kMaxRank) call_.Refuse("so many axes");
  if (ElementCount(shape) == ElementCount(ShapeOf(x)) &&
      plain.strides == WholeView(plain.extents).strides) {
    return Reshape(x, std::move(shape));
  }
  return call_.AddNode(plain, {x}, std::move(shape));
}

TensorId Algebra::Reshape(TensorId x, Shape shape) {
  int64_t left = ElementCount(ShapeOf(x));
  for (const int64_t size : shape) {
    if (size != -1) left = size > 0 && left % size == 0 ? left / size : 0;
  }
  const auto open = std::ranges::count(shape, -1);
  if (left == 0 || open > 1 || (open == 0 && left != 1)) {
    call_.Invalid(
        absl::StrCat("cannot turn ", FormatShape(ShapeOf(x)), " into ", FormatShape(shape)));
  }
  std::ranges::replace(shape, -1, left);
  if (call_.ok() && shape == ShapeOf(x)) return x;
  return call_.AddNode(layer::Reshape{}, {x}, std::move(shape));
}

TensorId Algebra::DropAxes(TensorId x, const std::vector<int>& axes) {
  Shape shape;
  for (int axis = 0; axis < RankOf(x); ++axis) {
    if (std::ranges::count(axes, axis) == 0) shape.push_back(ShapeOf(x)[axis]);
  }
  return Reshape(x, shape);
}

TensorId Algebra::Transpose(TensorId x, const std::vector<int>& order) {
  if (std::ssize(order) != RankOf(x)) call_.Invalid("does not name each axis once");
  if (!call_.ok()) return kAbsent;
  const layer::Rearrange whole = WholeView(ShapeOf(x));
  layer::Rearrange view;
  for (const int axis : order) {
    view.extents.push_back(whole.extents[axis]);
    view.strides.push_back(whole.strides[axis]);
  }
  return View(x, view, view.extents);
}

TensorId Algebra::MoveLast(TensorId x, const std::vector<int>& axes) {
  return Transpose(x, OrderEndingIn(axes, RankOf(x)));
}

TensorId Algebra::MoveBack(TensorId x, const std::vector<int>& axes) {
  if (!call_.ok()) return kAbsent;
  const std::vector<int> moved = OrderEndingIn(axes, RankOf(x));
  std::vector<int> order(moved.size());
  for (int i = 0; i < std::ssize(moved); ++i) order[moved[i]] = i;
  return Transpose(x, order);
}

TensorId Algebra::Slice(TensorId x, const std::vector<Run>& runs) {
  if (!call_.ok()) return kAbsent;
  layer::Rearrange view = WholeView(ShapeOf(x));
  for (size_t i = 0; i < runs.size(); ++i) {
    const Run& run = runs[i];
    const auto inside = [&](int64_t at) { return at >= 0 && at < view.extents[i]; };
    if (run.count < 1 || !inside(run.start) || !inside(run.start + (run.count - 1) * run.step)) {
      call_.Invalid(absl::StrCat("takes nothing, or too much, of ", FormatShape(ShapeOf(x))));
      return kAbsent;
    }
    view.start += run.start * view.strides[i];
    view.extents[i] = run.count;
    view.strides[i] *= run.step;
  }
  return View(x, view, view.extents);
}

TensorId Algebra::Slice(TensorId x, int axis, Run run) {
  if (!call_.ok()) return kAbsent;
  std::vector<Run> runs;
  for (const int64_t size : ShapeOf(x)) runs.push_back({.count = size});
  runs[axis] = run;
  return Slice(x, runs);
}

TensorId Algebra::Repeat(TensorId x, const Shape& times, bool each_element) {
  if (!call_.ok()) return kAbsent;
  const layer::Rearrange whole = WholeView(ShapeOf(x));
  Shape shape = whole.extents;
  layer::Rearrange view;
  for (size_t i = 0; i < shape.size(); ++i) {
    const int64_t before = each_element ? 1 : times[i], after = each_element ? times[i] : 1;
    view.extents.insert(view.extents.end(), {before, shape[i], after});
    view.strides.insert(view.strides.end(), {0, whole.strides[i], 0});
    shape[i] *= times[i];
  }
  return View(x, view, shape);
}

TensorId Algebra::Pad(TensorId x, const Shape& before, const Shape& after, float value) {
  if (!call_.ok()) return kAbsent;
  Shape shape = ShapeOf(x);
  for (size_t i = 0; i < shape.size(); ++i) {
    if (std::min(before[i], after[i]) < 0) call_.Invalid("has a negative padding");
    shape[i] += before[i] + after[i];
  }
  return call_.AddNode(layer::Pad{before, value}, {x}, shape);
}

TensorId Algebra::Concatenate(const std::vector<TensorId>& parts, int axis) {
  if (!call_.ok()) return kAbsent;
  Shape shape = ShapeOf(parts[0]);
  int64_t length = 0;
  for (const TensorId id : parts) {
    const Shape part = ShapeOf(id);
    if (part.size() == shape.size()) length += shape[axis] = part[axis];
    if (part != shape) {
      call_.Invalid(
          absl::StrCat("cannot join ", FormatShape(ShapeOf(parts[0])), " and ", FormatShape(part)));
    }
  }
  shape[axis] = length;
  return call_.AddNode(layer::Concatenate{axis}, parts, shape);
}

TensorId Algebra::Resize(TensorId x, int64_t height, int64_t width) {
  call_.Choice("data_format", {"channels_last"});
  call_.RefuseIfSet("pad_to_aspect_ratio");
  call_.Ignore({"fill_mode", "fill_value"});  // They are for that padding.
  const bool linear = call_.Choice("interpolation", {"bilinear", "nearest"}) == 0;
  if (call_.Flag("crop_to_aspect_ratio", false)) x = CropToAspect(x, height, width);
  const bool antialias = call_.Flag("antialias", false);
  if (!call_.ok()) return kAbsent;
  if (antialias && linear && (height < ShapeOf(x)[0] || width < ShapeOf(x)[1])) {
    call_.RefuseOption("antialias");
  }
  return Resample(x, height, width, linear);
}

TensorId Algebra::CropToAspect(TensorId x, int64_t height, int64_t width) {
  if (!call_.ok()) return kAbsent;
  const Shape shape = ShapeOf(x);
  const int64_t rows = std::clamp<int64_t>(shape[1] * height / width, 1, shape[0]);
  const int64_t columns = std::clamp<int64_t>(shape[0] * width / height, 1, shape[1]);
  return Slice(x, {{(shape[0] - rows) / 2, rows}, {(shape[1] - columns) / 2, columns}});
}

TensorId Algebra::Resample(TensorId x, int64_t height, int64_t width, bool linear) {
  if (!call_.ok()) return kAbsent;
  Shape shape = ShapeOf(x);
  if (std::max({height, width, shape[0], shape[1]}) > 1 << 20) call_.Refuse("so large an image");
  // The pass across is the slower, so it has the fewer rows.
  const int first = height < shape[0] ? 0 : 1;
  for (const int axis : {first, 1 - first}) {
    const int64_t size = axis == 0 ? height : width;
    if (std::exchange(shape[axis], size) != size) {
      x = call_.AddNode(layer::Resample{axis, linear}, {x}, shape);
    }
  }
  return x;
}

}  // namespace trainshed::trainer
