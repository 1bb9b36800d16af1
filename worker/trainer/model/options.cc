#include "worker/trainer/model/options.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace trainshed::trainer {
namespace {

constexpr size_t kLongestName = 80;

constexpr std::pair<std::string_view, Activation> kActivations[] = {
    {"linear", {ActivationKind::kLinear}},
    {"relu", {ActivationKind::kRelu}},
    {"tanh", {ActivationKind::kTanh}},
    {"sigmoid", {ActivationKind::kSigmoid}},
    {"leaky_relu", {ActivationKind::kLeakyRelu, 0.2f}},
    {"relu6", {ActivationKind::kRelu6}},
    {"elu", {ActivationKind::kElu, 1}},
    {"selu", {ActivationKind::kSelu}},
    {"softplus", {ActivationKind::kSoftplus}},
    {"softsign", {ActivationKind::kSoftsign}},
    {"hard_sigmoid", {ActivationKind::kHardSigmoid}},
    {"exponential", {ActivationKind::kExponential}},
    {"silu", {ActivationKind::kSilu}},
    {"swish", {ActivationKind::kSilu}},
    {"gelu", {ActivationKind::kGelu}},
    {"mish", {ActivationKind::kMish}},
    {"hard_silu", {ActivationKind::kHardSilu}},
    {"hard_swish", {ActivationKind::kHardSilu}},
};

}  // namespace

bool Json::null() const { return value_ == nullptr || value_->is_null(); }

bool Json::is_list() const {
  return !null() && (value_->is_array() || (*this)["class_name"].text() == "__tuple__");
}

bool Json::is_object() const { return !null() && value_->is_object(); }

std::optional<bool> Json::flag() const {
  if (null() || !value_->is_boolean()) return std::nullopt;
  return value_->get<bool>();
}

std::optional<double> Json::number() const {
  if (null() || !value_->is_number()) return std::nullopt;
  return value_->get<double>();
}

std::optional<int64_t> Json::integer() const {
  if (null() || !value_->is_number_integer() ||
      std::abs(value_->get<double>()) > std::numeric_limits<int32_t>::max()) {
    return std::nullopt;
  }
  return value_->get<int64_t>();
}

std::string_view Json::text() const {
  if (null() || !value_->is_string()) return {};
  return value_->get_ref<const std::string&>();
}

Json Json::operator[](std::string_view key) const {
  if (!is_object()) return {};
  const auto found = value_->find(key);
  return found == value_->end() ? Json() : Json(*found);
}

std::vector<std::string_view> Json::keys() const {
  std::vector<std::string_view> keys;
  if (!is_object()) return keys;
  for (auto entry = value_->begin(); entry != value_->end(); ++entry) {
    keys.emplace_back(entry.key());
  }
  return keys;
}

std::vector<Json> Json::items() const {
  std::vector<Json> items;
  const Json list = is_object() && is_list() ? (*this)["config"]["value"] : *this;
  if (list.null() || !list.value_->is_array()) return items;
  for (const nlohmann::json& item : *list.value_) items.emplace_back(item);
  return items;
}

std::string Json::Describe() const {
  if (null()) return "None";
  if (flag()) return *flag() ? "True" : "False";
  if (number()) return absl::StrCat(*number());
  if (is_list()) {
    std::string out;
    for (const Json& item : items()) {
      if (out.size() > kLongestName) break;
      absl::StrAppend(&out, out.empty() ? "" : ", ", item.is_list() ? "..." : item.Describe());
    }
    return absl::StrCat("(", out, ")");
  }
  if (!is_object()) return Printable(text(), kLongestName);
  const std::string_view type = (*this)["class_name"].text();
  if (type == "function") return Printable((*this)["config"].text(), kLongestName);
  return type.empty() ? "{...}" : Printable(type, kLongestName);
}

Options::Options(Json object, std::string_view noun, std::string_view module)
    : config_(object["config"]),
      class_name_(object["class_name"].text()),
      name_(Printable(config_["name"].text(), kLongestName)),
      subject_(absl::StrCat("the ", Printable(class_name_, kLongestName), " ", noun)),
      read_({"name"}) {
  if ((noun == "layer" || noun == "operation") && !name_.empty())
    absl::StrAppend(&subject_, " '", name_, "'");
  if (class_name_.empty() || !config_.is_object()) {
    status_ = absl::InvalidArgumentError(absl::StrCat("the model has a damaged ", noun));
  } else if (const std::string_view from = object["module"].text(); from != module) {
    if (!from.starts_with("keras.")) absl::StrAppend(&subject_, ", which is not Keras's own");
    RefuseClass();
  }
}

