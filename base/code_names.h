// Which files are a job's code, going by their names. The tracer includes this, so it needs no
// C++ runtime.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

namespace trainshed {

inline bool IsSourceName(std::string_view name) {
  static constexpr auto kEnds = std::to_array<std::string_view>(
      {".py",  ".pyx", ".pxd", ".ipynb", ".sh",  ".bash", ".zsh",    ".R",
       ".r",   ".jl",  ".lua", ".js",    ".pl",  ".sql",  ".c",      ".cc",
       ".cpp", ".h",   ".hpp", ".cu",    ".cuh", ".hip",  "Makefile"});
  return std::ranges::any_of(kEnds, [&](std::string_view end) { return name.ends_with(end); });
}

inline bool IsConfigName(std::string_view name) {
  static constexpr auto kEnds = std::to_array<std::string_view>(
      {".json", ".jsonnet", ".libsonnet", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf",
       ".config", ".gin", ".env", ".args", ".txt", ".prototxt", ".pbtxt", ".jinja", ".j2"});
  return std::ranges::any_of(kEnds, [&](std::string_view end) { return name.ends_with(end); });
}

}  // namespace trainshed
