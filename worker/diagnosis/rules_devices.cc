// Failures of GPUs and their drivers. The vendors spell one code as CUDA_ERROR_LAUNCH_FAILED,
// cudaErrorLaunchFailure, hipErrorLaunchFailure or HIP_ERROR_LaunchFailure, hence each `_?`.
#include <array>

#include "worker/diagnosis/rules.h"

namespace trainshed::worker {
namespace {

using enum Cause;
using enum Rank;

constexpr std::string_view kFindTheIndex =
    "Look for an index or a label out of range. On the CPU the same step names the value.";

constexpr auto kDeviceRules = std::to_array<Rule>({
    // A failed assertion poisons the GPU context, and every later call fails in its own way.
    {kUserError, kRoot,
     R"(thread: \[[\d, ]+\]:? Assertion:? [`'](?<check>.*)[`'] failed)"
     R"(|Device-side assertion [`'](?<check>.*)[`'] failed)",
     "A GPU kernel was given bad input, and failed its check `{check}`", kFindTheIndex},
    {kUserError, kRoot,
     R"(device-side assert triggered|(?:CUDA|hip)_?Error_?Assert\b|thread: \[[\d, ]+\] Assertion)",
     "A GPU kernel was given bad input, and failed an assertion", kFindTheIndex},
    {kUserError, kCause,
     R"(invalid device ordinal|Duplicate GPU detected|Error_?Invalid_?Device\b|Invalid device id)"
     R"(|device >= 0 && device < num_gpus)",
     "The job asked for a GPU that it does not have: {message}",
     "A job has one GPU unless it asks for more with --gpus N, and they are numbered from 0. Start "
     "no more processes than that."},

    // The guard's refusal, which the framework goes on to report as a lack of memory.
    {kUserError, kRoot, R"(memory is refused on a GPU that was not given to this job)",
     "The job tried to use a GPU that it was not given",
     "In CUDA_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES, name the job's GPUs by number, from 0. Ask "
     "for more with --gpus N."},

    // Faults.
    {kDeviceFault, kRoot,
     R"(uncorrectable (?:ECC|NVLink|hardware) error|(?:ECC|NVLink)_?Uncorrectable)"
     R"(|NotCorrectable|fallen off the bus|GPU.is.lost|NVRM: Xid|Invalid access of peer GPU memory)"
     R"(|Unable to determine the device handle for GPU|GPU requires reset|\bXid \(PCI)"
     R"(|double.bit ECC|ECC error (?:detected|encountered)|Error_?Contained\b)",
     "The GPU's hardware failed: {message}",
     "Look for Xid or amdgpu errors in the kernel's log; the GPU may need a reset or replacing."},
    {kDeviceFault, kCause, R"(Memory access fault by GPU(?:.*Reason: (?<reason>[\w -]+))?)",
     "The GPU faulted on a memory access[: {reason}]", kFindTheKernel},
    {kDeviceFault, kCause,
     R"(HW Exception by GPU|\bGPU Hang\b|the launch timed out and was terminated)"
     R"(|Error_?Launch_?Timeout|amdgpu.*(?:GPU reset|ring \S+ timeout))"
     R"(|DXGI_ERROR_(?:DEVICE_(?:HUNG|REMOVED|RESET)|DRIVER_INTERNAL)|\b0x887a000[5-7])"
     R"(|GPU device instance has been suspended|GPU will not respond to more commands)"
     R"(|command buffer exited with error|DEVICE_LOST|ErrorDeviceLost|GPU core ?dump\b)"
     R"(|GetDeviceRemovedReason|GPU Timeout Error|core halted unexpectedly)",
     "The GPU hung, or its driver reset it: {message}",
     "A GPU that drives a display cuts long kernels short: use smaller batches or another GPU."},
    {kDeviceFault, kCause,
     R"(an illegal memory access|illegal (?:memory access|instruction) was encountered)"
     R"(|unspecified launch failure|misaligned address|hardware stack error)"
     R"(|invalid program counter|operation not supported on global/shared address space)"
     R"(|Error_?Illegal_?(?:Address|Instruction)|ERROR_LAUNCH_FAILED|Error_?LaunchFail)"
     R"(|Error_?Misaligned|Error_?Hardware_?Stack|Error_?Invalid_?(?:PC\b|Address_?Space))"
     R"(|HSA_STATUS_ERROR_(?:MEMORY_\w+|EXCEPTION|ILLEGAL_INSTRUCTION))"
     R"(|aborting with status: 0x(?:1016|29|2a|2b)\b|_L2_PROTECTION_FAULT)"
     R"(|Memory critical error by|Warp (?:Illegal|Out.of.range|MMU Fault)|GPU Address Fault)",
     "A GPU kernel faulted: {message}", kFindTheKernel},

    // Drivers.
    {kDriverMismatch, kRoot,
     R"(Driver/library version mismatch|unsupported display driver / cuda driver combination)"
     R"(|System_?Driver_?Mismatch|kernel version \S+ does not match DSO version)"
     R"(|Lib_?Rm_?Version_?Mismatch|NVRM: API mismatch|\bError 803\b)",
     "The GPU driver's library and its kernel module are of different versions",
     "The driver was probably upgraded while in use: reboot the machine."},
    {kDriverMismatch, kRoot,
     R"(NVIDIA driver on your system is too old|driver version is insufficient)"
     R"(|Insufficient[ _]?Driver|compiled with an unsupported toolchain|Unsupported_?PTX_?Version)"
     R"(|Unsupported \.version \d|forward compatibility was attempted)"
     R"(|Compat_?Not_?Supported_?On_?Device|requires (?:a )?newer (?:\w+ )?driver)"
     R"(|driver (?:version )?(?:\S+ )?is too old|Please update your GPU driver)"
     R"(|Call_?Requires_?Newer|not supported in the installed CUDA driver)"
     R"(|unsatisfied condition: cuda>=|DSO version \S+ does not match|INCOMPATIBLE_CUDA_DRIVER)"
     R"(|undefined symbol: (?:nvml|(?-i:cu(?:Mem|Tensor|Launch|Ctx|Device|Module|Get|Func|Graph))))"
     R"(|CUDA error\W{1,3}(?:code\W{1,3})?(?:35|222|804)\b|cudaSuccess \((?:35|222|804) vs)",
     "The GPU driver is too old for this build of the framework: {message}"},
    {kDriverMismatch, kRoot,
     R"(Loaded runtime CuDNN library: (?<found>\d+(?:\.\d+)*))"
     R"((?:.*compiled with:? (?<wanted>\d+(?:\.\d+)*))?)"
     R"(|cuDNN version (?:incompatibility|mismatch)|CUDNN_STATUS_\w*VERSION_MISMATCH)",
     "The cuDNN that was loaded[ ({found})] is not the one that the framework was built for"
     "[ ({wanted})]",
     "Install the cuDNN that the framework asks for, and keep others off LD_LIBRARY_PATH."},
    {kDriverMismatch, kCause,
     R"(detected CUDA version \S+ mismatches|compiled with different CUDA (?:major )?versions)"
     R"(|Installed CUDA version \S+ does not match|does not match the version used to compile)"
     R"(|Found (?:CUDA|cu\w+) version \d+, but JAX was built)"
     R"(|Outdated (?:CUDA|cu\w+) installation|lib(?:cu|nv)\w+\.so\S*: undefined symbol)"
     R"(|libcu\w+\.so\S*: symbol \S+ version|\bversion\W+libcu\w+\.so\S* not (?:found|defined))"
     R"(|CUDAMismatchException|compiled against CUDA \S+ but|CUDA versions? mismatch)"
     R"(|ptxas \S+ has a bug|ptxas too old|requires ptxas \d|INCOMPATIBLE_CUDART)"
     R"(|compiled against cuDNN|cuDNN library (?:needs to have|version mismatch))"
     R"(|SUBLIBRARY_LOADING_FAILED|Cannot load symbol cu\w+|miopenStatusVersionMismatch)"
     R"(|must be at least as new as the version against which|Mismatched NCCL version)"
     R"(|is not defined for option 'std'|nvlink (?:fatal|error) .*newer than toolkit)"
     R"(|Unable to use CUDA because of the following)",
     "The job's CUDA libraries are of versions that do not go together: {message}",
     "Install the framework and its extensions for one CUDA version, and keep others off "
     "LD_LIBRARY_PATH."},
    {kDriverMismatch, kFatal,
     R"(Found no NVIDIA driver|No (?:CUDA|HIP|XPU) (?:GPUs|devices) are available)"
     R"(|no (?:CUDA|ROCm|HIP)-capable device|CUDA_ERROR_NO_DEVICE|(?:cuda|hip)ErrorNoDevice)"
     R"(|HIP_ERROR_NoDevice|CUDA driver initialization failed)"
     R"(|Unexpected error from (?:cuda|hip)GetDeviceCount|CUDA unknown error - this may be due)"
     R"(|Unable to initialize backend '(?:cuda|rocm|gpu)|No supported gpu backend found)"
     R"(|couldn't communicate with the NVIDIA driver|CUDA driver is a stub library)"
     R"(|Error_?Stub_?Library|no GPUs found|Accelerator.? can ?not run on your system)"
     R"(|No visible GPU devices|ROCk module is NOT loaded|system not yet initialized)"
     R"(|Error_?System_?Not_?Ready|Error_?Driver_?Not_?Loaded)"
     R"(|no platforms that are instances of gpu|cudaGetDevice(?:Count)?\(\) failed)"
     R"(|Unable to open /dev/kfd|Error: 0 active drivers|Error at driver init)"
     R"(|Error: (?:torch\.)?CUDA (?:is )?(?:not |un)available|Torch is not able to use GPU)"
     R"(|cannot find any torch accelerator|but your machine only has: \[\])",
     "The job found no GPU with a working driver: {message}",
     "A job sees only the GPUs that it was given: `trainshed status` shows which, and `trainshed "
     "doctor` whether the driver works. With --gpus 1 a job never starts without one."},
    {kDriverMismatch, kSymptom,
     R"(DNN library (?:initialization failed|is not found)|dnn(?:_support)? != nullptr)"
     R"(|Fail to find the dnn implementation)",
     "The framework could not start cuDNN: {message}",
     "Install the cuDNN that the framework asks for, and check that the GPU has memory free."},
    {kDriverMismatch, kOmen,
     R"(CUDA initialization: (?:The NVIDIA driver|Unexpected error|CUDA driver|Found no))"
     R"(|failed call to cuInit: \w*(?:MISMATCH|COMPAT|INSUFFICIENT))",
     "The GPU driver does not suit this build of the framework: {message}"},

    // The call itself was wrong, so it would fail again on any GPU.
    {kUserError, kSymptom,
     R"((?:CUDA|HIP) error: invalid (?:configuration )?argument|Error_?Invalid_?Configuration)"
     R"(|_STATUS_(?:BAD_PARAM|INVALID_(?:VALUE|SIZE))|miopenStatus(?:BadParm|InvalidValue))"
     R"(|CUFFT_INVALID_(?:SIZE|VALUE)|Cannot re-initialize CUDA in forked)"
     R"(|(?:CUDA|HIP) error: initialization error|when stream is capturing|error during capture)",
     "A call to the GPU was refused: {message}",
     "Check that operation's shapes and types, and use no GPU in a forked process."},

    // Errors that a GPU library returns after anything has gone wrong.
    {kDeviceFault, kSymptom,
     R"((?:CU[A-Z]+|HIP[A-Z]+)_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR))"
     R"(|(?:CU|HIP)FFT_(?:INTERNAL_ERROR|EXEC_FAILED)|rocblas_status_internal_error)"
     R"(|(?:CUDA|hip)_?Error_?Unknown|(?:CUDA|HIP) error: unknown error|busy or unavailable)"
     R"(|Error_?Devices?_?Unavailable|Unexpected Event status|Error polling for event status)"
     R"(|cuSolver internal error|failed to synchronize the stop event|GPU sync failed)"
     R"(|HSA_STATUS_ERROR\b|CUDNN_STATUS_\w*_CUDA_DRIVER|the GPU program failed to execute)"
     R"(|Failed to call ThenRnn\w+|could not synchronize on (?:CUDA|ROCM))",
     "A call to the GPU failed: {message}", kFindTheKernel},
});

}  // namespace

std::span<const Rule> DeviceRules() { return kDeviceRules; }

}  // namespace trainshed::worker
