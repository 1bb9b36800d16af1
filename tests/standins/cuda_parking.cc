// The stand-in libcuda's checkpoint calls, with the states and failures that NVIDIA documents.
// Nothing is copied to the host: only the card's figures change.

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <string>
#include <utility>

#include "tests/standins/cuda_api.h"

namespace trainshed::standins {
namespace {

// What has been copied to each address. It is all the memory that the stand-in has.
std::map<CUdeviceptr, std::string>& Contents() {
  static auto* const contents = new std::map<CUdeviceptr, std::string>;
  return *contents;
}

bool IsStopped(pid_t pid) {
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), line);
  return line.find(") T ") != std::string::npos;
}

// Takes the process out of the state `from`. `move` returns the call's result.
template <typename Move>
CUresult Transition(int pid, ProcessState from, Move move) {
  if (!Cuda().initialized()) return CUDA_ERROR_NOT_INITIALIZED;
  // A thread of the process itself does the work.
  while (IsStopped(pid)) usleep(2000);
  CUresult result = CUDA_SUCCESS;
  const bool known = Ledger::OfThisProcess()->ChangeProcess(pid, [&](Card& card, Holder& holder) {
    if (result != CUDA_SUCCESS) return;
    if (card.settings.parking == kAbsent) {
      result = CUDA_ERROR_NOT_SUPPORTED;
    } else {
      result = holder.state == from ? move(card, holder) : CUDA_ERROR_ILLEGAL_STATE;
    }
  });
  return known ? result : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult Enter(ProcessState state, Holder& holder) {
  holder.state = state;
  return state == kFailed ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the vendor's names are not
// ours.
extern "C" {

CUresult cuCheckpointProcessGetState(int pid, CUprocessState* state) {
  const bool known = Ledger::OfThisProcess()->ChangeProcess(
      pid, [&](Card&, Holder& holder) { *state = static_cast<CUprocessState>(holder.state); });
  return known ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuCheckpointProcessLock(int pid, CUcheckpointLockArgs* /*arguments*/) {
  return Transition(pid, kRunning, [](Card& card, Holder& holder) {
    return card.settings.parking == kBusy ? CUDA_ERROR_NOT_READY : Enter(kLocked, holder);
  });
}

CUresult cuCheckpointProcessCheckpoint(int pid, CUcheckpointCheckpointArgs* /*arguments*/) {
  while (true) {
    const CUresult result = Transition(pid, kLocked, [](Card& card, Holder& holder) {
      const Parking parking = card.settings.parking;
      if (parking == kHangs) return CUDA_ERROR_NOT_READY;
      if (parking == kRefuses) return CUDA_ERROR_OUT_OF_MEMORY;
      if (parking == kBreaks || holder.managed > 0 || holder.exchanged)
        return Enter(kFailed, holder);
      holder.parked = std::exchange(holder.bytes, 0);
      holder.busy_until_ms = 0;
      return Enter(kCheckpointed, holder);
    });
    if (result != CUDA_ERROR_NOT_READY) return result;
    usleep(2000);
  }
}

CUresult cuCheckpointProcessRestore(int pid, CUcheckpointRestoreArgs* /*arguments*/) {
  return Transition(pid, kCheckpointed, [](Card& card, Holder& holder) {
    if (holder.parked > card.settings.total - card.settings.reserved - card.used) {
      ++card.refusals;
      return Enter(kFailed, holder);
    }
    if (card.settings.parking == kBreaks) return Enter(kFailed, holder);
    holder.bytes = std::exchange(holder.parked, 0);
    holder.corrupted = card.settings.parking == kCorrupts;
    card.peak = std::max(card.peak, card.used + holder.bytes);
    return Enter(kLocked, holder);
  });
}

CUresult cuCheckpointProcessUnlock(int pid, CUcheckpointUnlockArgs* /*arguments*/) {
  return Transition(pid, kLocked, [](Card&, Holder& holder) { return Enter(kRunning, holder); });
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void* from, size_t size) {
  Contents()[to].assign(static_cast<const char*>(from), size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH_v2(void* to, CUdeviceptr from, size_t size) {
  std::string content = Contents()[from];
  Ledger::OfThisProcess()->ChangeProcess(getpid(), [&](Card&, Holder& holder) {
    if (holder.corrupted) content.resize(content.size() / 2);
  });
  content.resize(size);
  content.copy(static_cast<char*>(to), size);
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* shared, CUdeviceptr /*address*/) {
  *shared = {};
  Ledger::OfThisProcess()->ChangeProcess(getpid(),
                                         [](Card&, Holder& holder) { holder.exchanged = true; });
  return CUDA_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace trainshed::standins
