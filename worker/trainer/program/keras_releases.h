// What older releases of Keras leave out of their files, or train differently.
#pragma once

#include "absl/status/status.h"
#include "worker/trainer/files/keras_file.h"
#include "worker/trainer/model/model.h"

namespace trainshed::trainer {

// Both fail with Unimplemented, and say how to save the model again. A file that does not name its
// release passes.

// Checks that the file's release saves every option that the trainer reads.
absl::Status CheckFileIsComplete(const KerasFile& file);

// Makes `model` train as the file's release would train it, or fails.
absl::Status FollowKerasRelease(const KerasFile& file, Model& model);

}  // namespace trainshed::trainer
