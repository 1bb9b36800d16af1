#include "worker/guard/preload/trials.h"

#include <atomic>

#include "worker/guard/ledger.h"
#include "worker/guard/preload/seat.h"

namespace trainshed::guard {
namespace {

enum class Last : char { kAllocation, kQuery, kRefusal, kSecondRefusal };
constexpr int64_t kNoTrial = -1;

// What this process has lately done on one GPU. Threads that race here can only misjudge a peak.
struct Course {
  std::atomic<Last> last = Last::kAllocation;
  // While memory that is freed was a trial: what the job is still known to have needed.
  std::atomic<int64_t> needed_before = kNoTrial;
};

constinit Course courses[kMaxGpus];
constinit std::atomic<bool> inside_buffer = false;

void FallBack(int gpu, int64_t needed) {
  Tally& tally = *JobTally();
  tally.gpus[gpu].needed = needed;
  RaiseTo(tally.gpus[gpu].needed, Sum(tally, gpu, &Share::counted));
}

}  // namespace

void NoteQuery(int gpu) {
  Last allocation = Last::kAllocation;
  courses[gpu].last.compare_exchange_strong(allocation, Last::kQuery);
}

void NoteRefusal(int gpu, bool repeated) {
  Course& course = courses[gpu];
  inside_buffer = false;
  // After a first refusal a framework only drops its cache. After the second the program hears.
  if (repeated) {
    course.last = Last::kSecondRefusal;
    course.needed_before = 0;
    FallBack(gpu, 0);
  } else if (course.last != Last::kSecondRefusal) {
    course.last = Last::kRefusal;
  }
}

void NoteGrant(int gpu, int64_t size, bool repeated, bool piece) {
  Course& course = courses[gpu];
  if (piece && inside_buffer.exchange(true)) return;
  // The usual allocation writes nothing.
  if (course.last == Last::kAllocation && course.needed_before == kNoTrial) return;
  const Last last = course.last.exchange(Last::kAllocation);
  if (last == Last::kAllocation || (repeated && last != Last::kSecondRefusal)) {
    course.needed_before = kNoTrial;
    return;
  }
  Tally& tally = *JobTally();
  // It has given up the size that was refused, and this one may be another try.
  if (last != Last::kQuery) tally.gpus[gpu].needed = Sum(tally, gpu, &Share::counted) - size;
  course.needed_before = Sane(tally.gpus[gpu].needed);
}

void NoteBufferMapped() { inside_buffer = false; }

void NoteRelease(int gpu) {
  if (const int64_t needed = courses[gpu].needed_before; needed != kNoTrial) FallBack(gpu, needed);
}

}  // namespace trainshed::guard
