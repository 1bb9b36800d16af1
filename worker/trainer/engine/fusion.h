// Finds the neighbours in a model's graph that are cheaper together than apart.
#pragma once

#include <vector>

#include "worker/trainer/model/model.h"

namespace trainshed::trainer {

// Points into the model, which must outlive it.
class Fusion {
 public:
  explicit Fusion(const Model& model);

  // The Activate that a Dense or Convolution applies as it writes its output, or null.
  const Node* EpilogueOf(const Node& node) const;
  bool IsEpilogue(const Node& node) const;

  // Whether all that reads a Convolution's result, after its epilogue, is a max pool next in line.
  bool OnlyPooled(const Node& convolution) const;

  // Whether the tensor's one reader may write its own output over it: no backward pass reads it,
  // and it shares its buffer with no tensor that is still needed.
  bool IsSpare(TensorId tensor) const;

  // Whether all that reads the node's result takes the batch's mean away, and the node's bias with
  // it.
  bool CancelsBias(const Node& node) const;

  // What comes before a max pool and feeds nothing else. Only the pixels that the pool picked have
  // a gradient, so these do their backward work on its output, which is smaller.
  struct BeforePool {
    const Node* activate = nullptr;
    const Node* convolution = nullptr;  // Before `activate`, if there is one.
  };
  BeforePool Before(const Node& pool) const;

 private:
  // Null unless the tensor has exactly one reader.
  const Node* SoleReader(TensorId tensor) const;

  std::vector<const Node*> producers_;
  std::vector<std::vector<const Node*>> readers_;
};

}  // namespace trainshed::trainer
