#include "server/web/http.h"

#include <memory>

#include "absl/time/clock.h"
#include "httplib.h"

namespace trainshed::server::web {
namespace {

constexpr char kContentSecurityPolicy[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

class ConnectionStream final : public httplib::Stream {
 public:
  explicit ConnectionStream(Connection* connection) : connection_(connection) {}

  ssize_t read(char* buffer, size_t size) override {
    const size_t count = connection_->Read(buffer, size);
    return count == 0 ? -1 : static_cast<ssize_t>(count);
  }
  ssize_t write(const char* data, size_t size) override {
    return connection_->Write({data, size}) ? static_cast<ssize_t>(size) : -1;
  }

  // The connection does all the waiting, and nothing asks who the peer is.
  bool is_readable() const override { return true; }
  bool wait_readable() const override { return true; }
  bool wait_writable() const override { return true; }
  void get_remote_ip_and_port(std::string&, int&) const override {}
  void get_local_ip_and_port(std::string&, int&) const override {}
  socket_t socket() const override { return INVALID_SOCKET; }
  time_t duration() const override { return 0; }

 private:
  Connection* const connection_;
};

// The library's own listener is not used: it times each read and not the request, so a few slow
// peers could hold all of its threads.
class Protocol final : public httplib::Server {
 public:
  explicit Protocol(std::function<Response(const Request&)> respond) {
    set_payload_max_length(0);
    set_default_headers({{"Cache-Control", "no-store"},
                         {"Content-Security-Policy", kContentSecurityPolicy},
                         {"Cross-Origin-Opener-Policy", "same-origin"},
                         {"Cross-Origin-Resource-Policy", "same-origin"},
                         {"Referrer-Policy", "no-referrer"},
                         {"X-Content-Type-Options", "nosniff"}});
    set_pre_routing_handler([respond = std::move(respond)](const httplib::Request& request,
                                                           httplib::Response& response) {
      Response answer = respond({.method = request.method == "HEAD" ? "GET" : request.method,
                                 .path = request.path,
                                 .query = {request.params.begin(), request.params.end()},
                                 .authorization = request.get_header_value("Authorization")});
      response.status = answer.status;
      // The page sets its clock by it.
      response.set_header(
          "Date", absl::FormatTime("%a, %d %b %Y %H:%M:%S GMT", absl::Now(), absl::UTCTimeZone()));
      if (answer.status == 401) response.set_header("WWW-Authenticate", "Bearer");
      if (answer.status == 405) response.set_header("Allow", "GET, HEAD");
      response.set_content(std::move(answer.body), answer.type);
      return HandlerResponse::Handled;
    });
  }

  void Converse(Connection& connection) {
    ConnectionStream stream(&connection);
    for (bool goes_on = true; goes_on;) {
      connection.ExpectRequest();
      // After a request that could not be read, there is no telling where the next one starts.
      bool understood = false;
      const auto prepare = [&](httplib::Request& request) {
        understood = true;
        // A short request could ask for the same long range a thousand times.
        request.ranges.clear();
        request.headers.erase("Expect");
        connection.BeginWork();
      };
      bool closed = false;
      goes_on =
          process_request(stream, "", 0, "", 0, /*close_connection=*/false, closed, prepare) &&
          understood && !closed;
    }
  }
};

}  // namespace

Acceptor::Handler SpeakHttp(std::function<Response(const Request&)> respond) {
  return std::bind_front(&Protocol::Converse, std::make_shared<Protocol>(std::move(respond)));
}

}  // namespace trainshed::server::web
