#include "server/executor/kubernetes/json.h"

#include "absl/strings/str_split.h"

namespace trainshed::server::kubernetes {
namespace {

const Json& Null() {
  static const Json* const null = new Json();
  return *null;
}

}  // namespace

const Json& At(const Json& object, std::string_view path) {
  const Json* value = &object;
  for (const std::string_view key : absl::StrSplit(path, '.')) {
    const auto found = value->find(key);
    if (found == value->end()) return Null();
    value = &*found;
  }
  return *value;
}

std::string Text(const Json& object, std::string_view path) {
  const Json& value = At(object, path);
  return value.is_string() ? value.get<std::string>() : "";
}

const Json& Find(const Json& list, std::string_view key, std::string_view value) {
  for (const Json& item : list) {
    if (Text(item, key) == value) return item;
  }
  return Null();
}

void Overlay(Json& base, const Json& top) {
  if (top.is_null()) return;
  if (base.is_object() && top.is_object()) {
    for (const auto& [key, value] : top.items()) Overlay(base[key], value);
  } else if (base.is_array() && top.is_array()) {
    base.insert(base.end(), top.begin(), top.end());
  } else {
    base = top;
  }
}

}  // namespace trainshed::server::kubernetes
