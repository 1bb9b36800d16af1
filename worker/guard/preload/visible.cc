#include "worker/guard/preload/visible.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>
#include <utility>

#include "worker/guard/preload/driver.h"
#include "worker/guard/preload/seat.h"

namespace trainshed::guard {
namespace {

// More than any machine has GPUs.
constexpr int kLongestList = 64;

struct Numbers {
  int values[kLongestList] = {};
  int count = 0;

  int Find(int number) const {
    return static_cast<int>(std::find(values, values + count, number) - values);
  }
};

// As in a driver, the list ends at the first entry that is no number.
Numbers Parse(const char* list) {
  Numbers numbers;
  while (list != nullptr && numbers.count < kLongestList) {
    list += std::strspn(list, " ");
    if (*list < '0' || *list > '9') break;
    const long number = std::min(std::strtol(list, nullptr, 10), 1L << 20);
    if (numbers.Find(static_cast<int>(number)) == numbers.count) {
      numbers.values[numbers.count++] = static_cast<int>(number);
    }
    list = std::strchr(list, ',');
    if (list != nullptr) ++list;
  }
  return numbers;
}

// The job's GPUs, by the machine's numbers. Set while the guard is loaded, and never again.
constinit Numbers own;
constinit bool own_are_amd = false;

int SetVariable(const char* name, const char* value, int overwrite = 1) {
  using Setenv = int (*)(const char*, const char*, int);
  static constinit std::atomic<Setenv> next = nullptr;
  if (next == nullptr) next = reinterpret_cast<Setenv>(FindNext("setenv"));
  return next.load()(name, value, overwrite);
}

// Writes the chosen GPUs with commas between them. `print` is given a place and an index.
template <typename Print>
void Join(const GpuChoice& choice, std::span<char> text, Print print) {
  text[0] = '\0';
  for (int place = 0; place < choice.count; ++place) {
    if (place > 0) std::strncat(text.data(), ",", 2);
    print(text.subspan(std::strlen(text.data())), choice.gpus[place]);
  }
}

// HIP reads its variables at whichever call comes first, so they have to be right at all times.
// Both get the same list, since HIP would not look at CUDA's beside its own.
int SetHipVariables(const char* list) {
  char numbers[kMaxGpus * 12];
  if (const std::optional<GpuChoice> choice = ChooseGpus(list)) {
    Join(*choice, numbers, [](std::span<char> text, int gpu) {
      std::snprintf(text.data(), text.size(), "%d", own.values[gpu]);
    });
    list = numbers;
  }
  return SetVariable(kHipVariable, list) != 0 ? -1 : SetVariable(kCudaVariable, list);
}

// At load, since a program may clear its environment before it turns to the GPU.
__attribute__((constructor)) void RememberOwnGpus() {
  const char* text = std::getenv(kGpusVariable);
  const char* colon = text == nullptr ? nullptr : std::strchr(text, ':');
  if (colon == nullptr) return;
  own = Parse(colon + 1);
  own.count = std::min(own.count, kMaxGpus);
  own_are_amd = own.count > 0 && std::strncmp(text, "hip:", 4) == 0;
  if (!own_are_amd) return;
  // Whichever the program that started this one has changed.
  const char* hip = std::getenv(kHipVariable);
  const bool untouched = hip == nullptr || std::strcmp(hip, colon + 1) == 0;
  SetHipVariables(untouched ? std::getenv(kCudaVariable) : hip);
}

}  // namespace

std::optional<GpuChoice> ChooseGpus(const char* list) {
  const Numbers named = list == nullptr ? own : Parse(list);
  if (own.count == 0 || named.count == 0) return std::nullopt;
  // A small number is a place in the job's list, and a larger one may be the machine's number for
  // one of them. The server orders the list so that the two never disagree.
  int gpus[kLongestList];
  bool taken[kMaxGpus + 1] = {};
  for (int i = 0; i < named.count; ++i) {
    gpus[i] = named.values[i] < own.count ? named.values[i] : own.Find(named.values[i]);
    if (std::exchange(taken[gpus[i]], true)) gpus[i] = own.count;
  }
  GpuChoice choice;
  for (int i = 0; i < named.count; ++i) {
    // Any other number was written for another machine, and gets a GPU that is still unnamed.
    for (int step = 0; gpus[i] == own.count && step < own.count; ++step) {
      const int gpu = (named.values[i] + step) % own.count;
      if (!std::exchange(taken[gpu], true)) gpus[i] = gpu;
    }
    if (gpus[i] != own.count) choice.gpus[choice.count++] = gpus[i];
  }
  return choice;
}

CudaGpusByUuid::CudaGpusByUuid() {
  const char* list = std::getenv(kCudaVariable);
  // A job on AMD's GPUs has their numbers in the variable, and none of NVIDIA's.
  const std::optional<GpuChoice> choice = own_are_amd ? GpuChoice() : ChooseGpus(list);
  if (!choice) return;
  before_ = list == nullptr ? nullptr : strdup(list);
  if (list != nullptr && before_ == nullptr) return;
  char ids[kMaxGpus * (kMaxIdLength + 2)];
  Join(*choice, ids, [](std::span<char> text, int gpu) {
    std::snprintf(text.data(), text.size(), "%.*s", kMaxIdLength, JobTally()->gpus[gpu].id);
  });
  changed_ = SetVariable(kCudaVariable, ids) == 0;
}

CudaGpusByUuid::~CudaGpusByUuid() {
  if (changed_ && before_ != nullptr) SetVariable(kCudaVariable, before_);
  if (changed_ && before_ == nullptr) unsetenv(kCudaVariable);
  std::free(before_);
}

}  // namespace trainshed::guard

// What Python calls for an assignment to os.environ.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" __attribute__((visibility("default"))) int setenv(const char* name, const char* value,
                                                             int overwrite) noexcept {
  namespace guard = trainshed::guard;
  const bool chooses_gpus =
      guard::own_are_amd && overwrite != 0 &&
      (std::strcmp(name, guard::kHipVariable) == 0 || std::strcmp(name, guard::kCudaVariable) == 0);
  return chooses_gpus ? guard::SetHipVariables(value) : guard::SetVariable(name, value, overwrite);
}
