// Jobs, devices and the server as people read them. Users' text is made printable.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "trainshed/v1/job_service.pb.h"
#include "trainshed/v1/user_service.pb.h"

namespace trainshed {

// Quoted only if a shell would need that.
std::string QuoteWord(std::string_view word);
// "queued".
std::string StateWord(const v1::Job& job);
// The start of its name, or of its command.
std::string JobLabel(const v1::Job& job);
// "host_oom".
std::string CauseWord(v1::Cause cause);
// "3 files (1.5 MiB)".
std::string FormatResults(const v1::Results& results);
// Quoted as a shell would need it.
std::string FormatCommand(const v1::JobSpec& spec);

// With a column for `metric`, if one is named.
std::string FormatJobList(const std::vector<v1::Job>& jobs, absl::Time now,
                          std::string_view metric = "");
std::string FormatJob(const v1::Job& job, absl::Time now, absl::TimeZone zone);
// A column for each parameter and for the first few metrics, of which `metric` is the first.
std::string FormatRuns(const v1::Group& group, const std::vector<v1::Job>& runs, absl::Time now,
                       std::string_view metric);
std::string FormatGroup(const v1::Group& group, const std::vector<v1::Job>& failed, absl::Time now,
                        absl::TimeZone zone);
std::string FormatDevices(const std::vector<v1::Device>& devices);
std::string FormatServer(const v1::ServerInfo& server, absl::Time now);
std::string FormatUsers(const std::vector<v1::User>& users, absl::TimeZone zone);
std::string FormatProtections(const v1::ServerInfo& server);

}  // namespace trainshed
