// A Model while its layers are being read.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/trainer/model/model.h"
#include "worker/trainer/model/options.h"

namespace trainshed::trainer {

// A tensor with the mask that Keras attaches to it, whose shape is the tensor's less its last axis.
struct Value {
  TensorId tensor = kAbsent;
  TensorId mask = kAbsent;
};

// What a layer is called with in one position, or under one keyword.
struct Argument {
  Json json;                   // Null if it was not given, or is None.
  std::vector<Value> tensors;  // Those in it, flattened as Keras does.

  // Its first tensor, or an absent one.
  Value value() const { return tensors.empty() ? Value{} : tensors[0]; }
};

struct Arguments {
  std::vector<Argument> positional;
  std::map<std::string_view, Argument> keywords;
};

// Where a layer's variables are in the file.
struct Place {
  std::string path;
  std::vector<int> order;  // Sorts as Keras lists variables.

  Place Child(std::string_view name, int position) const;
};

struct Graph {
  Model model;
  std::map<std::string, VariableId> variables_by_path;
  std::map<std::vector<int>, VariableId> variables_in_order;
  // For each later listing of a shared layer, by its path: the first, which has the variables.
  std::map<std::string, Place> first_listings;
  std::set<TensorId> unmasked;  // See LayerCall::DropMask.
  // Keras takes the masks off these only while it evaluates, so no later layer may read them.
  std::set<TensorId> unmasked_in_evaluation;
  uint32_t streams = 0;
  int64_t calls = 0;
  double elements = 0;  // Of one example's tensors, and of the variables.
};

// One call of one layer: its options, and the means to add what it does to the graph. Problems go
// to the options; nothing is added after one, and what is returned is then kAbsent.
class LayerCall : public Options {
 public:
  // Reads the options that every layer has. `inputs` are the tensors of the first argument, with
  // the masks that the argument "mask" gave them.
  LayerCall(Graph& graph, Json layer, const Place& place, std::vector<Value> inputs,
            Arguments arguments = {});

  Graph& graph() const { return graph_; }
  const Place& place() const { return place_; }
  bool trainable() const { return trainable_; }
  bool ok() const { return status().ok(); }

  // There is at least one input.
  const std::vector<Value>& inputs() const { return inputs_; }
  Value input() const { return inputs_[0]; }
  Tensor TensorOf(TensorId id) const { return id == kAbsent ? Tensor{} : graph_.model.tensors[id]; }
  Shape input_shape() const { return TensorOf(input().tensor).shape; }
  // Whether all is well so far, and there is one input with from `least` to `most` dimensions.
  bool ExpectRank(int least, int most);

  // The argument with this keyword, or else in this position, where the first is 0. Marks it as
  // read: FinishCall refuses any other, unless it is None, "mask", "training" or the first.
  Argument ArgumentOf(std::string_view keyword, int position = -1);
  // The same for a mask, which is made to hold only 0 and 1. Its shape is for the caller to check.
  TensorId MaskArgument(std::string_view keyword, int position = -1);

  // Hands the tensor to all later calls without its mask, unless they are given one as an argument.
  void DropMask(TensorId id) { graph_.unmasked.insert(id); }

  // For a reader to return, if the layer has several outputs.
  Value SetOutputs(std::vector<Value> outputs);
  // Applies the activity regularizer, and refuses what was not read. Returns all the outputs, given
  // the one that the reader returned.
  absl::StatusOr<std::vector<Value>> FinishCall(Value output);

  // Refuses a shape too large to index. Its sizes must be positive. With 0 frames it is only
  // checked, and not counted towards the model's size.
  bool CheckSize(const Shape& shape, int64_t frames = 1);

  // The layer's next variable in the order of Keras's `weights`, which a shared layer's calls have
  // in common. `group` is the path below the layer's own, as in "cell/", and each group numbers its
  // variables from 0. The regularizer of "bias" or "depthwise_kernel" is the option
  // "bias_regularizer" or "depthwise_regularizer".
  VariableId AddVariable(std::string_view name, Shape shape, bool learned = true,
                         std::string_view group = "");

  // Returns the output, which has as many frames as the first input unless `frames` says so.
  // A kind of node that has weights lists them in a method `variables()`.
  TensorId AddNode(Layer layer, std::vector<TensorId> inputs, Shape shape, TensorId mask = kAbsent,
                   int64_t frames = 0);

  // Applies the option "activation", which may also be softmax, log_softmax or a layer.
  TensorId AddActivation(TensorId x);
  // A mask of `shape` that is set where `x` differs from `value`.
  TensorId AddMask(TensorId x, Shape shape, float value);

  // The first of `count` new streams of random numbers.
  uint32_t TakeStreams(uint32_t count);

 private:
  // The factors l1 and l2 of a regularizer.
  std::pair<float, float> RegularizerOf(std::string_view key);

  Graph& graph_;
  const Place place_;
  const std::vector<Value> inputs_;
  const Arguments arguments_;
  std::set<const Argument*> read_arguments_;
  std::vector<Value> outputs_;
  bool trainable_ = true;
  bool bfloat16_ = false;
  int variable_count_ = 0;
  std::map<std::string, int> group_sizes_;
};

constexpr int kMaxRank = 8;

// Whether it is something like `x != 0`, which a Functional model lists among its layers.
bool IsOperation(Json layer);

bool IsTensor(Json value);

// Null for an input. It is valid until a node is added.
const Node* ProducerOf(const Model& model, TensorId tensor);

// Whether a node's backward pass reaches one of its inputs.
bool PassesGradient(const Layer& layer, size_t input);

// The weights that a node computes with. Some may be kAbsent.
std::vector<VariableId> VariablesOf(const Layer& layer);

}  // namespace trainshed::trainer
