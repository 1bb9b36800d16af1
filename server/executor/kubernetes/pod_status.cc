#include "server/executor/kubernetes/pod_status.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/pod_layout.h"
#include "base/text.h"
#include "server/executor/kubernetes/manifest.h"

namespace trainshed::server::kubernetes {
namespace {

// What the loader or the runtime says of an image in which the worker cannot run.
constexpr std::array kUnfitImage = {"GLIBC_", "error while loading shared libraries",
                                    "exec format error"};

// The object's message, as one line without a full stop.
std::string Message(const Json& object) {
  const std::string text = absl::StrReplaceAll(Text(object, "message"), {{"\n", " "}});
  return Printable(absl::StripSuffix(absl::StripAsciiWhitespace(text), "."), 600);
}

std::string Quote(const Json& object) {
  const std::string reason = Printable(Text(object, "reason"));
  const std::string message = Message(object);
  return absl::StrCat(reason, reason.empty() || message.empty() ? "" : ": ", message);
}

absl::Duration RunTime(const Json& terminated) {
  absl::Time start;
  absl::Time end;
  const bool known =
      absl::ParseTime(absl::RFC3339_full, Text(terminated, "startedAt"), &start, nullptr) &&
      absl::ParseTime(absl::RFC3339_full, Text(terminated, "finishedAt"), &end, nullptr);
  // A container that never started is dated 1970.
  return known && start > absl::UnixEpoch() && end > start ? end - start : absl::ZeroDuration();
}

bool Failed(const Json& terminated) {
  return terminated.is_object() && At(terminated, "exitCode") != 0;
}

bool ImageIsUnfit(const std::string& message) {
  // That is how a missing loader shows, as on Alpine.
  const bool no_loader = absl::StrContains(message, pod::kWorker) &&
                         absl::StrContainsIgnoreCase(message, "no such file or directory");
  return no_loader || std::ranges::any_of(kUnfitImage, [&](const char* words) {
           return absl::StrContains(message, words);
         });
}

class Reader {
 public:
  explicit Reader(const Json& pod)
      : pod_(pod),
        container_(Find(At(pod, "spec.containers"), "name", kJobContainer)),
        state_(At(Find(At(pod, "status.containerStatuses"), "name", kJobContainer), "state")),
        image_(Printable(Text(container_, "image"))),
        node_(Printable(Text(pod, "spec.nodeName"))) {}

  PodStatus Read() const {
    const std::string phase = Text(pod_, "status.phase");
    PodStatus status{.name = Text(pod_, "metadata.name"),
                     .node = node_,
                     .started = state_.contains("running") || state_.contains("terminated"),
                     .ended = phase == "Succeeded" || phase == "Failed" || AllExitedWell(),
                     .deleted = Deleted(),
                     .verdict = Judge()};
    status.verdict.run_time = RunTime(At(state_, "terminated"));
    if (status.ended) return status;
    if (Deleted()) {
      status.wait =
          absl::StrCat("waiting for Kubernetes to confirm that its pod", OnNode(), " has ended");
    } else if (node_.empty()) {
      const std::string why = Message(Condition("PodScheduled"));
      status.wait = absl::StrCat("waiting for a node", why.empty() ? "" : ": ", why);
    } else if (!status.started) {
      ExplainStart(status);
    }
    return status;
  }

 private:
  const Json& Condition(std::string_view type) const {
    return Find(At(pod_, "status.conditions"), "type", type);
  }

  // A kubelet changes the phase seconds later, once it has stopped the sandbox. After a failure
  // that is worth waiting for, since the reason may come with it.
  bool AllExitedWell() const {
    const auto has_exited = [](const Json& init) {
      return At(init, "state").contains("terminated");
    };
    return At(state_, "terminated.exitCode") == 0 &&
           std::ranges::all_of(At(pod_, "status.initContainerStatuses"), has_exited);
  }

  bool Deleted() const { return !At(pod_, "metadata.deletionTimestamp").is_null(); }

  std::string OnNode() const { return node_.empty() ? "" : " on node " + node_; }

