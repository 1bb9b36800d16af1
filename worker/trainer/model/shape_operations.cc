// The operations of keras.ops that move elements. Each must leave the batch axis as it is.
#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "worker/trainer/model/algebra.h"
#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

// What the readers of an operation with one input share.
struct Moved : Algebra {
  explicit Moved(LayerCall& call)
      : Algebra(call), x(call.input().tensor), shape(call.input_shape()), rank(RankOf(x)) {
    call.ExpectRank(0, kMaxRank);
  }

  std::vector<int> AllAxes() const {
    std::vector<int> axes(rank);
    std::iota(axes.begin(), axes.end(), 0);
    return axes;
  }

  const TensorId x;
  const Shape shape;
  const int rank;
};

// Python's slice of an axis.
Run RunOf(std::optional<int64_t> start, std::optional<int64_t> stop, int64_t step, int64_t size) {
  if (step == 0) return {};
  const int64_t least = step < 0 ? -1 : 0, most = size + least;
  const auto settle = [&](int64_t at) { return std::clamp(at < 0 ? at + size : at, least, most); };
  const int64_t first = start ? settle(*start) : (step < 0 ? most : least);
  const int64_t end = stop ? settle(*stop) : (step < 0 ? least : most);
  return {first, (end - first + step + (step < 0 ? 1 : -1)) / step, step};
}

Value ReadReshapeOperation(LayerCall& call) {
  Moved in(call);
  Shape shape = call.Integers("newshape");
  // The batch keeps its size if that is left open, or is the one that the input declares.
  const std::vector<Json> declared = call.ArgumentOf("x", 0).json["config"]["shape"].items();
  double rest = 1;
  for (size_t i = 1; i < shape.size(); ++i) rest *= static_cast<double>(shape[i]);
  const bool open =
      !shape.empty() && shape[0] == -1 && rest == static_cast<double>(ElementCount(in.shape));
  if (!open && (shape.empty() || declared.empty() || declared[0].integer() != shape[0])) {
    call.RefuseOption("newshape");
    return {};
  }
  shape.erase(shape.begin());
  return {in.Reshape(in.x, shape)};
}

Value ReadExpandDims(LayerCall& call) {
  Moved in(call);
  const auto added = static_cast<int>(std::min<size_t>(call.Integers("axis").size(), kMaxRank));
  std::vector<int> axes = in.Axes("axis", in.rank + added);
  if (!call.ok() || std::ssize(axes) != added) return call.RefuseOption("axis"), Value{};
  std::ranges::sort(axes);
  Shape shape = in.shape;
  for (const int axis : axes) shape.insert(shape.begin() + axis, 1);
  return {in.Reshape(in.x, shape)};
}

Value ReadSqueeze(LayerCall& call) {
  Moved in(call);
  if (!call.Get("axis").null()) return {in.DropAxes(in.x, in.Axes("axis", in.rank))};
  Shape shape = in.shape;
  std::erase(shape, 1);
  return {in.Reshape(in.x, shape)};
}

Value ReadTranspose(LayerCall& call) {
  Moved in(call);
  std::vector<int> order;
  for (const int64_t axis : call.Integers("axes")) {
    order.push_back(static_cast<int>(axis < 0 ? axis + in.rank : axis - 1));
  }
  if (order.empty() || order[0] != -1 ||
      !std::ranges::is_permutation(std::span(order).subspan(1), in.AllAxes())) {
    call.RefuseOption("axes");
    return {};
  }
  order.erase(order.begin());
  return {in.Transpose(in.x, order)};
}

Value ReadSwapaxes(LayerCall& call) {
  Moved in(call);
  const int first = in.Axis("axis1", in.rank), second = in.Axis("axis2", in.rank);
  if (!call.ok()) return {};
  std::vector<int> order = in.AllAxes();
  std::swap(order[first], order[second]);
  return {in.Transpose(in.x, order)};
}

Value ReadMoveaxis(LayerCall& call) {
  Moved in(call);
  const std::vector<int> from = in.Axes("source", in.rank), to = in.Axes("destination", in.rank);
  if (from.size() != to.size()) call.RefuseOption("destination");
  return {in.MoveBack(in.MoveLast(in.x, from), to)};
}

Value ReadFlip(LayerCall& call) {
  Moved in(call);
  TensorId y = in.x;
  for (const int axis : in.Axes("axis", in.rank)) {
    y = in.Slice(y, axis, {in.shape[axis] - 1, in.shape[axis], -1});
  }
  return {y};
}

