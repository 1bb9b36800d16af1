// Tells the memory that a program needs from what it only tries, by the order of its calls. cuDNN's
// search asks what is free, takes that, and gives it back before it allocates again. A search for a
// batch size allocates until it is refused, and then goes on with less. Everything here needs an
// tally, and takes no lock.
#pragma once

#include <cstdint>

namespace trainshed::guard {

// The program has asked how much is free.
void NoteQuery(int gpu);
// `repeated`: it was lately refused the same size.
void NoteRefusal(int gpu, bool repeated);
// An allocation has been charged, and is about to be made. `repeated` is as above. The pieces of
// one buffer count as one allocation, until NoteBufferMapped.
void NoteGrant(int gpu, int64_t size, bool repeated, bool piece);
void NoteBufferMapped();
// The job's count has fallen.
void NoteRelease(int gpu);

}  // namespace trainshed::guard
