// Lines that look like failures and are not.
#include <array>

#include "worker/diagnosis/rules.h"

namespace trainshed::worker {
namespace {

constexpr Rule Noise(std::string_view pattern) { return {Cause::kNone, Rank::kNoise, pattern}; }

constexpr std::array kNoiseRules = {
    // TensorFlow and JAX probe for every library and device as they start.
    Noise(R"(Unable to register cu\w+ factory|computation placer already registered)"),
    Noise(R"(TF-TRT Warning|Cannot dlopen some TensorRT|libnvinfer\S*; dlerror)"),
    Noise(R"(Could not (?:load|dlopen) (?:dynamic )?library '.*dlerror|Cannot dlopen some GPU)"),
    Noise(R"(Ignore above cudart dlerror|Could not find cuda drivers on your machine)"),
    Noise(R"(failed call to (?:cu|hip)Init|kernel driver does not appear to be running)"),
    Noise(R"(could not retrieve ROCM device count|Couldn't get ptxas version)"
          R"(|redzone_allocator.*launch ptxas)"),
    Noise(R"(NUMA node|This TensorFlow binary is optimized|oneDNN custom operations are on)"),
    Noise(R"(All log messages before absl::InitializeLog|To enable the following instructions)"),
    Noise(R"(^(?:INFO|WARNING|I\d{4} ).*Unable to initialize backend|No GPU/TPU found)"),
    Noise(R"(is older than the (?:ptxas|PTX compiler)|Relying on driver to perform ptx)"),

    // Optional parts of other libraries.
    Noise(R"(Failed to load image Python extension|undefined symbol: cadam32bit_grad_fp32$)"),
    Noise(R"(cannot find -l(?:aio|cufile)\b|Error caught was: No module named)"),
    Noise(R"(package not found, consider installing|^CUDA SETUP: |No CUDA runtime is found)"),
    Noise(R"(cupti_\w+\.cc|CUPTI_ERROR_|grappler/.*No registered '|from LD_PRELOAD cannot be)"),
    Noise(R"(Failed to place the graph without changing the devices of some resources)"),

    // Allocators that try a large block first, and make do without it.
    Noise(R"(The caller indicates that this is not a failure|Garbage collection: deallocate)"),
    Noise(R"(Plan failed with a cudnnException|expandable_segments not supported)"),

    // Advice appended to other errors, which names causes that are not there.
    Noise(
        R"(Hint: If you want to see a list of allocated tensors|might be asynchronously reported)"),
    Noise(R"(to enable device-side assertions|For debugging consider passing)"),
    Noise(R"(Search for `(?:cuda|hip)Error|^Extension modules: )"),

    // The ordinary ends of iterators, process groups and runtimes.
    Noise(R"(Error occurred when finalizing GeneratorDataset|Skipping cancelled \w+ attempt)"),
    Noise(R"(Local rendezvous is aborting with status: OUT_OF_RANGE)"),
    Noise(R"(destroy_process_group\(\) was not called|process group has NOT been destroyed)"),
    Noise(R"(resource_tracker: There appear to be)"),
    Noise(R"(^\s*warnings\.warn\(|^\s*return torch\._C\._cuda_getDeviceCount)"),
    Noise(R"(run with `RUST_BACKTRACE|^Execution halted$|^exit status \d+$)"),
    Noise(R"(^Traceback \(most recent call last\):$)"),

    // NCCL tries each of its plug-ins and transports in turn.
    Noise(R"(NCCL INFO (?:NET|TUNER|PROFILER|ENV)/|NCCL INFO Failed to open lib)"),
    Noise(R"(NCCL WARN Failed to open libibverbs|The (?:client|server) socket .*errno: 97)"),
    Noise(R"(\[W.*The client socket has failed to connect|NCCL WARN NET/(?:OFI|IB : No device))"),
};

}  // namespace

std::span<const Rule> NoiseRules() { return kNoiseRules; }

}  // namespace trainshed::worker