Value ReadGetItem(LayerCall& call) {
  Moved in(call);
  const Json key = call.ArgumentOf("key", 1).json;
  const std::vector<Json> parts = key.is_list() ? key.items() : std::vector{key};
  const auto is = [](Json part, std::string_view type) {
    return part["class_name"].text() == type;
  };
  const auto used = std::ranges::count_if(
      parts, [&](Json part) { return !part.null() && !is(part, "__ellipsis__"); });

  std::vector<Run> runs;
  Shape shape;
  int axis = -1;
  const auto keep = [&](Run run) { runs.push_back(run), shape.push_back(run.count); };
  const auto skip = [&](int64_t count) {
    for (; count > 0 && axis < in.rank; --count, ++axis) {
      if (axis >= 0) keep({.count = in.shape[axis]});
    }
  };
  for (const Json& part : parts) {
    const Json start = part["config"]["start"], stop = part["config"]["stop"];
    const Json step = part["config"]["step"];
    const bool slice =
        is(part, "__slice__") && std::ranges::all_of(std::array{start, stop, step}, [](Json bound) {
          return bound.null() || bound.integer();
        });
    const bool inside = axis >= 0 && axis < in.rank;
    if (is(part, "__ellipsis__")) {
      skip(in.rank + 1 - used);
    } else if (part.null() && axis >= 0) {
      shape.push_back(1);
    } else if (slice && axis < 0 && start.null() && stop.null() && step.null()) {
      skip(1);
    } else if (slice && inside) {
      keep(RunOf(start.integer(), stop.integer(), step.integer().value_or(1), in.shape[axis++]));
    } else if (const std::optional<int64_t> index = part.integer(); index && inside) {
      runs.push_back({*index < 0 ? *index + in.shape[axis] : *index, 1});
      ++axis;
    } else {
      call.Refuse(axis < 0 ? "indexing along the batch"
                           : absl::StrCat("the index ", part.Describe()));
    }
  }
  skip(kMaxRank + 1);
  return {in.Reshape(in.Slice(in.x, runs), shape)};
}

Value ReadTake(LayerCall& call) {
  Moved in(call);
  const int axis = in.Axis("axis", in.rank);
  const std::optional<Constant> indices = ConstantOf(call.ArgumentOf("indices", 1).json);
  if (!indices || indices->values.size() > 256) call.Refuse("indices other than a few constants");
  if (!indices || !call.ok()) return {};
  std::vector<TensorId> parts;
  parts.reserve(indices->values.size());
  for (const float value : indices->values) {
    const auto index = static_cast<int64_t>(std::clamp(value, -0x1p31f, 0x1p31f));
    parts.push_back(in.Slice(in.x, axis, {index < 0 ? index + in.shape[axis] : index, 1}));
  }
  Shape shape = in.shape;
  shape.insert(shape.erase(shape.begin() + axis), indices->shape.begin(), indices->shape.end());
  return {in.Reshape(in.Concatenate(parts, axis), shape)};
}

Value ReadSplit(LayerCall& call) {
  Moved in(call);
  const int axis = in.Axis("axis", in.rank);
  std::vector<int64_t> ends = call.Integers("indices_or_sections");
  if (!call.ok()) return {};
  const int64_t size = in.shape[axis];
  if (const std::optional<int64_t> sections = call.Get("indices_or_sections").integer()) {
    if (*sections < 1 || *sections > 1024 || size % *sections != 0) {
      return call.RefuseOption("indices_or_sections"), Value{};
    }
    ends.clear();
    for (int64_t i = 1; i < *sections; ++i) ends.push_back(i * size / *sections);
  }
  ends.push_back(size);
  std::vector<Value> parts;
  parts.reserve(ends.size());
  int64_t start = 0;
  for (const int64_t end : ends) {
    parts.push_back({in.Slice(in.x, axis, RunOf(std::exchange(start, end), end, 1, size))});
  }
  return call.SetOutputs(parts);
}

Value ReadUnstack(LayerCall& call) {
  Moved in(call);
  const int axis = in.Axis("axis", in.rank);
  call.Ignore({"num"});  // It can only repeat the axis's size.
  std::vector<Value> parts;
  for (int64_t i = 0; call.ok() && i < in.shape[axis]; ++i) {
    parts.push_back({in.DropAxes(in.Slice(in.x, axis, {i, 1}), {axis})});
  }
  return call.SetOutputs(parts);
}

template <bool kNewAxis>
Value ReadJoin(LayerCall& call) {
  Algebra algebra(call);
  const int rank = algebra.RankOf(call.input().tensor);
  const int axis = algebra.Axis("axis", rank + (kNewAxis ? 1 : 0));
  const Argument list = call.ArgumentOf(kNewAxis ? "x" : "xs", 0);
  if (list.tensors.empty() || list.json.items().size() != list.tensors.size()) {
    call.Refuse("a constant");
  }
  std::vector<TensorId> parts;
  for (const Value& part : list.tensors) {
    Shape shape = algebra.ShapeOf(part.tensor);
    if (kNewAxis && std::ssize(shape) == rank) shape.insert(shape.begin() + axis, 1);
    parts.push_back(algebra.Reshape(part.tensor, shape));
  }
  return {algebra.Concatenate(parts, axis)};
}

