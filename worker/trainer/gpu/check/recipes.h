// No operation is given another's output where rounding could tip it over a kink or a tie, so two
// sound backends always agree.
#pragma once

#include <vector>

#include "worker/trainer/gpu/check/trial.h"

namespace trainshed::trainer::gpu {

std::vector<Recipe> ProductRecipes();
std::vector<Recipe> ArrayRecipes();
std::vector<Recipe> SequenceRecipes();
std::vector<Recipe> TrainingRecipes();

}  // namespace trainshed::trainer::gpu
