#include <gtest/gtest.h>

#include <memory>

#include "absl/strings/substitute.h"
#include "worker/trainer/cpu/cpu_backend.h"
#include "worker/trainer/engine/plan.h"
#include "worker/trainer/gpu/gpu_backend.h"
#include "worker/trainer/model/keras_config.h"

namespace trainshed::trainer {
namespace {

// Causal self-attention with dropout, over sequences of length $0.
constexpr char kSelfAttention[] = R"({
  "module": "keras.src.models.functional", "class_name": "Functional",
  "config": {"name": "model", "input_layers": ["x", 0, 0], "output_layers": ["y", 0, 0], "layers": [
    {"module": "keras.layers", "class_name": "InputLayer", "name": "x", "inbound_nodes": [],
     "config": {"name": "x", "batch_shape": [null, $0, 16], "dtype": "float32"}},
    {"module": "keras.layers", "class_name": "MultiHeadAttention", "name": "y",
     "config": {"name": "y", "num_heads": 2, "key_dim": 8, "dropout": 0.1},
     "inbound_nodes": [{"args": [$1, $1], "kwargs": {"use_causal_mask": true}}]}]},
  "compile_config": {"loss": "mse", "optimizer":
    {"module": "keras.optimizers", "class_name": "SGD", "config": {"learning_rate": 0.1}}}})";
constexpr char kInputTensor[] =
    R"({"class_name": "__keras_tensor__", "config": {"keras_history": ["x", 0, 0]}})";

Bytes ArenaFor(int length, const Backend& backend) {
  const Model model =
      ReadKerasConfig(absl::Substitute(kSelfAttention, length, kInputTensor)).value();
  return PlanMicroBatch(model, {{4}}, backend.costs(), kWholeBatch).value().arena;
}

TEST(AttentionPlanTest, MemoryIsLinearInLength) {
  for (const auto& backend : {MakeCpuBackend(2), gpu::MakeBackend(gpu::Vendor::kCuda)}) {
    const Bytes first = ArenaFor(8192, *backend), second = ArenaFor(16384, *backend);
    const Bytes third = ArenaFor(32768, *backend);
    EXPECT_GT(second, first);
    EXPECT_NEAR(static_cast<double>(third - second) / static_cast<double>(second - first), 2, 0.05);
    // The scores alone would take 32 GiB.
    EXPECT_LT(third, MiB(160));
  }
}

}  // namespace
}  // namespace trainshed::trainer
