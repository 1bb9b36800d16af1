// Operations that cannot run where they were sent: for lack of a kernel, or of their tensors.
#include <array>

#include "worker/diagnosis/rules.h"

namespace trainshed::worker {
namespace {

using enum Cause;
using enum Rank;

constexpr std::string_view kNoKernelForShape =
    "The GPU's library has no kernel for this operation and shape: {message}";
constexpr std::string_view kOtherBuild =
    "Install a build of the framework for this GPU, or run the job with --fallback-cpu.";

constexpr auto kOperationRules = std::to_array<Rule>({
    // Mistakes that are worded like the rows below, and that no other device would forgive.
    {kUserError, kCause,
     R"re("nll_loss\w*" not implemented for '(?:Float|Double|Int)')re"
     R"re(|"\w*(?:softmax|_loss|norm)\w*" not implemented for '(?:Long|Int|Byte|Char|Bool)')re"
     R"re(|device type at start of device string)re"
     R"re(|Invalid device string|Cast \w+ to \w+ is not supported)re",
     "The job gave an operation a wrong argument: {message}"},

    // Kernels that do not exist.
    {kKernelUnavailable, kCause,
     R"(no kernel image is available|invalid device function|No_?Binary_?For_?GPU)"
     R"(|Error_?Invalid_?Device_?Function|ErrorNoKernelImage|device kernel image is invalid)"
     R"(|(?:CUDA|hip)_?Error_?Invalid_?(?:Image|PTX|Kernel_?(?:Image|File))|_ARCH_MISMATCH)"
     R"(|rocBLAS(?:Lt)? error: (?:Cannot read|Could not (?:load|initialize)).*Tensile)"
     R"(|HSA_STATUS_ERROR_INVALID_(?:ISA|CODE_OBJECT)|aborting with status: 0x100f)"
     R"(|is not defined for option 'gpu-|invalid value for --gpu-architecture)"
     R"(|PTX JIT compilation failed|(?:Unknown|unsupported|invalid) (?:GPU|CUDA|HIP) arch)"
     R"(|unsupported AMDGPU version|named symbol not found|Unable to find code object)"
     R"(|No compatible code objects? found|No device code available for)"
     R"(|Missing metadata for __global__|SharedObjectInitFailed)"
     R"(|shared object initialization failed|no longer supports this GPU)"
     R"(|TensileLibrary\S*: (?:No such file|Illegal seek)|(?:hip|cuda)Success \((?:98|209) vs)"
     R"(|CUDA error\W{1,3}(?:code\W{1,3})?(?:98|209)\b|ptxas does not support CC)"
     R"(|(?:LLVM ERROR|error in backend): Cannot select|rocblas_status_excluded_from_build)",
     "This build of the framework has no code for the GPU's architecture: {message}", kOtherBuild},
    {kKernelUnavailable, kCause,
     R"(Unable to find a suitable algorithm|No execution plans support the graph)"
     R"(|No valid (?:execution plans|engine configs)|local memory limit exceeded)"
     R"(|MIOpen Error:.*(?:No \w+ (?:found|was found)|cannot be executed))"
     R"(|miopenStatus(?:NotImplemented|UnsupportedOp))"
     R"(|(?:CU[A-Z]+|HIP[A-Z]+)_STATUS_(?:MATRIX_TYPE_)?NOT_SUPPORTED\b)"
     R"(|CUDNN_STATUS_NOT_SUPPORTED_(?:GRAPH|SHAPE|DATA|LAYOUT|SHARED|PADDING|BAD|CUDA_GRAPH)"
     R"(|INVALID)|CUFFT_NOT_SUPPORTED|rocblas_status_not_implemented)"
     R"(|too many resources requested for launch|Launch_?Out_?Of_?Resources)"
     R"(|out of resource: (?:shared memory|threads)|Shared memory size limit exceeded)"
     R"(|uses too much shared data|No available kernel\. +Aborting|No operator found for)"
     R"(|No viable backend for|No suitable (?:kernel|convolution|solver))"
     R"(|could not create a primitive|MIOpen.*No invoker was registered)"
     R"(|could not find any implementation for node|Could not find an implementation for)"
     R"(|no kernel found to launch)",
     kNoKernelForShape},
    // A search for an algorithm also comes up empty when each one that it tries fails to allocate.
    {kKernelUnavailable, kSymptom,
     R"(Unable to find a valid cuDNN algorithm|No (?:suitable )?algorithm (?:worked|was found))"
     R"(|unable to find an engine to execute|no valid convolution algorithms)"
     R"(|Failed to determine best cudnn convolution|Autotuning failed for HLO)"
     R"(|No valid config found|All algorithms tried for .* failed|No algorithm without scratch)"
     R"(|Failed to find (?:conv|backward \w+) algorithm|cublasLt ran into an error)"
     R"(|blasLtMatmulAlgoGetHeuristic)",
     kNoKernelForShape,
     "Try a smaller batch, since the search also fails on a full GPU. Otherwise change that "
     "operation's shape or data type, or run the job with --fallback-cpu."},
    {kKernelUnavailable, kCause,
     R"(No OpKernel was registered to support Op '(?<operation>\w+)')"
     R"(|No registered '(?<operation>\w+)' OpKernel)"
     R"(|Could not find device for node.*= (?<operation>\w+))"
     R"(|Could not find valid device for node(?:.*node (?<operation>\w+))?)"
     R"(|Could not run '(?<operation>[\w:.]+)' with arguments from the)"
     R"(|operator '(?<operation>[\w:.]+)' is not currently (?:implemented|supported))"
     R"re(|"(?<operation>[\w:.]+)" not implemented for ')re"
     R"(|(?<operation>\w+) not supported on C\w+Type)"
     R"(|derivative for '?(?<operation>[\w:]+)'? is not implemented)"
     R"(|(?<operation>\w+) is not implemented for type torch)"
     R"(|(?<operation>\w+) does not have a deterministic implementation)"
     R"(|translation rule for primitive '(?<operation>\w+)')",
     "An operation[ ({operation})] has no kernel for this device and data type"},
    {kKernelUnavailable, kCause,
     R"(FlashAttention (?:\w+ )?only supports (?:Ampere|Turing|AMD|Hopper|head))"
     R"(|only supported on .{0,30}(?:compute capability|Ampere|Hopper|sm_?\d\d))"
     R"(|does not support bfloat16|requires \.target sm_\d+ or higher|\bis_sm\d+.{0,30} to be true)"
     R"(|too old to be supported by the triton|(?:CUDA|HIP) error: operation not supported)"
     R"(|(?:CUDA|hip)_?Error_?Not_?Supported|doesn.t support (?:bf16|float64))"
     R"(|requires (?:an? )?(?:GPU |device )?(?:with |of )?(?:compute|CUDA) capability)"
     R"(|on an? unsupported architecture|not supported (?:in|on) this architecture)"
     R"(|is not supported on (?:MPS|ROCm|this (?:GPU|device))|only supports? (?:the )?NHWC\b)"
     R"(|NCHW\b.{0,40}not supported on (?:the )?CPU)"
     R"(|UNIMPLEMENTED: .*(?:not (?:implemented|supported)|unsupported) .{0,30}(?:GPU|CPU|TPU)"
     R"(|platform)|Detected unsupported operations when trying to compile)"
     R"(|deterministic GPU implementation of .* is not)"
     R"(|could not find registered (?:compiler|platform))",
     "The GPU lacks a feature that the job uses: {message}"},
    {kKernelUnavailable, kSymptom,
     R"(miopenStatus(?:Unknown|Internal)Error|MIOpen Error:)"
     R"(|MIOpen(?:\(\w+\))?:? Error \[(?:Find|Compile|Build|Evaluate)|Code object build failed)"
     R"(|miopenStatusSuccess \([5-8] vs)"
     R"(|HIP error: the operation cannot be performed in the present|HIPRTC_ERROR_COMPILATION)",
     "MIOpen or HIP could not build or run a kernel: {message}"},
    {kKernelUnavailable, kHint, R"(is not compatible with the current PyTorch installation)",
     "This build of PyTorch has no code for the GPU's architecture", kOtherBuild},
    {kKernelUnavailable, kOmen, R"((?<arch>sm_\d+) is not compatible with the current PyTorch)",
     "This build of PyTorch has no code for the GPU's architecture[ ({arch})]", kOtherBuild},

    // Placement. A colocation group lists each of its operations with the devices that can run it.
    {kNone, kDetail,
     R"(^\s*(?<operation>\w+): CPU(?: XLA_\w+)*\s*$|supported device for op (?<operation>\w+))"},
    {kDevicePlacement, kCause,
     R"(Cannot assign a device (?:for operation|to node) '?(?<node>[^\s':]+))"
     R"(|Could not satisfy (?:explicit )?device specification|Cannot colocate nodes)"
     R"(|Cannot place the graph because|Cannot merge devices with incompatible)",
     "TensorFlow could not place an operation[ ({node})] on the device asked for"
     "[, because {operation} runs only on the CPU]",
     "Put that operation and its variables on the CPU, allow soft placement, or use an optimizer "
     "or layer that has a GPU kernel. With --fallback-cpu the whole job moves to the CPU."},
    {kDevicePlacement, kCause,
     R"(Expected all tensors to be on the same device(?:.*devices, (?<one>[\w:]+) and )"
     R"((?<other>[\w:]+)|.* is on (?<one>[\w:]+), different from other tensors on )"
     R"((?<other>[\w:]+))?)",
     "One operation was given tensors on different devices[, {one} and {other}]"},
    // Types that differ only in their precision are a plain mistake.
    {kDevicePlacement, kCause,
     R"(torch\.cuda\.\w+Tensor\W? (?:and \w+|but (?:found|got))(?: type)? \W?torch\.\w+Tensor)"
     R"(|CUDA\w+Type but (?:found|got)(?: type)? CPU)"
     R"(|\btorch\.\w+Tensor\W? (?:and \w+|but (?:found|got))(?: type)? \W?(?:torch\.cuda|MPS)"
     R"(|CUDA)|Input type \(CPU\w+\) and \w+ type \((?:torch\.)?(?:CUDA|MPS))"
     R"(|Input type \((?:CUDA|MPS|torch\.cuda)[\w.]+\) and \w+ type \((?:torch\.\w+\)|CPU))"
     R"(|Expected (?:object of )?(?:backend|device type) \w+ (?:and dtype \w+ )?but got)"
     R"(|Expected a '\w+' device type for generator|tensor from a generator of type)"
     R"(|can't convert \S+ (?:device type )?tensor to numpy)"
     R"(|indices should be either on cpu or on the same device|but found one of them on device)"
     R"(|are located on different GPUs|expected device \S+ (?:and dtype \w+ )?but got device)"
     R"(|is on CPU, but expected|must be on the current device|should be a 1D CPU int64 tensor)"
     R"(|Trying to access resource .* (?:located in|from) device|Received incompatible devices)"
     R"(|Attempting to deserialize object on (?:a )?CUDA device|Tensors must be CUDA and dense)"
     R"(|Placeholder storage has not been allocated on|is not on the expected device)"
     R"(|cannot be accessed from Triton \(cpu tensor)"
     R"(|Expected (?:all )?tensors? .{0,40}(?:to be on|on the same) (?:the same )?(?:device|GPU))"
     R"(|to have the same device as)"
     R"(|(?:must|should|need to) (?:all )?be (?:located )?on the same (?:\w+ )?device)"
     R"(|(?:must|should) be (?:an? )?(?:CUDA|CPU|GPU) tensor|\bis_cuda(?:\(\))? to be true)"
     R"(|module must have its parameters and buffers on device|cannot pin .torch\.cuda)"
     R"(|No backend type associated with device type|tensors are not at the same device)"
     R"(|Attempted to set the storage of a tensor on device)"
     R"(|Implicit conversion to a (?:host )?NumPy array)"
     R"(|Expected tensor.* to have (?:cuda|cpu) (?:DeviceType|Backend)|two different devices)"
     R"(|Expected a cuda device, but got|Cannot copy out of meta tensor|is on the meta device)"
     R"(|(?:params|state_steps).{0,30} (?:must|should not) be CUDA)"
     R"(|During Variant Host->Device Copy|Buffer passed to Execute\(\).* is on device)"
     R"(|is_cuda\(\) (?:INTERNAL )?ASSERT FAILED|THCTensor_\(checkGPU\))"
     R"(|Input type \(Variable\) and weight|unbox expects Dml)"
     R"(|device_ids and output_device arguments only work|was explicitly assigned to \S*device:)"
     R"(|Attempted to .* on (?:a )?different device)",
     "A tensor is not on the device where it is needed: {message}"},
});

}  // namespace

std::span<const Rule> OperationRules() { return kOperationRules; }

}  // namespace trainshed::worker
