// The operations of keras.ops, and Python's operators, that compute.
#include <algorithm>
#include <optional>
#include <string>
#include <variant>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "worker/trainer/model/algebra.h"
#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

using enum MapFunction;

std::optional<float> ScalarOf(const Argument& argument) {
  const std::optional<Constant> constant = ConstantOf(argument.json);
  if (!constant || !constant->shape.empty()) return std::nullopt;
  return constant->values[0];
}

// A tensor or a constant. NumPy's broadcasting must leave the batch axis to itself.
TensorId OperandOf(LayerCall& call, const Argument& argument) {
  const size_t rank = call.input_shape().size();
  if (IsTensor(argument.json)) {
    const TensorId id = argument.value().tensor;
    if (call.TensorOf(id).shape.size() != rank) call.Refuse("broadcasting along the batch");
    return id;
  }
  std::optional<Constant> constant = ConstantOf(argument.json);
  if (constant && constant->shape.size() == rank + 1 && constant->shape[0] == 1) {
    constant->shape.erase(constant->shape.begin());
  }
  if (constant && constant->shape.size() <= rank) return Algebra(call).Of(*constant);
  call.Refuse(constant ? "a constant with a batch axis"
                       : absl::StrCat("the operand ", argument.json.Describe()));
  return kAbsent;
}

std::string_view TypeOf(const Argument& argument) {
  if (argument.json.number() && !argument.json.integer()) return "float32";
  return argument.json["config"]["dtype"].text();
}

// Floats stand in for every type, which is right unless the result would wrap around or saturate.
void ExpectWideResult(LayerCall& call, std::initializer_list<Argument> arguments) {
  const auto wide = [](const Argument& argument) {
    const std::string_view type = TypeOf(argument);
    return type.find("float") != std::string_view::npos || type == "int32" || type == "int64";
  };
  if (std::ranges::none_of(arguments, wide)) call.Refuse("arithmetic in a narrow integer type");
}

template <MapFunction kFunction, bool kSwapped = false>
Value ReadBinary(LayerCall& call) {
  const TensorId a = OperandOf(call, call.ArgumentOf("x1", 0));
  const TensorId b = OperandOf(call, call.ArgumentOf("x2", 1));
  return {Algebra(call).Map(kFunction, {kSwapped ? b : a, kSwapped ? a : b})};
}

template <int kSign>
Value ReadAddition(LayerCall& call) {
  Algebra algebra(call);
  const Argument x1 = call.ArgumentOf("x1", 0), x2 = call.ArgumentOf("x2", 1);
  ExpectWideResult(call, {x1, x2});
  if (const auto b = ScalarOf(x2)) return {algebra.Affine(OperandOf(call, x1), 1, kSign * *b)};
  if (const auto a = ScalarOf(x1)) return {algebra.Affine(OperandOf(call, x2), kSign, *a)};
  const TensorId a = OperandOf(call, x1);
  return {algebra.Add(a, OperandOf(call, x2), kSign)};
}

Value ReadProduct(LayerCall& call) {
  const Argument x1 = call.ArgumentOf("x1", 0), x2 = call.ArgumentOf("x2", 1);
  if (TypeOf(x1) != "bool" && TypeOf(x2) != "bool") ExpectWideResult(call, {x1, x2});
  if (const auto b = ScalarOf(x2)) return {Algebra(call).Affine(OperandOf(call, x1), *b, 0)};
  if (const auto a = ScalarOf(x1)) return {Algebra(call).Affine(OperandOf(call, x2), *a, 0)};
  return ReadBinary<kMultiply>(call);
}

Value ReadPower(LayerCall& call) {
  const Argument x1 = call.ArgumentOf("x1", 0), x2 = call.ArgumentOf("x2", 1);
  ExpectWideResult(call, {x1, x2});
  if (ScalarOf(x2) != 2) return ReadBinary<kPower>(call);
  const TensorId x = OperandOf(call, x1);
  return {Algebra(call).Multiply(x, x)};
}

// This is how Keras spells out a mask, and MakeMask can also read indices.
Value ReadNotEqual(LayerCall& call) {
  const std::optional<float> value = ScalarOf(call.ArgumentOf("x2", 1));
  if (!value) return ReadBinary<kNotEqual>(call);
  return {call.AddMask(OperandOf(call, call.ArgumentOf("x1", 0)), call.input_shape(), *value)};
}

TensorId TruthOf(LayerCall& call, const Argument& argument) {
  const TensorId x = OperandOf(call, argument);
  return TypeOf(argument) == "bool" ? x : Algebra(call).Truth(x);
}

template <MapFunction kFunction>
Value ReadLogical(LayerCall& call) {
  const TensorId a = TruthOf(call, call.ArgumentOf("x1", 0));
  return {Algebra(call).Map(kFunction, {a, TruthOf(call, call.ArgumentOf("x2", 1))})};
}

