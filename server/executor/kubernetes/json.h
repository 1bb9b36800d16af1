// Reads Kubernetes' objects, in which any field may be missing, without throwing.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace trainshed::server::kubernetes {

using Json = nlohmann::json;

// The value at a path such as "status.phase", or null.
const Json& At(const Json& object, std::string_view path);
// The same, or empty if it is not a string.
std::string Text(const Json& object, std::string_view path);
// The item of `list` whose `key` is `value`, or null.
const Json& Find(const Json& list, std::string_view key, std::string_view value);

// Objects are merged and lists are joined. Any other value of `top` replaces that of `base`.
void Overlay(Json& base, const Json& top);

}  // namespace trainshed::server::kubernetes
