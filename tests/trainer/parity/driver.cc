// Trains small models for test_parity.py: one line of JSON in, one out.
//
// A request has "config", "device", "seed", "micro_batch", "variables" by HDF5 path, and lists of
// batches to "train" on and then to "evaluate". A batch is a list of flat arrays whose examples
// have the "shapes": the inputs, so many "targets" (by default one), and so many "sample_weights".
#include <algorithm>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "tests/trainer/parity/repeat_everything.h"
#include "worker/trainer/cpu/cpu_backend.h"
#include "worker/trainer/engine/engine.h"
#include "worker/trainer/gpu/gpu_backend.h"
#include "worker/trainer/model/keras_config.h"

namespace trainshed::trainer {
namespace {

using nlohmann::json;

int64_t ExamplesIn(const Model& model, const json& batch) {
  return std::ssize(batch.at(0)) / ElementCount(model.inputs[0].shape);
}

void Stage(const Feed& feed, const json& values, int64_t first, int64_t examples, void* to) {
  const int64_t size = ElementCount(feed.shape);
  for (int64_t i = 0; i < examples * size; ++i) {
    const json& value = values.at(first * size + i);
    if (feed.index_limit > 0) {
      static_cast<int32_t*>(to)[i] = value.get<int32_t>();
    } else {
      static_cast<float*>(to)[i] =
          value.is_boolean() ? static_cast<float>(value.get<bool>()) : value.get<float>();
    }
  }
}

// Returns the scores so far after each batch.
absl::StatusOr<json> RunBatches(Engine& engine, const json& batches, bool training) {
  const Model& model = engine.model();
  const std::vector<const Feed*> feeds = model.feeds();
  RETURN_IF_ERROR(engine.WriteTotals({}));
  json history = json::array();
  int slot = 0;
  for (const json& batch : batches) {
    for (BatchPart part{ExamplesIn(model, batch)}; part.first < part.batch_examples;
         part.first += engine.plan().micro_batch) {
      const int64_t count = std::min(engine.plan().micro_batch, part.batch_examples - part.first);
      slot = (slot + 1) % kStagingSlots;
      for (int i = 0; i < std::ssize(feeds); ++i) {
        Stage(*feeds[i], batch.at(i), part.first, count, engine.Input(slot, i));
      }
      RETURN_IF_ERROR(training ? engine.Train(slot, part) : engine.Evaluate(slot, part));
      RETURN_IF_ERROR(engine.AwaitSlot(slot));
    }
    ASSIGN_OR_RETURN(const Totals totals, engine.ReadTotals());
    const Scores scores = ScoresOf(model, totals);
    json& entry = history.emplace_back(scores.logs);
    if (scores.first_bad_step) entry["first_bad_step"] = *scores.first_bad_step;
  }
  return history;
}

DataShapes ShapesIn(const json& request) {
  DataShapes shapes{.inputs = request.at("shapes").get<std::vector<Shape>>()};
  for (const auto& [part, count] :
       {std::pair(&shapes.sample_weights, request.value("sample_weights", 0)),
        {&shapes.targets, request.value("targets", 1)}}) {
    part->assign(shapes.inputs.end() - count, shapes.inputs.end());
    shapes.inputs.resize(shapes.inputs.size() - count);
  }
  return shapes;
}

absl::StatusOr<std::unique_ptr<Engine>> CreateEngine(const json& request) {
  ASSIGN_OR_RETURN(Model model,
                   ReadKerasConfig(request.at("config").get<std::string>(), ShapesIn(request),
                                   {KerasBackendNamed(request.value("backend", ""))}));

  Workload workload;
  for (const json& batch : request.at("train")) {
    workload.training_batches.push_back(ExamplesIn(model, batch));
  }
  for (const json& batch : request.at("evaluate")) {
    workload.evaluation_batches.push_back(ExamplesIn(model, batch));
  }
  // The engine then meets the smaller sizes unprepared.
  if (request.value("plan_only_largest", false)) {
    for (auto* sizes : {&workload.training_batches, &workload.evaluation_batches}) {
      *sizes = {std::ranges::max(*sizes)};
    }
  }
  std::unique_ptr<Backend> backend = request.at("device") == "cpu"
                                         ? MakeCpuBackend(/*threads=*/2)
                                         : gpu::MakeBackend(gpu::Vendor::kCuda);
  ASSIGN_OR_RETURN(Plan plan, PlanMicroBatch(model, workload, backend->costs(),
                                             request.value("micro_batch", kWholeBatch)));
  if (request.value("repeat_everything", false)) RepeatEverything(model, backend->costs(), plan);
  return Engine::Create(std::move(model), std::move(plan), std::move(backend));
}

absl::StatusOr<json> Answer(const json& request) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine, CreateEngine(request));
  const std::vector<Variable>& variables = engine->model().variables;
  engine->set_seed(request.at("seed").get<uint64_t>());
  for (VariableId id = 0; id < std::ssize(variables); ++id) {
    const auto given = request.at("variables").find(variables[id].path);
    if (given == request.at("variables").end()) continue;
    RETURN_IF_ERROR(engine->WriteVariable(id, 0, given->get<std::vector<float>>()));
  }

  json reply = {{"caveats", engine->plan().caveats}, {"splits", engine->model().splits()}};
  ASSIGN_OR_RETURN(reply["train"], RunBatches(*engine, request.at("train"), true));
  ASSIGN_OR_RETURN(reply["evaluate"], RunBatches(*engine, request.at("evaluate"), false));
  for (VariableId id = 0; id < std::ssize(variables); ++id) {
    std::vector<float> values(ElementCount(variables[id].shape));
    RETURN_IF_ERROR(engine->ReadVariable(id, 0, values));
    reply["variables"][variables[id].path] = values;
    reply["shapes"][variables[id].path] = variables[id].shape;
    if (variables[id].trainable) reply["trainable"].push_back(variables[id].path);
  }
  return reply;
}

}  // namespace
}  // namespace trainshed::trainer

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    const auto reply = trainshed::trainer::Answer(nlohmann::json::parse(line));
    std::cout << (reply.ok() ? *reply : nlohmann::json{{"error", reply.status().ToString()}})
              << '\n'
              << std::flush;
  }
}