Value ReadWhere(LayerCall& call) {
  return {Algebra(call).Map(kSelect, {OperandOf(call, call.ArgumentOf("condition", 0)),
                                      OperandOf(call, call.ArgumentOf("x1", 1)),
                                      OperandOf(call, call.ArgumentOf("x2", 2))})};
}

// `function` makes the output of the one input.
template <typename Function>
Value ReadUnary(LayerCall& call, const Function& function) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  Algebra algebra(call);
  return {function(algebra, call.input().tensor)};
}

template <MapFunction kFunction>
Value ReadFunction(LayerCall& call) {
  return ReadUnary(call, [](Algebra& algebra, TensorId x) { return algebra.Map(kFunction, {x}); });
}

Value AddActivate(LayerCall& call, Activation activation) {
  if (activation.alpha < 0) call.Refuse("a negative slope");
  return ReadUnary(call, [=](Algebra& a, TensorId x) { return a.Activate(x, activation); });
}

template <ActivationKind kKind>
Value ReadActivate(LayerCall& call) {
  return AddActivate(call, {kKind});
}

Value ReadGelu(LayerCall& call) {
  return AddActivate(call, {call.Flag("approximate", true) ? ActivationKind::kApproximateGelu
                                                           : ActivationKind::kGelu});
}

Value ReadNegative(LayerCall& call) {
  ExpectWideResult(call, {call.ArgumentOf("x", 0)});
  return ReadUnary(call, [](Algebra& algebra, TensorId x) { return algebra.Affine(x, -1, 0); });
}

Value ReadSquare(LayerCall& call) {
  ExpectWideResult(call, {call.ArgumentOf("x", 0)});
  return ReadUnary(call, [](Algebra& algebra, TensorId x) { return algebra.Multiply(x, x); });
}

template <bool kOfRoot>
Value ReadReciprocal(LayerCall& call) {
  return ReadUnary(call, [](Algebra& algebra, TensorId x) {
    const TensorId divisor = kOfRoot ? algebra.Sqrt(x) : x;
    return algebra.Divide(algebra.Fill(1), divisor);
  });
}

Value ReadLogicalNot(LayerCall& call) {
  return ReadUnary(call, [](Algebra& a, TensorId x) { return a.Map(kEqual, {x, a.Fill(0)}); });
}

Value ReadClip(LayerCall& call) {
  return ReadUnary(call, [&](Algebra& algebra, TensorId x) {
    for (const auto& [key, function] : {std::pair{"x_min", kMaximum}, {"x_max", kMinimum}}) {
      if (!call.Get(key).null()) x = algebra.Map(function, {x, OperandOf(call, {call.Get(key)})});
    }
    return x;
  });
}

Value ReadCast(LayerCall& call) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  call.RefuseIfSet("sparse");
  call.RefuseIfSet("ragged");
  const Json dtype = call.Get("dtype");
  const std::string_view to = (dtype.is_object() ? dtype["config"]["name"] : dtype).text();
  const std::string_view from = TypeOf(call.ArgumentOf("x", 0));
  const TensorId x = call.input().tensor;
  if (dtype.null() || to == from) return call.input();
  if (to == "bool") return {Algebra(call).Truth(x)};
  if (from == "bool" || to == "float32" || to == "float64" || to == "bfloat16") return {x};
  if (to != "int32" && to != "int64") call.RefuseOption("dtype");
  return {from.find("float") == std::string_view::npos ? x : Algebra(call).Map(kTruncate, {x})};
}

template <int kValue>
Value ReadFilledLike(LayerCall& call) {
  call.ArgumentOf("dtype", 1);  // Earlier versions have it here. Every type holds 0 and 1.
  return ReadUnary(call, [](Algebra& a, TensorId x) { return a.Fill(kValue, a.ShapeOf(x)); });
}

Value ReadStopGradient(LayerCall& call) {
  if (!call.ExpectRank(0, kMaxRank)) return {};
  return {call.AddNode(layer::Detach{}, {call.input().tensor}, call.input_shape())};
}

// `fold` takes the input and the axes, and keeps those.
template <typename Fold>
Value ReadReduction(LayerCall& call, const Fold& fold) {
  return ReadUnary(call, [&](Algebra& algebra, TensorId x) {
    const std::vector<int> axes = algebra.Axes("axis", algebra.RankOf(x));
    const TensorId y = fold(algebra, x, axes);
    return call.Flag("keepdims", false) ? y : algebra.DropAxes(y, axes);
  });
}

template <MapFunction kFold>
Value ReadFold(LayerCall& call) {
  return ReadReduction(
      call, [](Algebra& a, TensorId x, const auto& axes) { return a.Fold(kFold, x, axes); });
}

Value ReadMean(LayerCall& call) {
  return ReadReduction(call,
                       [](Algebra& a, TensorId x, const auto& axes) { return a.Mean(x, axes); });
}

