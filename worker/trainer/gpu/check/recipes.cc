#include "worker/trainer/gpu/check/recipes.h"

namespace trainshed::trainer::gpu {

std::span<const Recipe> Recipes() {
  static const auto* const recipes = [] {
    auto* all = new std::vector<Recipe>;
    for (const auto& some :
         {ProductRecipes(), ArrayRecipes(), SequenceRecipes(), TrainingRecipes()}) {
      all->insert(all->end(), some.begin(), some.end());
    }
    return all;
  }();
  return *recipes;
}

}  // namespace trainshed::trainer::gpu
