// Layers that change images at random.
#include <algorithm>
#include <numbers>

#include "worker/trainer/model/layers.h"

namespace trainshed::trainer {
namespace {

Value AddWarp(LayerCall& call, layer::Warp warp) {
  call.Choice("data_format", {"channels_last"});
  if (!call.ExpectRank(3, 3)) return {};
  const Shape shape = call.input_shape();
  warp.op.height = static_cast<int32_t>(shape[0]);
  warp.op.width = static_cast<int32_t>(shape[1]);
  warp.op.channels = static_cast<int32_t>(shape[2]);
  warp.stream = call.TakeStreams(1);
  if (std::max(shape[0], shape[1]) > 1 << 20) call.Refuse("so large an image");
  return {call.AddNode(warp, {call.input().tensor}, shape)};
}

Value ReadRandomFlip(LayerCall& call) {
  const int mode = call.Choice("mode", {"horizontal_and_vertical", "horizontal", "vertical"});
  return AddWarp(call, {.op = {.flip_rows = mode != 1, .flip_columns = mode != 2}});
}

Value ReadRandomRotation(LayerCall& call) {
  // "wrap" is left out: Keras's own backends disagree on what it means.
  constexpr FillMode kFillModes[] = {FillMode::kReflect, FillMode::kConstant, FillMode::kNearest};
  layer::Warp warp;
  warp.op.bilinear = call.Choice("interpolation", {"bilinear", "nearest"}) == 0;
  warp.op.fill_mode = kFillModes[call.Choice("fill_mode", {"reflect", "constant", "nearest"})];
  warp.op.fill_value = call.Float("fill_value", 0);

  const std::vector<Json> turns = call.Get("factor").items();
  const auto is_turn = [](Json item) { return std::abs(item.number().value_or(2)) <= 1; };
  if (turns.size() != 2 || !std::ranges::all_of(turns, is_turn)) {
    call.RefuseOption("factor");
    return {};
  }
  warp.low = static_cast<float>(*turns[0].number() * 2 * std::numbers::pi);
  warp.high = static_cast<float>(*turns[1].number() * 2 * std::numbers::pi);
  if (call.TensorOf(call.input().tensor).learned) call.Refuse("an input from a trainable layer");
  return AddWarp(call, warp);
}

constexpr LayerReader kAugmentingReaders[] = {
    {"RandomFlip", ReadRandomFlip},
    {"RandomRotation", ReadRandomRotation},
};

}  // namespace

std::span<const LayerReader> AugmentingLayers() { return kAugmentingReaders; }

}  // namespace trainshed::trainer
