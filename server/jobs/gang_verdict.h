// Makes one ending of those of an attempt's workers. No I/O.
#pragma once

#include <optional>

#include "trainshed/store/v1/records.pb.h"

namespace trainshed::server {

// How the worker's own processes ended. Null if they have not.
const v1::AttemptResult* EndingOf(const store::v1::LiveWorker& worker);

bool FailedByItself(const v1::AttemptResult& result);
// Whether a rank has failed of something other than losing contact with the others.
bool IsCauseKnown(const store::v1::LiveAttempt& gang);

struct GangVerdict {
  // With the peaks of the fullest rank. Its summary does not name the rank yet.
  v1::AttemptResult result;
  // The rank that it is attributed to.
  std::optional<int> rank;
};

// Every worker must have an ending.
GangVerdict JudgeGang(const store::v1::LiveAttempt& gang);

// Once every worker has a result: that of the whole attempt, which may have just one. Each of its
// workers has `gpus`.
v1::AttemptResult ResultOfAttempt(const store::v1::LiveAttempt& live, int gpus);

// Fills in what became of each rank of a gang that has ended.
void DescribeRanks(const store::v1::LiveAttempt& gang, v1::Attempt& attempt);

}  // namespace trainshed::server
