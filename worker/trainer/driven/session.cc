#include "worker/trainer/driven/session.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "worker/trainer/driven/link.h"
#include "worker/trainer/files/errors.h"
#include "worker/trainer/model/options.h"
#include "worker/trainer/program/failure.h"
#include "worker/trainer/program/sizing.h"
#include "worker/trainer/program/start_engine.h"

namespace trainshed::trainer {
namespace {

using Message = nlohmann::json;

constexpr int64_t kNumbersAtOnce = 1 << 16;
constexpr int64_t kLargestDrivenBatch = 1'000'000'000;

// 0 unless the message has a whole number from 0 up.
int64_t CountIn(const Message& message, const char* key) {
  const auto found = message.find(key);
  if (found == message.end() || !found->is_number_unsigned()) return 0;
  return static_cast<int64_t>(std::min<uint64_t>(found->get<uint64_t>(), kUnlimited / 2));
}

std::vector<std::optional<Shape>> ShapesIn(Json list) {
  std::vector<std::optional<Shape>> shapes;
  for (const Json& given : list.items()) {
    std::optional<Shape>& shape = shapes.emplace_back();
    if (given.null()) continue;
    Shape& sizes = shape.emplace();
    for (const Json& size : given.items()) sizes.push_back(size.integer().value_or(0));
  }
  return shapes;
}

// The model for the batches that a request to plan describes.
absl::StatusOr<Task> OpenForBatches(const Settings& settings, const Message& request) {
  const Json fields(request);
  DataShapes shapes{.targets = ShapesIn(fields["targets"]),
                    .sample_weights = ShapesIn(fields["sample_weights"])};
  for (const std::optional<Shape>& shape : ShapesIn(fields["inputs"])) {
    shapes.inputs.push_back(shape.value_or(Shape()));
  }
  const int64_t training = CountIn(request, "batch_size");
  const int64_t validation = CountIn(request, "validation_batch_size");
  const int64_t largest = std::max(training, validation);
  if (training == 0 || largest > kLargestDrivenBatch) {
    return BadInput("a batch must have from 1 to ", kLargestDrivenBatch, " examples");
  }
  // The weights come from the driver, so the file's need no checksum.
  Settings quick = settings;
  quick.plan_only = true;
  ASSIGN_OR_RETURN(Task task, OpenModel(quick, shapes, /*sets_learning_rate=*/true));
  task.training = {0, training, largest};
  task.validation = {0, validation, largest};
  return task;
}

absl::Status PrintNeeds(const Settings& settings) {
  const Message request = Message::parse(settings.driven, nullptr, /*allow_exceptions=*/false);
  if (!request.is_object()) return BadInput("--driven is not a JSON object");
  ASSIGN_OR_RETURN(const Task task, OpenForBatches(settings, request));
  ASSIGN_OR_RETURN(const std::string text, DescribeNeeds(task, settings));
  // "least_host" is left alone: the driver's share is an estimate, and no ground to refuse a cap.
  Message needs = Message::parse(text);
  for (const char* size : {"least", "minimum", "preferred"}) {
    needs["cpu"][size] = needs["cpu"][size].get<Bytes>() + CountIn(request, "other_bytes");
  }
  return WriteAll(STDOUT_FILENO, needs.dump() + "\n");
}

std::string_view StagingOf(const Feed& feed) {
  if (feed.index_limit > 0) return "indices";
  if (feed.boolean) return "truths";
  return feed.integral ? "whole_numbers" : "numbers";
}

absl::Status CheckStagedIndices(const Feed& feed, std::span<const int32_t> indices) {
  const auto bad = std::ranges::find_if(indices, [&](int32_t index) {
    return (index < 0 || index >= feed.index_limit) && index != feed.ignored_label;
  });
  if (bad == indices.end()) return absl::OkStatus();
  return BadInput("a batch has ", *bad, " in '", Printable(feed.name),
                  "', where the model takes only 0 to ", feed.index_limit - 1);
}

class Session {
 public:
  explicit Session(Settings settings) : settings_(std::move(settings)) {}

  absl::Status Serve() {
    while (true) {
      ASSIGN_OR_RETURN(const Message request, link_.Receive());
      RETURN_IF_ERROR(CarryOut(request));
    }
  }

 private:
  absl::Status CarryOut(const Message& request) {
    const std::string_view what = Json(request)["do"].text();
    if (what == "plan" || what == "use" || what == "rest") {
      RETURN_IF_ERROR(DropEngine());
      if (what == "use") settings_.model.path = Json(request)["model"].text();
      if (what != "plan") return link_.Send(Message::object());
      const absl::StatusOr<Message> plan = MakeEngine(request);
      return link_.Send(plan.ok() ? *plan : Message{{"refusal", LastWords(plan.status())}});
    }
    if (what == "reset") {
      totals_ = {};
      return engine_ ? Checked(engine_->WriteTotals(totals_)) : absl::OkStatus();
    }
    if (what == "scores") return SendScores();
    if (engine_ == nullptr) return BadInput("'", Printable(what), "' came before any plan");
    if (what == "train" || what == "evaluate") return Step(request, what == "train");
    if (what == "write") engine_->set_iteration(CountIn(request, "iteration"));
    if (what == "write" || what == "read") return MoveVariables(what == "write");
    return BadInput("'", Printable(what), "' is not a request");
  }

  absl::Status DropEngine() {
    if (engine_ == nullptr) return absl::OkStatus();
    absl::StatusOr<Totals> totals = engine_->ReadTotals();
    RETURN_IF_ERROR(Checked(totals.status()));
    totals_ = *std::move(totals);
    engine_.reset();
    return absl::OkStatus();
  }

