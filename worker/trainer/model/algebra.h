// Adds array arithmetic to a graph, for the layers and operations that are made of it.
//
// Shapes and axes are those of one frame, so they leave out the batch. As with LayerCall, nothing
// is added after a problem, and kAbsent is then returned and accepted.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "worker/trainer/model/graph.h"

namespace trainshed::trainer {

// A number, a list of lists of them, or a serialized NumPy array or tensor.
struct Constant {
  Shape shape;
  std::vector<float> values;
};
std::optional<Constant> ConstantOf(Json json);

// Elements `start`, `start + step` and so on of an axis.
struct Run {
  int64_t start = 0, count = 0, step = 1;
};

class Algebra {
 public:
  explicit Algebra(LayerCall& call) : call_(call) {}

  Shape ShapeOf(TensorId x) const { return call_.TensorOf(x).shape; }
  int RankOf(TensorId x) const { return static_cast<int>(ShapeOf(x).size()); }

  // The axes that an option names, as one or a list, in Keras's numbering for a tensor of `rank`.
  // It refuses the batch axis. There is none only after a problem.
  std::vector<int> Axes(std::string_view key, int rank, std::optional<int64_t> otherwise = {});
  // The same for exactly one. It is 0 after a problem.
  int Axis(std::string_view key, int rank, std::optional<int64_t> otherwise = {});

  TensorId Fill(float value, Shape shape = {});
  TensorId Of(const Constant& constant);
  TensorId OfVariable(VariableId id);
  TensorId Uniform(Shape shape, float low, float high, uint32_t stream);

  // The inputs are broadcast from their last axes.
  TensorId Map(MapFunction function, std::vector<TensorId> inputs);
  TensorId Add(TensorId a, TensorId b, float factor_of_b = 1);
  TensorId Multiply(TensorId a, TensorId b) { return Map(MapFunction::kMultiply, {a, b}); }
  TensorId Divide(TensorId a, TensorId b) { return Map(MapFunction::kDivide, {a, b}); }
  TensorId Affine(TensorId x, float scale, float shift);
  TensorId Activate(TensorId x, Activation activation);
  TensorId Sqrt(TensorId x) { return Map(MapFunction::kSqrt, {x}); }
  TensorId Clip(TensorId x, float low, float high);
  // 1 where it is not 0.
  TensorId Truth(TensorId x) { return call_.AddMask(x, ShapeOf(x), 0); }
  // Adds a last axis, which is all zeros for a number that is no class.
  TensorId OneHot(TensorId x, int32_t classes);
  // With the options of Keras's ReLU.
  TensorId Relu(TensorId x);

  // These keep the axes, with a size of 1.
  TensorId Fold(MapFunction fold, TensorId x, const std::vector<int>& axes);
  TensorId Mean(TensorId x, const std::vector<int>& axes);
  TensorId MeanSquare(TensorId x, const std::vector<int>& axes);

  TensorId Softmax(TensorId x, const std::vector<int>& axes);
  TensorId LogSoftmax(TensorId x, int axis);
  // Divides by the Euclidean norm, or by `epsilon` if that is more.
  TensorId UnitNorm(TensorId x, const std::vector<int>& axes, float epsilon);
  // Like einsum, with a letter for each axis. Each letter must be in at least two of the three.
  TensorId Contract(TensorId a, std::string_view of_a, TensorId b, std::string_view of_b,
                    std::string_view of_result);

  // One size may be -1.
  TensorId Reshape(TensorId x, Shape shape);
  TensorId DropAxes(TensorId x, const std::vector<int>& axes);
  TensorId Transpose(TensorId x, const std::vector<int>& order);
  // Moves the axes to the end, and back from there.
  TensorId MoveLast(TensorId x, const std::vector<int>& axes);
  TensorId MoveBack(TensorId x, const std::vector<int>& axes);
  // With a run for each axis.
  TensorId Slice(TensorId x, const std::vector<Run>& runs);
  TensorId Slice(TensorId x, int axis, Run run);
  // Repeats each element along each axis, or else the whole axis.
  TensorId Repeat(TensorId x, const Shape& times, bool each_element);
  TensorId Pad(TensorId x, const Shape& before, const Shape& after, float value = 0);
  TensorId Concatenate(const std::vector<TensorId>& parts, int axis);
  // Of an image, with the options that Keras's resizing has but for the size.
  TensorId Resize(TensorId x, int64_t height, int64_t width);
  // The largest part from the middle of an image that has the given proportions.
  TensorId CropToAspect(TensorId x, int64_t height, int64_t width);
  TensorId Resample(TensorId x, int64_t height, int64_t width, bool linear);

 private:
  TensorId Fold(layer::Reduce reduce, TensorId x, const std::vector<int>& axes);
  TensorId View(TensorId x, const layer::Rearrange& view, Shape shape);

  LayerCall& call_;
};

}  // namespace trainshed::trainer
