#include "worker/gang/launchers.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/pod_layout.h"
#include "base/rpc/host_port.h"
#include "worker/process/python.h"

namespace trainshed::worker {
namespace {

using Words = std::vector<std::string>;

// Where the flags of `accelerate launch` begin. Nothing if the command is another.
std::optional<Words::iterator> FindAccelerateFlags(Words& command) {
  for (auto word = command.begin(); word != command.end(); ++word) {
    const std::string name = Path(*word).filename();
    if (name == "accelerate-launch" || name == "accelerate.commands.launch") return word + 1;
    if (name == "accelerate" && word + 1 != command.end() && word[1] == "launch") return word + 2;
  }
  return std::nullopt;
}

// It reads none of this from variables. Of two equal flags the later counts, and a flag beats its
// configuration file, which would give every node the same rank.
void TellAccelerate(const v1::ClaimAttemptResponse& claim_response, const v1::MeetingPoint& point,
                    Words& command) {
  const std::optional<Words::iterator> flags = FindAccelerateFlags(command);
  if (!flags) return;
  const int nodes = claim_response.workers();
  Words ours = {absl::StrCat("--num_machines=", nodes),
                absl::StrCat("--num_processes=", nodes * ProcessesOnEachNode(claim_response)),
                absl::StrCat("--machine_rank=", claim_response.rank()),
                "--main_process_ip=" + point.address(),
                absl::StrCat("--main_process_port=", point.port())};
  const bool has_chosen = std::any_of(*flags, command.end(), [](const std::string& word) {
    return word == "--cpu" || word.starts_with("--use_") || word.starts_with("--use-") ||
           word.starts_with("--config");
  });
  // With one GPU on each node it would take the job for one on CPUs.
  if (claim_response.gpus_size() == 1 && !has_chosen) ours.emplace_back("--multi_gpu");
  if (claim_response.gpus().empty() && !has_chosen) ours.emplace_back("--cpu");
  command.insert(*flags, ours.begin(), ours.end());
}

}  // namespace

int ProcessesOnEachNode(const v1::ClaimAttemptResponse& claim_response) {
  return std::max(1, claim_response.gpus_size());
}

void TellLaunchers(const v1::ClaimAttemptResponse& claim_response, const v1::MeetingPoint& point,
                   const Path& workdir, Invocation& invocation) {
  const auto set = [&](std::initializer_list<const char*> names, const absl::AlphaNum& value) {
    for (const char* name : names) invocation.environment.try_emplace(name, value.Piece());
  };
  const int nodes = claim_response.workers();
  const int rank = claim_response.rank();
  const int each = ProcessesOnEachNode(claim_response);
  set({"PET_NNODES", "KERAS_DISTRIBUTION_NUM_PROCESSES"}, nodes);
  set({"NODE_RANK", "PET_NODE_RANK", "KERAS_DISTRIBUTION_PROCESS_ID"}, rank);
  set({"PET_NPROC_PER_NODE"}, each);
  set({"MASTER_ADDR", "PET_MASTER_ADDR"}, point.address());
  set({"MASTER_PORT", "PET_MASTER_PORT"}, point.port());
  set({"PET_RDZV_ENDPOINT", "JAX_COORDINATOR_ADDRESS", "KERAS_DISTRIBUTION_JOB_ADDRESSES"},
      ToString(HostPort{point.address(), point.port()}));
  // torchrun would give the others its pod's name, which no DNS knows.
  if (const char* own = std::getenv(pod::kAddressVariable)) set({"PET_LOCAL_ADDR"}, own);
  // For a script that has no launcher. Never LOCAL_RANK: Lightning would then start no processes.
  if (each == 1) {
    set({"RANK"}, rank);
    set({"WORLD_SIZE"}, nodes);
  }
  // JAX takes its rank only from a scheduler that it knows. Real MPI would believe these too.
  if (HasPackage(invocation, workdir, "jax") && !HasPackage(invocation, workdir, "mpi4py")) {
    set({"OMPI_MCA_orte_hnp_uri"}, absl::StrCat("0.0;tcp://", point.address(), ":", point.port()));
    set({"OMPI_COMM_WORLD_SIZE"}, nodes);
    set({"OMPI_COMM_WORLD_RANK"}, rank);
    set({"OMPI_COMM_WORLD_LOCAL_RANK"}, 0);
    // It would keep a process to the GPU of its local rank.
    std::vector<int> gpus(claim_response.gpus_size());
    std::iota(gpus.begin(), gpus.end(), 0);
    if (each > 1) set({"JAX_LOCAL_DEVICE_IDS"}, absl::StrJoin(gpus, ","));
  }
  TellAccelerate(claim_response, point, invocation.command);
}

}  // namespace trainshed::worker