  absl::StatusOr<Message> MakeEngine(const Message& request) {
    ASSIGN_OR_RETURN(const Task task, OpenForBatches(settings_, request));
    Settings own = settings_;
    const Bytes others = CountIn(request, "other_bytes");
    own.budget.host = std::max<Bytes>(0, own.budget.host - others);
    absl::StatusOr<std::unique_ptr<Engine>> engine =
        StartEngine(task, own, own.micro_batch_limit, /*announce=*/!announced_);
    if (others > 0 && LastWords(engine.status()).starts_with(CauseName(Cause::kHostOom))) {
      return WithCause(absl::ResourceExhaustedError(absl::StrCat(
                           engine.status().message(), ", since Python takes ", FormatSize(others),
                           " of the job's ", FormatSize(settings_.budget.host))),
                       Cause::kHostOom);
    }
    ASSIGN_OR_RETURN(engine_, std::move(engine));
    if (const auto note = engine_->PrecisionNote(); note && !announced_) Say(*note);
    announced_ = true;
    engine_->set_seed(request.contains("seed") && request["seed"].is_number_unsigned()
                          ? request["seed"].get<uint64_t>()
                          : 0);
    RETURN_IF_ERROR(Checked(engine_->WriteTotals(totals_)));
    feeds_ = engine_->model().feeds();

    Message plan = {{"micro_batch", engine_->plan().micro_batch},
                    {"host_bytes", engine_->plan().footprint.host}};
    for (const Feed* feed : feeds_) plan["feeds"].push_back(StagingOf(*feed));
    for (const Variable& variable : engine_->model().variables) {
      plan["variables"].push_back(Message::array({variable.path, ElementCount(variable.shape)}));
    }
    return plan;
  }

  absl::Status MoveVariables(bool inwards) {
    std::vector<float> numbers(kNumbersAtOnce);
    const std::vector<Variable>& variables = engine_->model().variables;
    for (VariableId id = 0; id < std::ssize(variables); ++id) {
      const int64_t count = ElementCount(variables[id].shape);
      for (int64_t first = 0; first < count; first += kNumbersAtOnce) {
        const std::span piece = std::span(numbers).first(std::min(kNumbersAtOnce, count - first));
        if (inwards) {
          RETURN_IF_ERROR(link_.ReceiveBytes(std::as_writable_bytes(piece)));
          RETURN_IF_ERROR(Checked(engine_->WriteVariable(id, first, piece)));
        } else {
          RETURN_IF_ERROR(Checked(engine_->ReadVariable(id, first, piece)));
          RETURN_IF_ERROR(link_.SendBytes(std::as_bytes(piece)));
        }
      }
    }
    return absl::OkStatus();
  }

  absl::Status Step(const Message& request, bool training) {
    if (training) {
      float rate = 0;
      if (!absl::SimpleAtof(Json(request)["rate"].text(), &rate)) {
        return BadInput("a step has no learning rate");
      }
      engine_->set_learning_rate(rate);
    }
    const int64_t examples = CountIn(request, "examples");
    const int64_t micro_batch = engine_->plan().micro_batch;
    const bool is_trial = Json(request)["trial"].flag().value_or(false);
    bool fits = true;
    for (int64_t first = 0; first < examples; first += micro_batch) {
      slot_ = (slot_ + 1) % kStagingSlots;
      RETURN_IF_ERROR(Checked(engine_->AwaitSlot(slot_)));
      RETURN_IF_ERROR(FillSlot(std::min(micro_batch, examples - first)));
      if (!fits) continue;
      const BatchPart part{.batch_examples = examples, .first = first};
      const absl::Status status =
          training ? engine_->Train(slot_, part) : engine_->Evaluate(slot_, part);
      fits = !(is_trial && first == 0 && absl::IsResourceExhausted(status));
      if (fits) RETURN_IF_ERROR(Checked(status));
    }
    return is_trial ? link_.Send({{"fits", fits}}) : absl::OkStatus();
  }

  absl::Status FillSlot(int64_t examples) {
    for (int index = 0; index < std::ssize(feeds_); ++index) {
      const Feed& feed = *feeds_[index];
      const std::span words(static_cast<int32_t*>(engine_->Input(slot_, index)),
                            examples * ElementCount(feed.shape));
      RETURN_IF_ERROR(link_.ReceiveBytes(std::as_writable_bytes(words)));
      if (feed.index_limit > 0) RETURN_IF_ERROR(CheckStagedIndices(feed, words));
    }
    return absl::OkStatus();
  }

  absl::Status SendScores() {
    Message logs = Message::object();
    if (engine_ != nullptr) {
      const absl::StatusOr<Totals> totals = engine_->ReadTotals();
      RETURN_IF_ERROR(Checked(totals.status()));
      for (const auto& [name, value] : ScoresOf(engine_->model(), *totals).logs) {
        logs[name] = absl::StrFormat("%.17g", value);
      }
    }
    return link_.Send(logs);
  }

  absl::Status Checked(absl::Status status) const {
    return FromBackend(std::move(status), settings_.device);
  }

  Settings settings_;
  const Link link_{STDIN_FILENO};
  std::unique_ptr<Engine> engine_;
  // Those of the engine's model.
  std::vector<const Feed*> feeds_;
  // Kept here while there is no engine.
  Totals totals_;
  int slot_ = 0;
  bool announced_ = false;
};

}  // namespace

absl::Status RunDriven(const Settings& settings) {
  if (settings.plan_only) return PrintNeeds(settings);
  // The driver's own children may keep the socket open after it has died.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const absl::Status status = Session(settings).Serve();
  return absl::IsAborted(status) ? absl::OkStatus() : status;
}

}  // namespace trainshed::trainer
