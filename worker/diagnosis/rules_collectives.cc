// Failures between a job's processes. When one rank dies the others print these, so hardly any is
// more than a symptom.
#include <array>

#include "worker/diagnosis/rules.h"

namespace trainshed::worker {
namespace {

using enum Cause;
using enum Rank;

constexpr std::string_view kNoContact = "The job's processes failed to communicate: {message}";

constexpr auto kCollectiveRules = std::to_array<Rule>({
    // The network card's limit on locked memory is reported in the words of a full host.
    {kCollectiveFailure, kRoot, R"(\bibv_(?:reg|create)_\w+.{0,40}Cannot allocate memory)",
     "The network card could not lock memory: {message}",
     "Raise the limit on locked memory (ulimit -l), or use --env NCCL_IB_DISABLE=1."},
    {kCollectiveFailure, kSymptom,
     R"(collective operation timeout(?:.*OpType=(?<operation>\w+).*Timeout\(ms\)=(?<millis>\d+))?)"
     R"(|Timed out waiting (?<millis>\d+)ms for (?<operation>\w+) operation)",
     "A collective operation[ ({operation})] timed out[ after {millis}] waiting for another rank"},
    // NCCL and RCCL.
    {kCollectiveFailure, kSymptom,
     R"([NR]CCL (?:error|failure|timeout|communicator was aborted|watchdog thread terminated)"
     R"(|operation .* failed)|nccl(?:SystemError|InternalError|RemoteError|UnhandledCuda))"
     R"(|ncclInvalid(?:Usage|Argument)|NCCL_ERROR_\w+)"
     R"(|NCCL: (?:unhandled|internal|invalid|remote) )"
     R"(|NCCL WARN .*(?:Connection (?:closed|reset|refused|timed)|Socket \w+ failed)"
     R"(|completion .*err|no socket interface|Call to \w+ failed))"
     R"(|NCCL operations have failed or timed out|NCCL.s watchdog got stuck)"
     R"(|Heartbeat monitor timed out|is setting up NCCL communicator)"
     R"(|ProcessGroupNCCL\S*\] (?:\[[^\]]*\] *)*(?<message>.*(?:timed? ?out|terminat)"
     R"(|dump signal).*)|unhandled (?:system|cuda) error|\bnccl\w+(?:\(.*\))? failed)"
     R"(|remote process exited or there was a network error)",
     kNoContact},
    // PyTorch's process groups, stores and rendezvous, and gloo.
    {kCollectiveFailure, kSymptom,
     R"(DistBackendError|DistNetworkError|DistStoreError|connectFullMesh failed)"
     R"(|failed to pass monitoredBarrier)"
     R"(|gloo[/:].*(?:Connection (?:closed|reset|refused)|error|timed? ?out|Exception)"
     R"(|EnforceNotMet|Unable to find|preamble)|Detected mismatch between collectives)"
     R"(|DDP expects same model across all ranks)"
     R"(|appears not to match \w+ of the same param in process)"
     R"(|Rendezvous(?:Connection|Timeout|Closed|State)Error|Timed out initializing process group)"
     R"(|client socket has (?:timed out|failed to connect)|server socket has failed to listen)"
     R"(|RuntimeError: (?:Socket Timeout|Connection (?:reset by peer|closed by peer|refused)"
     R"(|timed out)|Address already in use|Broken pipe|connect\(\) timed out|No route to host)"
     R"(|Stop_waiting)|TCPStore.*(?:timed? ?out|failed|broken pipe)|Failed to recv, got 0 bytes)"
     R"(|Timed out after \d+ seconds waiting for clients|wait timeout after \d+ms, keys)"
     R"(|Gloo all.?reduce.*fail|RPC ran for more than set timeout)",
     kNoContact},
    // TensorFlow and JAX.
    {kCollectiveFailure, kSymptom,
     R"(Collective ops is aborted|DEADLINE_EXCEEDED.*(?:Barrier|KeyValue|RegisterTask))"
     R"(|coordination[ _]?service.*(?:heartbeat|error|fail)|Barrier (?:timed out|failed))"
     R"(|JAX distributed service detected fatal errors|stopped sending heartbeats)"
     R"(|Termination timeout for .*(?:all.?reduce|rendezvous|collective))"
     R"(|threads to join the rendezvous|Bad status from Complete\w+)"
     R"(|BaseCollectiveExecutor::StartAbort (?:Unavail|Deadline))"
     R"(|GRPC error information from remote target)"
     R"(|UnavailableError\b.*(?:failed to connect|Socket closed|Connection|OS Error)"
     R"(|Transport closed))",
     kNoContact},
    // MPI and Horovod.
    {kCollectiveFailure, kSymptom,
     R"(HorovodInternalError|Horovod has been shut down|One or more rank.* stalled for longer)"
     R"(|\bMPI_ERR_\w+|RTE has lost communication|RTE was unable to reliably start)"
     R"(|waiting for remainder of ranks|MPI communication peer process|An error occurred in MPI_)"
     R"(|Fatal error in P?MPI_|\bUCX  ERROR|MPI_\w+ failed, see MPI output)",
     kNoContact},
});

}  // namespace

std::span<const Rule> CollectiveRules() { return kCollectiveRules; }

}  // namespace trainshed::worker
