#pragma once

#include <algorithm>
#include <map>
#include <string>

#include "base/units.h"
#include "scheduler/job.h"
#include "scheduler/readings.h"

namespace trainshed::scheduler {

// The bookkeeping of one device's memory. An attempt is charged the larger of its budget and its
// use: free memory alone misleads, since jobs allocate late. It can be rebuilt from the live
// attempts.
class Ledger {
 public:
  explicit Ledger(DeviceLimits limits) : limits_(limits), reading_{.available = limits.total} {}

  // Opens the job's entry if it has none.
  void SetBudget(JobId job, Bytes budget);
  void SetUse(JobId job, Bytes used);
  void Close(JobId job);
  // What is in use beyond the entries' present use is attributed to other programs.
  void Measure(Reading reading);
  // For a device on which other programs' memory is worked out in another way.
  void Measure(Reading reading, Bytes others);
  void SetLimits(DeviceLimits limits) { limits_ = limits; }

  const DeviceLimits& limits() const { return limits_; }
  const Reading& reading() const { return reading_; }
  Bytes others() const { return others_; }
  Bytes charged() const { return charged_; }
  Bytes used() const { return used_; }
  Bytes ChargeOf(JobId job) const { return entries_.at(job).Charge(); }
  Bytes UseOf(JobId job) const { return entries_.at(job).used; }

  // What would be available if no other program held anything.
  Bytes Capacity() const;
  // What jobs may have in all, now.
  Bytes Offered() const;
  // Negative when other programs have taken what was already promised.
  Bytes Free() const { return Offered() - charged_; }

  // "other programs hold 12 GiB, most of all firefox (pid 12, 9 GiB)".
  std::string DescribeOthers() const;

 private:
  struct Entry {
    Bytes budget = 0;
    Bytes used = 0;

    Bytes Charge() const { return std::max(budget, used); }
  };

  void Replace(Entry& entry, Entry replacement);

  DeviceLimits limits_;
  Reading reading_;
  std::map<JobId, Entry> entries_;
  Bytes others_ = 0;
  Bytes charged_ = 0;
  Bytes used_ = 0;
};

}  // namespace trainshed::scheduler
