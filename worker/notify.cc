#include "worker/notify.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/cache_layout.h"
#include "base/rpc/web_address.h"
#include "base/status_macros.h"
#include "httplib.h"
#include "nlohmann/json.hpp"
#include "worker/assignment.h"
#include "worker/authorities.h"

namespace trainshed::worker {
namespace {

constexpr int kMostPosts = 8;
constexpr time_t kSecondsToAnswer = 20;

// Slack shows "text", in which these three characters would be markup. ntfy shows what the
// template in the headers picks out.
httplib::Request RequestFor(const v1::Notification& notification, const WebAddress& address) {
  const std::string& text = notification.text();
  const nlohmann::json body = {
      {"text", absl::StrReplaceAll(text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}})},
      {"mrkdwn", false},
      {"message", text}};
  httplib::Request request;
  request.method = "POST";
  request.path = address.path;
  request.headers = {
      {"Content-Type", "application/json"}, {"X-Template", "yes"}, {"X-Message", "{{.message}}"}};
  request.body = body.dump();
  return request;
}

// Returns the outcome for Job.notification, which never quotes the URL.
std::string Post(const v1::Notification& notification, const WebAddress& address) {
  httplib::Client client(address.origin);
  client.set_path_encode(false);
  const std::string& trusted = notification.trusted_file();
  client.set_ca_cert_path(trusted.empty() ? SystemAuthorities() : trusted);
  client.set_connection_timeout(kSecondsToAnswer);
  client.set_max_timeout(std::chrono::seconds(2 * kSecondsToAnswer));
  if (!address.login.empty()) {
    const std::pair<std::string, std::string> login =
        absl::StrSplit(address.login, absl::MaxSplits(':', 1));
    client.set_basic_auth(httplib::decode_uri_component(login.first),
                          httplib::decode_uri_component(login.second));
  }
  httplib::Request request = RequestFor(notification, address);
  for (int posts = 1;; ++posts) {
    int status = 0;
    // The status says all, and the rest of an answer could be of any size.
    request.response_handler = [&](const httplib::Response& response) {
      status = response.status;
      return false;
    };
    // The library counts its time limit from here, and `send` does not set it.
    request.start_time_ = std::chrono::steady_clock::now();
    const httplib::Result result = client.send(request);
    if (result) status = result->status;
    if (status >= 200 && status < 300) return "sent";
    // Only what has surely not arrived is sent again.
    const httplib::Error error = result.error();
    const bool may_pass = status == 429 || (status >= 500 && status != 504) ||
                          error == httplib::Error::Connection ||
                          error == httplib::Error::ConnectionTimeout;
    if (!may_pass || posts == kMostPosts) {
      return status != 0 ? absl::StrCat("not sent: the answer was HTTP ", status)
                         : absl::StrCat("not confirmed: ", httplib::to_string(error));
    }
    absl::SleepFor(absl::Seconds(1 << (posts - 1)));
  }
}

}  // namespace

absl::Status Notify(const v1::Assignment& assignment) {
  signal(SIGPIPE, SIG_IGN);
  if (const std::optional<Account> account = AccountOf(assignment);
      account && !BecomeAccount(*account)) {
    return ErrnoError("become", account->name);
  }
  const v1::Notification& notification = assignment.notification();
  ASSIGN_OR_RETURN(const WebAddress address, ParseWebAddress(notification.url()));
  RETURN_IF_ERROR(MakeFolders(assignment.cache()));
  const Path path = CacheLayout{assignment.cache()}.notified(notification.job_id());
  ASSIGN_OR_RETURN(const Fd note, OpenFile(path, O_RDWR | O_CREAT, 0660));
  // One that an earlier server started may still be at work.
  flock(note.get(), LOCK_EX);
  if (FileSize(note).value_or(0) > 0) return absl::OkStatus();
  RETURN_IF_ERROR(WriteAll(note.get(), Post(notification, address)));
  return Sync(path);
}

}  // namespace trainshed::worker