Json Options::Get(std::string_view key) {
  read_.emplace(key);
  return config_[key];
}

bool Options::Flag(std::string_view key, bool otherwise) {
  const Json value = Get(key);
  if (!value.null() && !value.flag()) InvalidOption(key);
  return value.flag().value_or(otherwise);
}

double Options::Number(std::string_view key, double otherwise) {
  const Json value = Get(key);
  if (value.null()) return otherwise;
  if (value.number() && std::abs(*value.number()) <= std::numeric_limits<float>::max()) {
    return *value.number();
  }
  RefuseOption(key);
  return otherwise;
}

float Options::Float(std::string_view key, double otherwise) {
  return static_cast<float>(Number(key, otherwise));
}

float Options::Fraction(std::string_view key, double otherwise) {
  const float value = Float(key, otherwise);
  if (value >= 0 && value < 1) return value;
  RefuseOption(key);
  return 0;
}

int32_t Options::Positive(std::string_view key) {
  const int64_t value = Get(key).integer().value_or(0);
  if (value > 0) return static_cast<int32_t>(value);
  InvalidOption(key);
  return 1;
}

std::vector<int32_t> Options::Positives(std::string_view key, int count, int32_t otherwise) {
  const Json value = Get(key);
  std::vector<int32_t> values(count, otherwise);
  if (value.null() && otherwise > 0) return values;
  const std::vector<Json> items = value.is_list() ? value.items() : std::vector(count, value);
  for (int i = 0; i < count; ++i) {
    const int64_t item = std::ssize(items) == count ? items[i].integer().value_or(0) : 0;
    if (item < 1) InvalidOption(key);
    values[i] = static_cast<int32_t>(std::max<int64_t>(item, 1));
  }
  return values;
}

std::vector<int64_t> Options::Integers(std::string_view key) {
  const Json value = Get(key);
  std::vector<int64_t> values;
  for (const Json& item : value.is_list() ? value.items() : std::vector{value}) {
    if (!item.integer()) RefuseOption(key);
    values.push_back(item.integer().value_or(0));
  }
  return values;
}

int Options::Choice(std::string_view key, std::initializer_list<std::string_view> choices) {
  const Json value = Get(key);
  const auto* found = std::ranges::find(choices, value.text());
  if (found != choices.end()) return static_cast<int>(found - choices.begin());
  if (!value.null()) RefuseOption(key);
  return 0;
}

Activation Options::ActivationOf(std::string_view key) {
  const Json value = Get(key);
  for (const auto& [name, activation] : kActivations) {
    if (name == value.text()) return activation;
  }
  if (!value.null()) RefuseOption(key);
  return {};
}

void Options::Ignore(std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) Get(key);
}

void Options::RefuseIfSet(std::string_view key) {
  if (Flag(key, false)) RefuseOption(key);
}

void Options::RefuseOption(std::string_view key) {
  Refuse(absl::StrCat(Printable(key, kLongestName), "=", config_[key].Describe()));
}

void Options::RefuseClass() {
  status_.Update(
      absl::UnimplementedError(absl::StrCat("the built-in trainer does not support ", subject_)));
}

void Options::Refuse(std::string_view what) {
  status_.Update(absl::UnimplementedError(
      absl::StrCat("the built-in trainer does not support ", what, " in ", subject_)));
}

void Options::Invalid(std::string_view problem) {
  status_.Update(absl::InvalidArgumentError(absl::StrCat(subject_, " ", problem)));
}

void Options::InvalidOption(std::string_view key) {
  Invalid(absl::StrCat("cannot have ", key, "=", config_[key].Describe()));
}

absl::Status Options::Finish() {
  for (const std::string_view key : config_.keys()) {
    if (status_.ok() && !read_.contains(key) && !config_[key].null()) RefuseOption(key);
  }
  return status_;
}

std::string SnakeCase(std::string_view name) {
  std::string out;
  for (size_t i = 0; i < name.size(); ++i) {
    const bool starts_word = i > 0 && absl::ascii_isupper(name[i]) &&
                             (absl::ascii_islower(name[i - 1]) ||
                              (i + 1 < name.size() && absl::ascii_islower(name[i + 1])));
    if (starts_word) out += '_';
    out += absl::ascii_tolower(name[i]);
  }
  return out;
}

}  // namespace trainshed::trainer
