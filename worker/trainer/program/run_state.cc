#include "worker/trainer/program/run_state.h"

#include <cmath>
#include <cstring>
#include <optional>

#include "absl/strings/escaping.h"
#include "nlohmann/json.hpp"

namespace trainshed::trainer {
namespace {

using Json = nlohmann::json;

// Changes with the meaning or the layout of anything in RunState, Totals included.
constexpr int kFormat = 2;

// What format 1 held, which had one loss and up to eight metrics that were all means.
struct FirstFormatTotals {
  Tally batch_loss, loss, metrics[8];
  int64_t first_bad_step = 0;
  float gradient_scale = 0;
};

std::string TotalsToHex(const Totals& totals) {
  return absl::BytesToHexString({reinterpret_cast<const char*>(&totals.loss), sizeof(LossTotals)}) +
         absl::BytesToHexString({reinterpret_cast<const char*>(totals.tallies.data()),
                                 totals.tallies.size() * sizeof(Tally)});
}

std::optional<Totals> TotalsFromHex(const std::string& hex, int64_t format) {
  std::string bytes;
  if (!absl::HexStringToBytes(hex, &bytes)) return std::nullopt;
  if (format == 1) {
    FirstFormatTotals old;
    if (bytes.size() != sizeof(old)) return std::nullopt;
    std::memcpy(&old, bytes.data(), sizeof(old));
    return Totals{{.mean = old.loss, .first_bad_step = old.first_bad_step},
                  {std::begin(old.metrics), std::end(old.metrics)}};
  }
  Totals totals;
  if (bytes.size() < sizeof(LossTotals) || bytes.size() % sizeof(Tally) != 0) return std::nullopt;
  std::memcpy(&totals.loss, bytes.data(), sizeof(LossTotals));
  for (size_t at = sizeof(LossTotals); at < bytes.size(); at += sizeof(Tally)) {
    std::memcpy(&totals.tallies.emplace_back(), bytes.data() + at, sizeof(Tally));
  }
  return totals;
}

// JSON has no NaN or infinity, so they travel as text, as in the job's metrics.
Json FromNumber(double number) {
  if (std::isfinite(number)) return number;
  return std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity";
}

double ToNumber(const Json& json) {
  return json.is_string() ? std::strtod(json.get<std::string>().c_str(), nullptr)
                          : json.get<double>();
}

Json FromLogs(const Logs& logs) {
  Json json = Json::object();
  for (const auto& [name, value] : logs) json[name] = FromNumber(value);
  return json;
}

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string Serialize(const RunState& state) {
  Json history = Json::array();
  for (const EpochRecord& epoch : state.history) {
    history.push_back({{"logs", FromLogs(epoch.logs)}, {"seconds", epoch.seconds}});
  }
  return Dump({{"format", kFormat},
               {"identity", state.identity},
               {"seed", state.seed},
               {"earlier_steps", state.earlier_steps},
               {"micro_batch", state.micro_batch},
               {"epoch", state.position.epoch},
               {"batch", state.position.batch},
               {"totals", TotalsToHex(state.totals)},
               {"seconds", state.seconds},
               {"history", std::move(history)}});
}

absl::StatusOr<RunState> ParseRunState(std::string_view text) {
  absl::Status damaged = absl::InvalidArgumentError("does not say how far training had come");
  RunState state;
  try {
    const Json json = Json::parse(text);
    const auto format = json.at("format").get<int64_t>();
    if (format < 1 || format > kFormat) {
      return absl::InvalidArgumentError("is from another release of Trainshed");
    }
    json.at("identity").get_to(state.identity);
    json.at("seed").get_to(state.seed);
    json.at("seconds").get_to(state.seconds);
    for (const auto& [key, count] : {std::pair("earlier_steps", &state.earlier_steps),
                                     {"micro_batch", &state.micro_batch},
                                     {"epoch", &state.position.epoch},
                                     {"batch", &state.position.batch}}) {
      if (!json.at(key).is_number_unsigned() || json.at(key).get<uint64_t>() >> 53 != 0) {
        return damaged;
      }
      json.at(key).get_to(*count);
    }
    std::optional<Totals> totals = TotalsFromHex(json.at("totals").get<std::string>(), format);
    if (!totals || state.micro_batch == 0) return damaged;
    state.totals = *std::move(totals);
    for (const Json& epoch : json.at("history")) {
      EpochRecord& record = state.history.emplace_back();
      epoch.at("seconds").get_to(record.seconds);
      for (const auto& [name, value] : epoch.at("logs").items())
        record.logs[name] = ToNumber(value);
    }
  } catch (const Json::exception&) {
    return damaged;
  }
  return state;
}

std::string FormatHistory(const RunState& state, int64_t steps, int64_t planned_host_bytes) {
  Json history = Json::object();
  Json seconds = Json::array();
  for (const EpochRecord& epoch : state.history) {
    for (const auto& [name, value] : epoch.logs) history[name].push_back(FromNumber(value));
    seconds.push_back(epoch.seconds);
  }
  return Dump({{"history", std::move(history)},
               {"epoch_seconds", std::move(seconds)},
               {"steps", steps},
               {"seed", state.seed},
               {"micro_batch", state.micro_batch},
               {"planned_host_bytes", planned_host_bytes}});
}

std::string FormatMetrics(const std::map<std::string, int64_t>& counts, const Logs& logs) {
  Json json = FromLogs(logs);
  for (const auto& [name, count] : counts) json[name] = count;
  return Dump(json);
}

}  // namespace trainshed::trainer
