// The parity tests show that these passes keep the result. Here they are seen to do their work.
#include "worker/trainer/model/graph_passes.h"

#include <gtest/gtest.h>

#include <variant>

namespace trainshed::trainer {
namespace {

// An image of 4 by 4, `activation`, a padding of 1 above and 2 on the left, and a max pool.
Model PaddedPool(ActivationKind activation) {
  const Window window{
      .height = 5, .width = 6, .out_height = 3, .out_width = 4, .window_h = 3, .window_w = 3};
  Model model;
  model.tensors = {{{4, 4, 1}}, {{4, 4, 1}}, {{5, 6, 1}}, {{3, 4, 1}}};
  model.nodes = {{"activation", layer::Activate{{activation}}, {0}, kAbsent, 1},
                 {"padding", layer::Pad{{1, 2, 0}}, {1}, kAbsent, 2},
                 {"pool", layer::Pool{window, /*maximum=*/true}, {2}, kAbsent, 3}};
  EXPECT_EQ(FinishGraph(model, {{3}}), absl::OkStatus());
  return model;
}

TEST(GraphPassesTest, APaddingAfterAReluBecomesPartOfTheWindow) {
  const Model model = PaddedPool(ActivationKind::kRelu);
  ASSERT_EQ(model.nodes.size(), 2);
  EXPECT_EQ(model.nodes[1].inputs[0], 1);
  const Window window = std::get<layer::Pool>(model.nodes[1].layer).window;
  EXPECT_EQ((Shape{window.height, window.width, window.pad_top, window.pad_left}),
            (Shape{4, 4, 1, 2}));
}

TEST(GraphPassesTest, APaddingStaysWhereItsZerosCouldBeTheGreatest) {
  EXPECT_EQ(PaddedPool(ActivationKind::kTanh).nodes.size(), 3);
}

}  // namespace
}  // namespace trainshed::trainer