Value ReadPadOperation(LayerCall& call) {
  enum Mode { kConstant, kReflect, kSymmetric };
  Moved in(call);
  const int mode = call.Choice("mode", {"constant", "reflect", "symmetric"});
  const Json value = call.ArgumentOf("constant_values", 1).json;
  const Constant fill = ConstantOf(value).value_or(Constant{});
  if (!value.null() && fill.values.size() != 1) call.Refuse("constant_values other than a number");
  Shape before, after;
  for (const Json& pair : call.Get("pad_width").items()) {
    const std::vector<Json> ends = pair.items();
    before.push_back(ends.size() == 2 ? ends[0].integer().value_or(-1) : -1);
    after.push_back(ends.size() == 2 ? ends[1].integer().value_or(-1) : -1);
  }
  if (std::ssize(before) != in.rank + 1 || before[0] != 0 || after[0] != 0) {
    call.RefuseOption("pad_width");
  }
  if (!call.ok()) return {};
  before.erase(before.begin()), after.erase(after.begin());
  if (mode == kConstant) return {in.Pad(in.x, before, after, value.null() ? 0 : fill.values[0])};
  TensorId y = in.x;
  const int64_t edge = mode == kReflect ? 1 : 0;  // How much of it the mirror leaves out.
  for (int axis = 0; axis < in.rank; ++axis) {
    std::vector<TensorId> parts;
    if (before[axis] != 0) parts = {in.Slice(y, axis, {before[axis] - 1 + edge, before[axis], -1})};
    parts.push_back(y);
    if (after[axis] != 0) {
      parts.push_back(in.Slice(y, axis, {in.shape[axis] - 1 - edge, after[axis], -1}));
    }
    if (parts.size() > 1) y = in.Concatenate(parts, axis);
  }
  return {y};
}

Value ReadTile(LayerCall& call) {
  Moved in(call);
  Shape times = call.Integers("repeats");
  if (std::ssize(times) == in.rank + 1 && times[0] == 1) times.erase(times.begin());
  if (std::ssize(times) > in.rank) return call.RefuseOption("repeats"), Value{};
  times.insert(times.begin(), in.rank - times.size(), 1);
  return {in.Repeat(in.x, times, /*each_element=*/false)};
}

Value ReadRepeat(LayerCall& call) {
  Moved in(call);
  const int axis = in.Axis("axis", in.rank);
  const std::vector<int64_t> repeats = call.Integers("repeats");
  if (repeats.size() != 1) call.RefuseOption("repeats");
  if (!call.ok()) return {};
  Shape times(in.rank, 1);
  times[axis] = repeats[0];
  return {in.Repeat(in.x, times, /*each_element=*/true)};
}

// The shape names the batch's size, so this is only for a model that fixes it.
Value ReadBroadcastTo(LayerCall& call) {
  Moved in(call);
  const std::vector<Json> sizes = call.Get("shape").items();
  if (std::ssize(sizes) != in.rank + 1) return call.RefuseOption("shape"), Value{};
  Shape times(in.rank, 1);
  for (int i = 0; i < in.rank; ++i) {
    if (in.shape[i] == 1) times[i] = sizes[i + 1].integer().value_or(0);
    if (times[i] == 0) call.RefuseOption("shape");
  }
  return {in.Repeat(in.x, times, /*each_element=*/true)};
}

Value ReadOneHot(LayerCall& call) {
  Moved in(call);
  call.RefuseIfSet("sparse");
  const int axis = in.Axis("axis", in.rank + 1, -1);
  return {in.MoveBack(in.OneHot(in.x, call.Positive("num_classes")), {axis})};
}

Value ReadResizeOperation(LayerCall& call) {
  if (!call.ExpectRank(3, 3)) return {};
  const std::vector<int32_t> size = call.Positives("size", 2, 0);
  return {Algebra(call).Resize(call.input().tensor, size[0], size[1])};
}

constexpr LayerReader kShapeReaders[] = {
    {"BroadcastTo", ReadBroadcastTo},
    {"Concatenate", ReadJoin<false>},
    {"ExpandDims", ReadExpandDims},
    {"Flip", ReadFlip},
    {"GetItem", ReadGetItem},
    {"Moveaxis", ReadMoveaxis},
    {"OneHot", ReadOneHot},
    {"Pad", ReadPadOperation},
    {"Repeat", ReadRepeat},
    {"Reshape", ReadReshapeOperation},
    {"Resize", ReadResizeOperation},
    {"Split", ReadSplit},
    {"Squeeze", ReadSqueeze},
    {"Stack", ReadJoin<true>},
    {"Swapaxes", ReadSwapaxes},
    {"Take", ReadTake},
    {"Tile", ReadTile},
    {"Transpose", ReadTranspose},
    {"Unstack", ReadUnstack},
};

}  // namespace

std::span<const LayerReader> ShapeOperations() { return kShapeReaders; }

}  // namespace trainshed::trainer
