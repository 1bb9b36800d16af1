#include "worker/park/moves.h"

#include "absl/strings/match.h"
#include "base/process.h"
#include "base/status_macros.h"
#include "worker/park/cuda_driver.h"

namespace trainshed::park {
namespace {

absl::StatusOr<CUprocessState> StateOf(pid_t process) {
  CUprocessState state = CU_PROCESS_STATE_FAILED;
  RETURN_IF_ERROR(CUDA(cuCheckpointProcessGetState, process, &state));
  return state;
}

absl::Status BringMemoryBack(pid_t process) {
  ASSIGN_OR_RETURN(const CUprocessState state, StateOf(process));
  if (state == CU_PROCESS_STATE_FAILED) return absl::DataLossError("the driver has given it up");
  CUcheckpointRestoreArgs none{};
  if (state != CU_PROCESS_STATE_CHECKPOINTED) return absl::OkStatus();
  return CUDA(cuCheckpointProcessRestore, process, &none);
}

absl::Status Unlock(pid_t process) {
  ASSIGN_OR_RETURN(const CUprocessState state, StateOf(process));
  CUcheckpointUnlockArgs none{};
  if (state != CU_PROCESS_STATE_LOCKED) return absl::OkStatus();
  return CUDA(cuCheckpointProcessUnlock, process, &none);
}

}  // namespace

std::vector<pid_t> FindCudaProcesses(const std::vector<pid_t>& processes) {
  std::vector<pid_t> found;
  for (const pid_t process : processes) {
    if (absl::StrContains(ReadProcFile(process, "maps"), "/libcuda.so") && StateOf(process).ok()) {
      found.push_back(process);
    }
  }
  return found;
}

absl::Status ParkProcesses(const std::vector<pid_t>& processes, unsigned lock_timeout_ms) {
  // All are locked first: a lock that fails is easy to undo, and a checkpoint is not.
  for (const pid_t process : processes) {
    CUcheckpointLockArgs arguments{.timeoutMs = lock_timeout_ms};
    RETURN_IF_ERROR(CUDA(cuCheckpointProcessLock, process, &arguments));
  }
  for (const pid_t process : processes) {
    CUcheckpointCheckpointArgs none{};
    RETURN_IF_ERROR(CUDA(cuCheckpointProcessCheckpoint, process, &none));
    ASSIGN_OR_RETURN(const CUprocessState state, StateOf(process));
    if (state != CU_PROCESS_STATE_CHECKPOINTED) {
      return absl::InternalError("the driver left its memory on the GPU");
    }
  }
  return absl::OkStatus();
}

absl::Status RestoreProcesses(const std::vector<pid_t>& processes) {
  // None runs until all have their memory, since one that did could take another's room.
  for (const auto step : {BringMemoryBack, Unlock}) {
    for (const pid_t process : processes) {
      absl::Status status = step(process);
      const std::optional<ProcessInfo> now = ReadProcess(process);
      if (!status.ok() && now && !now->dead) return status;
    }
  }
  return absl::OkStatus();
}

}  // namespace trainshed::park
