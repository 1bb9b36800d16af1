#include <algorithm>
#include <cstddef>
#include <variant>

#include "worker/trainer/engine/lowering.h"
#include "worker/trainer/engine/objective.h"

namespace trainshed::trainer {
namespace {

// A softmax or a sigmoid does not change which class is the greatest.
bool OnlyRanks(const Measure& metric) {
  return metric.kind == ScoreKind::kCategoricalAccuracy ||
         metric.kind == ScoreKind::kSparseAccuracy;
}

void EmitScore(Tape& tape, const Measure& measure, TensorId prediction, Ref gradient,
               size_t tally) {
  ProgramBuilder& b = tape.builder();
  b.Emit(Score{.kind = measure.kind,
               .prediction = b.Use(tape.Value(prediction)),
               .target = kStaged + tape.layout().target,
               .mask = b.Use(tape.Value(tape.model().output_mask)),
               .gradient = b.Use(gradient),
               .tally = tape.layout().totals + static_cast<Offset>(tally),
               .rows = tape.Rows(prediction),
               .columns = tape.Columns(prediction),
               .from_logits = measure.from_logits,
               .smoothing = measure.smoothing,
               .threshold = measure.threshold});
}

}  // namespace

void LowerNode(Tape& tape, const Node& node) {
  if (&node == tape.fusion().head() && std::ranges::all_of(tape.model().metrics, OnlyRanks)) {
    tape.SetValue(node.output, tape.Value(node.inputs[0]));
  } else {
    std::visit([&](const auto& layer) { Lower(tape, node, layer); }, node.layer);
  }
}

void EmitScores(Tape& tape) {
  const Model& model = tape.model();
  const Node* head = tape.fusion().head();
  for (size_t i = 0; i < model.metrics.size(); ++i) {
    EmitScore(tape, model.metrics[i], model.output, {},
              offsetof(Totals, metrics) + i * sizeof(Tally));
  }
  Measure loss = model.loss;
  loss.from_logits |= head != nullptr;
  const TensorId prediction = head == nullptr ? model.output : head->inputs[0];
  const Ref gradient = tape.NewGradient(prediction);
  EmitScore(tape, loss, prediction, gradient, offsetof(Totals, batch_loss));
  tape.AddGradient(prediction, gradient);
}

}  // namespace trainshed::trainer