  void ExplainStart(PodStatus& status) const {
    const Json& waiting = At(state_, "waiting");
    const std::string reason = Text(waiting, "reason");
    if (reason == "InvalidImageName" || reason == "ErrImageNeverPull") {
      status.pull = Pull::kHopeless;
    } else if (reason == "ErrImagePull" || reason == "ImagePullBackOff") {
      status.pull = Pull::kFailing;
    }
    if (status.pull != Pull::kFine) {
      status.wait = absl::StrCat("waiting for the image ", image_, ": ", Message(waiting));
      status.verdict = {
          .cause = Cause::kMissingDependency,
          .summary = absl::StrCat("The image ", image_, " could not be pulled", OnNode(), "."),
          .advice =
              "Check the name and the tag in --image. A private registry needs "
              "imagePullSecrets in the operator's pod template.",
          .evidence = Quote(waiting)};
      return;
    }
    std::string why = Message(waiting);
    for (const Json& init : At(pod_, "status.initContainerStatuses")) {
      if (why.empty()) why = Message(At(init, "state.waiting"));
    }
    status.wait =
        absl::StrCat("waiting for its pod to start", OnNode(), why.empty() ? "" : ": ", why);
    status.wait_is_vague = why.empty();
  }

  Verdict Judge() const {
    const Json& ended = At(state_, "terminated");
    if (Text(ended, "reason") == "OOMKilled") {
      const std::string limit = Printable(Text(container_, "resources.limits.memory"));
      return {
          .cause = Cause::kHostOom,
          .summary = absl::StrCat("The job ran out of host memory: the kernel killed it at its ",
                                  "pod's limit of ", limit, OnNode(), "."),
          .advice =
              "Raise --memory, or leave it out so that the next pod can be larger. Or use "
              "a smaller batch, and fewer data loader workers.",
          .evidence = absl::StrCat("Kubernetes: OOMKilled, with a memory limit of ", limit)};
    }
    const Json& disruption = Condition("DisruptionTarget");
    const bool disrupted = Text(disruption, "status") == "True";
    if (const Json& status = At(pod_, "status"); disrupted || status.contains("reason")) {
      const Json& words = status.contains("reason") ? status : disruption;
      return Lost(absl::StrCat("Kubernetes evicted its pod", OnNode(), " (", Quote(words), ")"),
                  Quote(words));
    }
    if (Deleted()) return Lost(absl::StrCat("its pod", OnNode(), " was deleted"), "deleted");
    for (const Json& init : At(pod_, "status.initContainerStatuses")) {
      if (const Json& state = At(init, "state.terminated"); Failed(state) && !ended.is_object()) {
        return Lost(absl::StrCat("the init container ", Printable(Text(init, "name")), " failed (",
                                 Quote(state), ")"),
                    Quote(state));
      }
    }
    if (!ended.is_object()) return Lost(absl::StrCat("its pod", OnNode(), " disappeared"), "");
    if (!Failed(ended)) return Lost("it exited without reporting a result", "");
    if (ImageIsUnfit(Text(ended, "message"))) {
      return {.cause = Cause::kMissingDependency,
              .summary = absl::StrCat("Trainshed's worker cannot run in the image ", image_, "."),
              .advice =
                  "Use an x86-64 image with glibc 2.28 or newer, such as Debian 10, Ubuntu "
                  "20.04 or any later one. Alpine has no glibc.",
              .evidence = Quote(ended)};
    }
    return Lost(absl::StrCat("its container", OnNode(), " exited with status ",
                             At(ended, "exitCode").dump(), " (", Quote(ended), ")"),
                Quote(ended));
  }

  const Json& pod_;
  const Json& container_;
  const Json& state_;
  const std::string image_;
  const std::string node_;
};

}  // namespace

Verdict Lost(std::string_view how, std::string evidence) {
  return {.cause = Cause::kWorkerLost,
          .summary = absl::StrCat("Its worker was lost: ", how, "."),
          .advice = "The job is not at fault. One that saves checkpoints goes on from the last.",
          .evidence = evidence.empty() ? "" : "Kubernetes: " + std::move(evidence)};
}

PodStatus ReadPod(const Json& pod) { return Reader(pod).Read(); }

}  // namespace trainshed::server::kubernetes