template <bool kRoot>
Value ReadVariance(LayerCall& call) {
  return ReadReduction(call, [](Algebra& algebra, TensorId x, const auto& axes) {
    const TensorId variance = algebra.MeanSquare(algebra.Add(x, algebra.Mean(x, axes), -1), axes);
    return kRoot ? algebra.Sqrt(variance) : variance;
  });
}

Value ReadNorm(LayerCall& call) {
  return ReadReduction(call, [&](Algebra& algebra, TensorId x, const auto& axes) {
    // For a matrix, an order of 2 means its largest singular value.
    if (!call.Get("ord").null() && (call.Get("ord").number() != 2 || axes.size() > 1)) {
      call.RefuseOption("ord");
    }
    return algebra.Sqrt(algebra.Fold(kAdd, algebra.Multiply(x, x), axes));
  });
}

template <MapFunction kFold>
Value ReadAnyOrAll(LayerCall& call) {
  return ReadReduction(call, [&](Algebra& algebra, TensorId x, const auto& axes) {
    // Masking's mask is spelled any(x != value, -1), which one MakeMask gives.
    const Node* producer = ProducerOf(call.graph().model, x);
    const auto* mask =
        producer == nullptr ? nullptr : std::get_if<layer::MakeMask>(&producer->layer);
    Shape shape = algebra.ShapeOf(x);
    if (kFold == kMaximum && mask != nullptr && axes == std::vector{algebra.RankOf(x) - 1}) {
      shape.back() = 1;
      return call.AddMask(producer->inputs[0], shape, mask->value);
    }
    return algebra.Fold(kFold, TruthOf(call, call.ArgumentOf("x", 0)), axes);
  });
}

Value ReadSoftmaxOperation(LayerCall& call) {
  return ReadUnary(call, [](Algebra& algebra, TensorId x) {
    return algebra.Softmax(x, algebra.Axes("axis", algebra.RankOf(x), -1));
  });
}

Value ReadLogSoftmax(LayerCall& call) {
  return ReadUnary(call, [](Algebra& algebra, TensorId x) {
    return algebra.LogSoftmax(x, algebra.Axis("axis", algebra.RankOf(x), -1));
  });
}

Value ReadNormalizeOperation(LayerCall& call) {
  if (call.Number("order", 2) != 2) call.RefuseOption("order");
  return ReadUnary(call, [&](Algebra& algebra, TensorId x) {
    const float epsilon = call.Float("epsilon", 1e-7);
    return algebra.UnitNorm(x, algebra.Axes("axis", algebra.RankOf(x), -1), epsilon);
  });
}

// The operands have the given letters, of which a tensor's first must be the batch's alone.
Value AddEinsum(LayerCall& call, const Argument (&operands)[2], std::string (&letters)[2],
                std::string_view result) {
  Algebra algebra(call);
  TensorId ids[2] = {kAbsent, kAbsent};
  for (const int i : {0, 1}) {
    const std::optional<Constant> constant = ConstantOf(operands[i].json);
    if (constant) {
      ids[i] = algebra.Of(*constant);
    } else if (IsTensor(operands[i].json) && !result.empty() && letters[i].starts_with(result[0])) {
      ids[i] = operands[i].value().tensor;
      letters[i].erase(0, 1);
    } else {
      call.Refuse("a product along the batch");
    }
    if (!call.ok()) return {};
  }
  if (result.empty() || (letters[0] + letters[1]).find(result[0]) != std::string::npos) {
    call.Refuse("a product along the batch");
    return {};
  }
  return {algebra.Contract(ids[0], letters[0], ids[1], letters[1], result.substr(1))};
}

Value ReadEinsum(LayerCall& call) {
  const std::string text =
      absl::StrReplaceAll(call.Get("subscripts").text(), {{" ", ""}, {"->", ">"}});
  const std::vector<std::string> parts = absl::StrSplit(text, absl::ByAnyChar(",>"));
  if (parts.size() != 3 || text.size() > 40 || text.find('.') != std::string::npos ||
      text[parts[0].size()] != ',' || text.find('>') == std::string::npos) {
    call.RefuseOption("subscripts");
    return {};
  }
  std::string letters[2] = {parts[0], parts[1]};
  return AddEinsum(call, {call.ArgumentOf("", 0), call.ArgumentOf("", 1)}, letters, parts[2]);
}

