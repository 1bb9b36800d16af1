#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/rpc/host_port.h"
#include "base/spawn.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/client_config.h"
#include "client/job_state.h"

namespace trainshed {
namespace {

using Words = std::vector<std::string>;

// BROWSER lists commands between colons, in which %s stands for the URL.
std::vector<Words> BrowserCommands(const std::string& url) {
  std::vector<Words> commands;
  const std::string listed = VariableSetting("BROWSER").value;
  for (const std::string_view entry : absl::StrSplit(listed, ':', absl::SkipWhitespace())) {
    Words words = absl::StrSplit(entry, ' ', absl::SkipEmpty());
    if (Exists(entry)) words = {std::string(entry)};
    for (std::string& word : words) absl::StrReplaceAll({{"%s", url}}, &word);
    if (!absl::StrContains(entry, "%s")) words.push_back(url);
    commands.push_back(std::move(words));
  }
  if (!VariableSetting("DISPLAY").empty() || !VariableSetting("WAYLAND_DISPLAY").empty()) {
    commands.push_back({"xdg-open", url});
  }
  return commands;
}

// The browser outlives this process, so it holds on to neither its terminal nor its pipes.
absl::Status Launch(Words command) {
  return Spawn(std::move(command),
               {.output = StandardStreams::kNowhere, .errors = StandardStreams::kNowhere})
      .status();
}

}  // namespace

absl::StatusOr<int> DashboardCommand(Invocation& invocation) {
  ASSIGN_OR_RETURN(const Client* client, invocation.Connect());
  HostPort server;
  if (const auto& network = client->endpoint().network) {
    ASSIGN_OR_RETURN(server, ParseHostPort(network->address));
  }
  ASSIGN_OR_RETURN(std::string url, client->OpenDashboard(server.host));
  if (const std::string& id = invocation.arguments().id; !id.empty()) {
    RETURN_IF_ERROR(IsGroupId(id) ? client->GetGroup(id).status() : client->Get(id).status());
    absl::StrAppend(&url, "&job=", id);
  }
  // xdg-open would open a local file just as readily.
  if (!(url.starts_with("http://") || url.starts_with("https://")) || Printable(url) != url) {
    return absl::InternalError("the server's link is not a web address: " + Printable(url));
  }
  RETURN_IF_ERROR(invocation.Print(url + "\n").status());
  Console& console = invocation.console();
  std::vector<Words> browsers;
  if (!invocation.arguments().no_open) browsers = BrowserCommands(url);
  for (Words& command : browsers) {
    const absl::Status launch = Launch(std::move(command));
    if (launch.ok()) return 0;
    console.Say(launch.message());
  }
  console.Say("open this link in a browser; it works once, and only for a short time");
  return 0;
}

}  // namespace trainshed
