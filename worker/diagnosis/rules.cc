#include "worker/diagnosis/rules.h"

namespace trainshed::worker {

std::vector<const Rule*> AllRules() {
  std::vector<const Rule*> rules;
  for (const auto table :
       {TrainerRules(), NoiseRules(), ResourceRules(), OperationRules(), DeviceRules(),
        CollectiveRules(), SurroundingRules(), ProgramRules(), VocabularyRules()}) {
    for (const Rule& rule : table) rules.push_back(&rule);
  }
  return rules;
}

}  // namespace trainshed::worker