Value ReadMatmul(LayerCall& call) {
  const Argument operands[2] = {call.ArgumentOf("x1", 0), call.ArgumentOf("x2", 1)};
  std::string letters[2];
  for (const int i : {0, 1}) {
    const std::optional<Constant> constant = ConstantOf(operands[i].json);
    const size_t rank = constant ? constant->shape.size()
                                 : call.TensorOf(operands[i].value().tensor).shape.size() + 1;
    const std::string_view all = i == 0 ? "ABCDEFGHmk" : "ABCDEFGHkn";
    letters[i] = rank == 1 ? "k" : all.substr(all.size() - rank);
  }
  std::string result;
  for (const char c : std::string_view("ABCDEFGHmn")) {
    if ((letters[0] + letters[1]).find(c) != std::string::npos) result += c;
  }
  return AddEinsum(call, operands, letters, result);
}

constexpr LayerReader kMathReaders[] = {
    {"Abs", ReadFunction<kAbs>},
    {"Absolute", ReadFunction<kAbs>},
    {"Add", ReadAddition<1>},
    {"All", ReadAnyOrAll<kMinimum>},
    {"Amax", ReadFold<kMaximum>},
    {"Amin", ReadFold<kMinimum>},
    {"Any", ReadAnyOrAll<kMaximum>},
    {"Cast", ReadCast},
    {"Clip", ReadClip},
    {"ConvertToTensor", ReadCast},
    {"Copy", ReadFunction<kCopy>},
    {"Cos", ReadFunction<kCos>},
    {"Divide", ReadBinary<kDivide>},
    {"Einsum", ReadEinsum},
    {"Elu",
     [](LayerCall& c) { return AddActivate(c, {ActivationKind::kElu, c.Float("alpha", 1)}); }},
    {"Equal", ReadBinary<kEqual>},
    {"Exp", ReadActivate<ActivationKind::kExponential>},
    {"Floor", ReadFunction<kFloor>},
    {"Gelu", ReadGelu},
    {"Greater", ReadBinary<kLess, true>},
    {"GreaterEqual", ReadBinary<kLessEqual, true>},
    {"HardSigmoid", ReadActivate<ActivationKind::kHardSigmoid>},
    {"HardSilu", ReadActivate<ActivationKind::kHardSilu>},
    {"LeakyRelu",
     [](LayerCall& call) {
       return AddActivate(call, {ActivationKind::kLeakyRelu, call.Float("negative_slope", 0.2)});
     }},
    {"Less", ReadBinary<kLess>},
    {"LessEqual", ReadBinary<kLessEqual>},
    {"Log", ReadFunction<kLog>},
    {"Log1p", ReadFunction<kLog1p>},
    {"LogSoftmax", ReadLogSoftmax},
    {"LogicalAnd", ReadLogical<kMinimum>},
    {"LogicalNot", ReadLogicalNot},
    {"LogicalOr", ReadLogical<kMaximum>},
    {"LogicalXor", ReadLogical<kNotEqual>},
    {"Matmul", ReadMatmul},
    {"Max", ReadFold<kMaximum>},
    {"Maximum", ReadBinary<kMaximum>},
    {"Mean", ReadMean},
    {"Min", ReadFold<kMinimum>},
    {"Minimum", ReadBinary<kMinimum>},
    {"Multiply", ReadProduct},
    {"Negative", ReadNegative},
    {"Norm", ReadNorm},
    {"Normalize", ReadNormalizeOperation},
    {"NotEqual", ReadNotEqual},
    {"OnesLike", ReadFilledLike<1>},
    {"Power", ReadPower},
    {"ReLU",
     [](LayerCall& call) {
       return ReadUnary(call, [](Algebra& a, TensorId x) { return a.Relu(x); });
     }},
    {"Reciprocal", ReadReciprocal<false>},
    {"Relu", ReadActivate<ActivationKind::kRelu>},
    {"Relu6", ReadActivate<ActivationKind::kRelu6>},
    {"Rsqrt", ReadReciprocal<true>},
    {"Selu", ReadActivate<ActivationKind::kSelu>},
    {"Sigmoid", ReadActivate<ActivationKind::kSigmoid>},
    {"Sign", ReadFunction<kSign>},
    {"Silu", ReadActivate<ActivationKind::kSilu>},
    {"Sin", ReadFunction<kSin>},
    {"Softmax", ReadSoftmaxOperation},
    {"Softplus", ReadActivate<ActivationKind::kSoftplus>},
    {"Softsign", ReadActivate<ActivationKind::kSoftsign>},
    {"Sqrt", ReadFunction<kSqrt>},
    {"Square", ReadSquare},
    {"Std", ReadVariance<true>},
    {"StopGradient", ReadStopGradient},
    {"Subtract", ReadAddition<-1>},
    {"Sum", ReadFold<kAdd>},
    {"Tanh", ReadActivate<ActivationKind::kTanh>},
    {"TrueDivide", ReadBinary<kDivide>},
    {"Var", ReadVariance<false>},
    {"Where", ReadWhere},
    {"ZerosLike", ReadFilledLike<0>},
};

}  // namespace

std::span<const LayerReader> MathOperations() { return kMathReaders; }

}  // namespace trainshed::trainer
