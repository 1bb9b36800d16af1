// The two kinds of built-in job: the trainer alone, and a program that drives it.
#pragma once

#include <algorithm>

#include "base/trainer_protocol.h"
#include "trainshed/v1/spec.pb.h"

namespace trainshed {

// The place in the command of the word that stands for the trainer. The words after it are the
// trainer's arguments. It is the command's size if there is none.
inline int TrainerPlace(const v1::JobSpec& spec) {
  return static_cast<int>(std::ranges::find(spec.command(), kTrainerProgram) -
                          spec.command().begin());
}

// It runs none of the user's code, and needs no Python.
inline bool IsTrainerAlone(const v1::JobSpec& spec) {
  return spec.built_in() && TrainerPlace(spec) == 0;
}

// Its command starts the trainer as a child, and feeds it.
inline bool DrivesTrainer(const v1::JobSpec& spec) {
  return spec.built_in() && TrainerPlace(spec) > 0;
}

}  // namespace trainshed
