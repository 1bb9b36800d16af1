#include "worker/trainer/model/optimizer_config.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "worker/trainer/model/schedules.h"

namespace trainshed::trainer {
namespace {

// Keras makes slots in rounds: in each, those of the first weight, then those of the second.
using SlotRounds = std::vector<std::vector<int>>;

SlotRounds ReadRule(Options& options, Optimizer& optimizer) {
  OptimizerRule& rule = optimizer.rule;
  const auto rate = [&](std::string_view key, double otherwise) {
    options.Fraction(key, otherwise);
    return static_cast<float>(1 - options.Number(key, otherwise));
  };
  const std::string_view type = options.class_name();
  if (type == "SGD") {
    rule.momentum = options.Float("momentum", 0);
    rule.nesterov = options.Flag("nesterov", false);
    return rule.momentum == 0 ? SlotRounds{} : SlotRounds{{0}};
  }
  if (type == "Lion") {
    rule.kind = OptimizerKind::kLion;
    rule.mean_rate = rate("beta_1", 0.9);
    rule.square_rate = rate("beta_2", 0.99);
    return {{0}};
  }
  rule.epsilon = options.Float("epsilon", 1e-7);
  if (type == "Adadelta") {
    rule.kind = OptimizerKind::kAdadelta;
    rule.square_rate = rate("rho", 0.95);
    return {{0, 1}};
  }
  if (type == "Adam" || type == "AdamW" || type == "Nadam" || type == "Adamax") {
    rule.kind = OptimizerKind::kAdam;
    rule.mean_rate = rate("beta_1", 0.9);
    rule.square_rate = rate("beta_2", 0.999);
    if (type == "Nadam") rule.kind = OptimizerKind::kNadam;
    if (type == "Adamax") rule.kind = OptimizerKind::kAdamax;
    rule.amsgrad = rule.kind == OptimizerKind::kAdam && options.Flag("amsgrad", false);
    return rule.amsgrad ? SlotRounds{{0, 1}, {2}} : SlotRounds{{0, 1}};
  }
  SlotRounds rounds = {{0}};
  if (type == "RMSprop") {
    rule.kind = OptimizerKind::kRmsprop;
    rule.mean_rate = rule.square_rate = rate("rho", 0.9);
    rule.momentum = options.Float("momentum", 0);
    rule.centered = options.Flag("centered", false);
    if (rule.momentum > 0) rounds.push_back({1});
    if (rule.centered) rounds.push_back({2});
  } else if (type == "Adagrad") {
    rule.kind = OptimizerKind::kAdagrad;
    optimizer.initial_slot = options.Float("initial_accumulator_value", 0.1);
  } else {
    options.RefuseClass();
  }
  return rounds;
}

void AddSlots(const SlotRounds& rounds, Graph& graph) {
  std::vector<Variable>& variables = graph.model.variables;
  Optimizer& optimizer = graph.model.optimizer;
  int index = optimizer.scheduled ? 1 : 2;  // After the count of iterations and any learning rate.
  for (const std::vector<int>& round : rounds) {
    for (const auto& [order, id] : graph.variables_in_order) {
      if (!variables[id].trainable) continue;
      for (const int slot : round) {
        variables.push_back(
            {.path = absl::StrCat("optimizer/vars/", index++),
             .name = absl::StrCat("optimizer slot ", slot, " of ", variables[id].name),
             .shape = variables[id].shape,
             .slot_of = id,
             .slot = slot});
      }
    }
  }
  if (optimizer.rule.kind != OptimizerKind::kNadam) return;
  optimizer.momentum_product = static_cast<VariableId>(variables.size());
  variables.push_back(
      {.path = absl::StrCat("optimizer/vars/", index), .name = "Nadam's product of momentums"});
}

void MarkIdleVariables(Model& model) {
  std::vector<bool> reached(model.tensors.size());
  for (const Measure& loss : model.losses) reached[loss.prediction] = true;
  for (const ActivityPenalty& penalty : model.activity_penalties) reached[penalty.tensor] = true;
  for (Variable& variable : model.variables) variable.idle = variable.trainable;
  for (auto node = model.nodes.rbegin(); node != model.nodes.rend(); ++node) {
    if (!reached[node->output] || !model.tensors[node->output].learned) continue;
    for (const TensorId input : node->inputs) reached[input] = true;
    for (const VariableId id : VariablesOf(node->layer)) {
      if (id != kAbsent) model.variables[id].idle = false;
    }
  }
}

}  // namespace

bool IsTorchOptimizer(Json given) {
  return given["module"].text().starts_with("keras.src.backend.torch.optimizers.");
}

absl::Status ReadOptimizer(Json given, const KerasUse& use, Graph& graph) {
  if (given.null()) {
    return absl::InvalidArgumentError("the model was compiled without an optimizer");
  }
  Options options(given, "optimizer",
                  IsTorchOptimizer(given) ? given["module"].text() : "keras.optimizers");
  Optimizer& optimizer = graph.model.optimizer;
  const SlotRounds rounds = ReadRule(options, optimizer);
  const Json rate = options.Get("learning_rate");
  if (rate.null()) options.Invalid("has no learning rate");
  optimizer.scheduled = rate.is_object();
  if (!optimizer.scheduled) {
    optimizer.learning_rate = options.Float("learning_rate", 0);
  } else if (!use.sets_learning_rate) {
    ASSIGN_OR_RETURN(optimizer.schedule, ReadSchedule(rate));
  }
  options.RefuseIfSet("use_ema");
  options.Ignore({"ema_momentum", "ema_overwrite_frequency"});

  OptimizerRule& rule = optimizer.rule;
  rule.weight_decay = options.Float("weight_decay", 0);
  // Keras applies the first of these that is positive.
  const float each = options.Float("clipnorm", 0);
  const float global = options.Float("global_clipnorm", 0);
  const float value = options.Float("clipvalue", 0);
  optimizer.clip_globally = each <= 0 && global > 0;
  rule.clip_norm = each > 0 ? each : std::max(global, 0.0f);
  rule.clip_value = rule.clip_norm > 0 ? 0 : std::max(value, 0.0f);

  // JAX gives such a weight a gradient of zeros, and the other backends leave it out of the update.
  MarkIdleVariables(graph.model);
  for (const Variable& variable : graph.model.variables) {
    if (variable.idle && !variable.regularized() && rule.weight_decay != 0 &&
        use.backend != KerasBackend::kJax) {
      options.Refuse(absl::StrCat("weight decay of ", variable.name, ", which no loss reaches,"));
    }
  }
  RETURN_IF_ERROR(options.Finish());
  AddSlots(rounds, graph);
  return absl::OkStatus();
}

}  // namespace trainshed::trainer
