#include "worker/trainer/engine/compiler.h"

#include "worker/trainer/engine/objective.h"
#include "worker/trainer/engine/tape.h"

namespace trainshed::trainer {

Program Compile(const Model& model, const Layout& layout, const BackendCosts& costs,
                ProgramKey key) {
  return ProgramBuilder::Build(costs, layout.lasting_bytes, [&](ProgramBuilder& b) {
    switch (key.phase) {
      case Phase::kClear:
        if (layout.dense_count == 0) break;
        b.Emit(Blend{.out = b.UseFlat({layout.dense_gradients}),
                     .extents = {1, 1, layout.dense_count},
                     .scale = 0});
        break;
      case Phase::kTrain:
      case Phase::kEvaluate: {
        Tape tape(model, layout, key, b);
        for (const Node& node : model.nodes) LowerNode(tape, node);
        EmitScores(tape);
        tape.RunBackward();
        break;
      }
      case Phase::kUpdate:
        EmitUpdate(model, layout, key.examples, b);
        break;
      case Phase::kClose:
        EmitClose(model, layout, b);
        break;
    }
  });
}

}  // namespace trainshed::trainer
