// Decides whether an allocation goes ahead, waits or is refused. Everything here needs a tally.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace trainshed::guard {

enum class Extent {
  kWhole,
  // A program makes one large buffer of many pieces, and gives them all back if one is refused.
  kPiece,
  // From a pool, which the guard has trimmed, so a refusal would not make the program flush.
  kPooled,
};

// Counts `size` against one of the job's GPUs, waiting if the limits say so. Returns the job's new
// count, or nothing if the allocation is refused. Within budget it makes no system call and waits
// for no other process.
std::optional<int64_t> Charge(int gpu, int64_t size, Extent extent = Extent::kWhole);
// Whether Charge would go ahead at once.
bool Fits(int gpu, int64_t size);
void Refund(int gpu, int64_t size);
// Counts what the driver has given already, whatever the limits.
void ChargeAnyway(int gpu, int64_t size);

// Records that more, or less, of what is counted is missing from the driver's figure for this
// process.
void NoteUnlisted(int gpu, int64_t change);

// Records a count that Charge returned, once the driver has really given the memory.
void NotePeak(int gpu, int64_t count);

// Lowers the driver's figures: the total to the most that the job could ever have, and what is free
// to what it could get now. Either may be null.
void LimitFigures(int gpu, size_t* free, size_t* total);

}  // namespace trainshed::guard
