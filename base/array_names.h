// How an array on the trainer's command line says which input or output of the model it is for.
#pragma once

#include <optional>
#include <string>

#include "base/file.h"
#include "base/trainer_protocol.h"

namespace trainshed {

struct NamedArray {
  std::optional<std::string> name;
  std::string path;
};

// Reads "NAME=PATH", unless a file has that whole name. Keras allows no slash in a name.
inline NamedArray SplitArrayName(const std::string& word) {
  const size_t mark = word.find_first_of("=/");
  if (mark == 0 || mark == std::string::npos || word[mark] == '/' ||
      Exists(SplitArrayPath(word).file)) {
    return {std::nullopt, word};
  }
  return {word.substr(0, mark), word.substr(mark + 1)};
}

}  // namespace trainshed
