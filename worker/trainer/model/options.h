// Reads the options of one serialized Keras object, and notices any that nobody read.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "worker/trainer/backend/ops.h"

namespace trainshed::trainer {

// A view of parsed JSON that no question can crash: what is missing, or of another type, is null.
class Json {
 public:
  Json() = default;
  explicit Json(const nlohmann::json& value) : value_(&value) {}

  bool null() const;
  bool is_list() const;
  bool is_object() const;
  std::optional<bool> flag() const;
  std::optional<double> number() const;
  std::optional<int64_t> integer() const;  // Within 32 bits.
  std::string_view text() const;           // Empty unless it is a string.

  Json operator[](std::string_view key) const;
  std::vector<std::string_view> keys() const;
  // Of a list, or of a tuple as Keras writes it.
  std::vector<Json> items() const;

  // Short, and safe to show.
  std::string Describe() const;

 private:
  const nlohmann::json* value_ = nullptr;
};

// The first problem is kept for Finish, and until then every reader returns a harmless value.
class Options {
 public:
  // `object` is {"module": ..., "class_name": ..., "config": {...}}, and `noun` says what it is:
  // "layer". It is refused unless it is one of Keras's own, from `module`.
  Options(Json object, std::string_view noun, std::string_view module);

  std::string_view class_name() const { return class_name_; }
  const std::string& name() const { return name_; }

  // Each marks the option as read. One that is absent or null gives the default.
  Json Get(std::string_view key);
  bool Flag(std::string_view key, bool otherwise);
  double Number(std::string_view key, double otherwise);
  float Float(std::string_view key, double otherwise);
  float Fraction(std::string_view key, double otherwise);  // In [0, 1).
  int32_t Positive(std::string_view key);
  // `count` positive integers, or one for them all.
  std::vector<int32_t> Positives(std::string_view key, int count, int32_t otherwise);
  // A list of integers, or one.
  std::vector<int64_t> Integers(std::string_view key);
  // The index of the option's text, where the first is the default.
  int Choice(std::string_view key, std::initializer_list<std::string_view> choices);
  Activation ActivationOf(std::string_view key);

  // For options that make no difference to what is computed.
  void Ignore(std::initializer_list<std::string_view> keys);
  // Refuses the option if it is true.
  void RefuseIfSet(std::string_view key);

  void RefuseOption(std::string_view key);
  void RefuseClass();
  // `what` completes "... does not support": "a mask".
  void Refuse(std::string_view what);
  void Invalid(std::string_view problem);
  void Fail(const absl::Status& status) { status_.Update(status); }

  const absl::Status& status() const { return status_; }
  // Also refuses any option that is not null and was not read.
  absl::Status Finish();

 private:
  void InvalidOption(std::string_view key);

  Json config_;
  std::string_view class_name_;
  std::string name_;
  std::string subject_;
  std::set<std::string, std::less<>> read_;
  absl::Status status_;
};

// "max_pooling2d" for "MaxPooling2D", as Keras names its objects and HDF5 groups.
std::string SnakeCase(std::string_view name);

}  // namespace trainshed::trainer
