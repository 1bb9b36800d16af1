#include "server/executor/kubernetes/api.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "httplib.h"

namespace trainshed::server::kubernetes {
namespace {

constexpr int kConnectSeconds = 5;
constexpr int kCallSeconds = 30;
// A watch that outlasts this by kCallSeconds has lost its connection unnoticed.
constexpr int kWatchSeconds = 120;
constexpr char kPageSize[] = "500";

std::string CollectionOf(Kind kind, const std::string& name_space) {
  switch (kind) {
    case Kind::kJob:
      return absl::StrCat("/apis/batch/v1/namespaces/", name_space, "/jobs");
    case Kind::kPod:
      return absl::StrCat("/api/v1/namespaces/", name_space, "/pods");
    case Kind::kSecret:
      return absl::StrCat("/api/v1/namespaces/", name_space, "/secrets");
    case Kind::kEvent:
      break;
  }
  return absl::StrCat("/api/v1/namespaces/", name_space, "/events");
}

Json Parse(std::string_view text) { return Json::parse(text, nullptr, /*allow_exceptions=*/false); }

absl::Status Refusal(int code, const Json& answer) {
  std::string message = Printable(Text(answer, "message"), 600);
  if (message.empty()) message = absl::StrCat("HTTP status ", code);
  if (code == 401) return absl::UnavailableError("its API refuses the server's token");
  if (code == 404) return absl::NotFoundError(message);
  if (code == 409) {
    // A quota that two calls are charged to at once answers with a Conflict, and makes nothing.
    return Text(answer, "reason") == "AlreadyExists" ? absl::AlreadyExistsError(message)
                                                     : absl::AbortedError(message);
  }
  if (code == 410) return absl::OutOfRangeError(message);
  if (code == 429 || code >= 500) return absl::UnavailableError(message);
  return absl::FailedPreconditionError(message);
}

}  // namespace

struct Api::Connection {
  explicit Connection(const ApiAccess& access) : client(access.host, access.port) {
    client.set_ca_cert_path(access.ca.native());
    client.set_connection_timeout(kConnectSeconds);
    client.set_keep_alive(true);
    client.set_tcp_nodelay(true);
  }

  httplib::SSLClient client;
};

struct Api::Request {
  std::string method;
  Kind kind;
  std::string name;
  Query query;
  std::string body;
  int patience_seconds = kCallSeconds;
};

Api::Api(ApiAccess access)
    : access_(std::move(access)), connection_(std::make_unique<Connection>(access_)) {}

Api::~Api() = default;

void Api::Interrupt() {
  interrupted_ = true;
  connection_->client.stop();
}

absl::Status Api::Send(const Request& request, absl::FunctionRef<bool(std::string_view)> receive) {
  if (interrupted_) return absl::UnavailableError("the server is stopping");
  const absl::StatusOr<std::string> token = ReadFile(access_.token);
  if (!token.ok()) return absl::UnavailableError(token.status().message());
  httplib::Request sent;
  sent.method = request.method;
  sent.path =
      httplib::append_query_params(absl::StrCat(CollectionOf(request.kind, access_.name_space),
                                                request.name.empty() ? "" : "/", request.name),
                                   httplib::Params(request.query.begin(), request.query.end()));
  sent.headers = {{"Authorization", absl::StrCat("Bearer ", absl::StripAsciiWhitespace(*token))},
                  {"Accept", "application/json"},
                  {"Content-Type", "application/json"},
                  {"User-Agent", "trainshed/" TRAINSHED_VERSION}};
  sent.body = request.body;
  int code = 0;
  std::string refusal;
  sent.response_handler = [&](const httplib::Response& response) {
    code = response.status;
    return true;
  };
  sent.content_receiver = [&](const char* data, size_t size, size_t, size_t) {
    if (code < 300) return receive({data, size});
    refusal.append(data, size);
    return true;
  };
  connection_->client.set_read_timeout(request.patience_seconds);
  const httplib::Result result = connection_->client.send(sent);
  if (code >= 300) return Refusal(code, Parse(refusal));
  if (result) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("cannot reach its API at ", access_.host, ":",
                                             access_.port, ": ",
                                             httplib::to_string(result.error())));
}

absl::StatusOr<Json> Api::Call(const Request& request) {
  std::string text;
  RETURN_IF_ERROR(Send(request, [&](std::string_view piece) {
    text += piece;
    return true;
  }));
  Json answer = Parse(text);
  if (!answer.is_object()) return absl::UnavailableError("its API does not answer in JSON");
  return answer;
}

absl::StatusOr<Json> Api::Create(Kind kind, const Json& object) {
  // Or a misspelt field in the operator's template would be dropped without a word.
  return Call({.method = "POST",
               .kind = kind,
               .query = {{"fieldValidation", "Strict"}},
               .body = object.dump(-1, ' ', false, Json::error_handler_t::replace)});
}

absl::Status Api::Delete(Kind kind, std::string_view name, const Json& options) {
  const absl::Status status =
      Call({.method = "DELETE", .kind = kind, .name = std::string(name), .body = options.dump()})
          .status();
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

absl::StatusOr<std::string> Api::List(Kind kind, Query query,
                                      absl::FunctionRef<void(const Json&)> visit) {
  query["limit"] = kPageSize;
  while (true) {
    ASSIGN_OR_RETURN(const Json page, Call({.method = "GET", .kind = kind, .query = query}));
    for (const Json& item : At(page, "items")) visit(item);
    query["continue"] = Text(page, "metadata.continue");
    if (query["continue"].empty()) return Text(page, "metadata.resourceVersion");
  }
}

absl::Status Api::Watch(Kind kind, Query query, const std::string& version,
                        absl::FunctionRef<void(std::string_view, const Json&)> visit) {
  query.insert({{"watch", "1"},
                {"resourceVersion", version},
                {"allowWatchBookmarks", "true"},
                {"timeoutSeconds", absl::StrCat(kWatchSeconds)}});
  absl::Status failure;
  std::string unread;
  const auto receive = [&](std::string_view piece) {
    unread += piece;
    for (size_t end = 0; (end = unread.find('\n')) != std::string::npos; unread.erase(0, end + 1)) {
      const Json event = Parse(std::string_view(unread).substr(0, end));
      const std::string type = Text(event, "type");
      if (type.empty() || type == "ERROR") {
        const Json& code = At(event, "object.code");
        failure = Refusal(code.is_number_integer() ? code.get<int>() : 500, At(event, "object"));
        return false;
      }
      visit(type, At(event, "object"));
    }
    return true;
  };
  const absl::Status sent = Send({.method = "GET",
                                  .kind = kind,
                                  .query = std::move(query),
                                  .patience_seconds = kWatchSeconds + kCallSeconds},
                                 receive);
  return failure.ok() ? sent : failure;
}

}  // namespace trainshed::server::kubernetes
