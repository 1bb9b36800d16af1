// Failures of the program itself: what it lacks, how it crashes, and how its runtime says so.
// Python's exceptions need no rows: one that no rule explains is a user_error.
#include <array>

#include "worker/diagnosis/rules.h"

namespace trainshed::worker {
namespace {

using enum Cause;
using enum Rank;

constexpr std::string_view kFailedWith = "The job failed with {message}";
constexpr std::string_view kInstallProgram =
    "Check its spelling, and that it is installed and on the job's PATH.";
constexpr std::string_view kAddLibrary =
    "Install it, or add its folder with --env LD_LIBRARY_PATH=FOLDER.";
constexpr std::string_view kReinstall =
    "Reinstall those packages together, or name an environment where they agree with --python.";

constexpr auto kProgramRules = std::to_array<Rule>({
    // The command. The worker itself prints "cannot run".
    {kMissingDependency, kCause, R"(^cannot run '(?<program>.*)': No such file or directory)",
     "The program {program}, or the interpreter on its first line, was not found", kInstallProgram},
    {kUserError, kCause, R"(^cannot run '(?<program>.*)': (?<reason>.+))",
     "The program {program} cannot be run: {reason}",
     "Check that it is executable (chmod +x), and that a script starts with a #! line."},
    {kMissingDependency, kHint,
     R"((?<program>[^\s:]+): command not found|\d: (?:exec: )?(?<program>[^\s:]+): not found$)"
     R"(|env: (?<program>[^\s:]+): No such file|(?<program>[^\s:]+): bad interpreter)",
     "The program {program} was not found", kInstallProgram},
    {kUserError, kFatal, R"(: can't open file '(?<file>[^']+)': \[Errno \d+\] (?<reason>.+))",
     "Python cannot open {file}: {reason}", "Check the path, which starts at the job's folder."},

    // Modules and libraries.
    {kMissingDependency, kRoot, R"((?<library>[^\s:]+): cannot allocate memory in static TLS)",
     "The shared library {library} was loaded too late to get its thread-local storage",
     "Import it first, or load it with --env LD_PRELOAD=LIBRARY."},
    {kMissingDependency, kCause,
     R"((?<library>[^\s:'"]+): cannot open shared object file)"
     R"(|Could not load library (?<library>\S*\w)|Unable to load any of \{(?<library>[^,}]+))"
     R"(|(?<library>\blib[\w.*+-]+\.so\S*) (?:can)?not found)"
     R"(|Library not loaded: (?<library>\S+))"
     R"(|failed to open (?<library>(?:lib)?nvrtc-builtins\S*\w))"
     R"(|Could not locate (?<library>\S+\.dll))"
     R"(|Could not find (?:module )?'(?<library>[^']+\.dll)|(?<library>\w+) library not found)"
     R"(|WinError 12[67]\].*Error loading "(?<library>[^"]+))"
     R"(|cannot open input file '(?<library>\w+\.lib))",
     "The shared library {library} was not found", kAddLibrary},
    {kMissingDependency, kCause, R"(No module named '?(?<module>[\w.]*\w))",
     "Python has no module named {module}",
     "Add its package with --pip or --requirements, or name a Python that has it with --python."},
    {kMissingDependency, kCause,
     R"(version [`'](?:GLIBC|GLIBCXX|CXXABI|GOMP|OPENSSL)_\S+ not found|undefined symbol: )"
     R"(|symbol lookup error|binary incompatibility|compiled against (?:API|ABI) version)"
     R"(|operator torchvision::\w+ does not exist|Couldn't load custom C\+\+ ops)"
     R"(|Error: Numpy is not available|Descriptors cannot (?:not )?be created directly)"
     R"(|jaxlib (?:is )?version \S+ .*(?:incompatible with|requires version)|\bVersionConflict: )",
     "A library was built for another version of one that it loads: {message}", kReinstall},
    {kMissingDependency, kCause,
     R"(Torch not compiled with \w+ enabled|doesn't have (?:NCCL|MPI) built in)"
     R"(|not compiled with (?:GPU|CUDA) support)"
     R"(|Error: .*(?:compiled|built) without (?:GPU|CUDA|cuDNN|NCCL|MPI))"
     R"(|not linked with support for|Extension \S+ has not been built)"
     R"(|Cannot use GPU in CPU-only Caffe)",
     "This build of the framework lacks what the job uses: {message}",
     "Install a build that has it, or run the job on the CPU."},
    {kMissingDependency, kCause,
     R"(Ninja is required|CUDA_HOME (?:environment variable is not set|does not exist))"
     R"(|libdevice not found|cannot find -l\w+)"
     R"(|(?:Couldn't|Failed to) (?:invoke|launch) ptxas)"
     R"(|No such file or directory: '(?:\S*/)?(?:nvcc|nvidia-smi|ninja|ffmpeg|ffprobe)"
     R"(|git|java)'|command '\S*nvcc' failed: No such)"
     R"(|ffmpeg (?:was not found|is not installed|not found))"
     R"(|No such file or directory: .\S*ptxas|fatal error: '\S+' file not found)"
     R"(|No PTX compilation provider is available)"
     R"(|Cannot find (?:ptxas|a working triton installation))"
     R"(|Couldn't find a suitable version of ptxas|bitcode module not found|JAVA_HOME is not set)"
     R"(|ExecutableNotFound: )"
     R"(|\bnvcc: (?:command )?not found|cannot open source file "\S+\.h")"
     R"(|Couldn't find appropriate backend to handle|No audio I/O backend is available)"
     R"(|RUNTIME_PREREQUISITE_MISSING|SUBLIBRARY_UNAVAILABLE|Jit_?Compiler_?Not_?Found)",
     "A tool that the job needs is missing: {message}", kInstallProgram},
    {kMissingDependency, kCause,
     R"(there is no package called|Package \S+ not found in current path|Cannot find module ')"
     R"(|java\.lang\.(?:ClassNotFoundException|NoClassDefFoundError|UnsatisfiedLinkError))"
     R"(|Could not find or load main class|Can't locate \S+ in @INC|cannot load such file)"
     R"(|PackageNotFoundError|DistributionNotFound|requires the \S+ library but it was not found)"
     R"(|Op type not registered|No package metadata was found|Missing optional dependency)"
     R"(|CUDA Setup failed despite|Unable to load cu\w+\. Is it installed|DLL load failed)"
     R"(|Resource \S+ not found\.\s*$|Can.t find model .\w+.\. It doesn.t seem)",
     "A package that the job needs is missing: {message}"},
    {kUserError, kCause, R"(most likely due to a circular import|attempted relative import)",
     "The job's modules import each other wrongly: {message}"},
    {kMissingDependency, kFatal, R"(\bImportError: |\bModuleNotFoundError: )", kFailedWith,
     kReinstall},

    {kMissingDependency, kOmen,
     R"(Could not load dynamic library '(?<library>\w*(?:cudnn|cublas|MIOpen|rocblas)[^']*))",
     "The shared library {library} was not found", kAddLibrary},
    {kMissingDependency, kSymptom,
     R"(Failed to load the native TensorFlow runtime|(?:Error|UNKNOWN): +JIT compilation failed)"
     R"(|^JIT compilation failed|Failed to import \S+ because of the following error)",
     "Part of the framework could not be loaded or compiled: {message}", kReinstall},
    {kMissingDependency, kSymptom, R"(Error building extension '(?<extension>\w+))",
     "The extension {extension} could not be built",
     "The compiler's errors are in the log. Check that the compiler and toolkit suit the "
     "framework."},
    {kMissingDependency, kFatal,
     R"(\w+Error: .*(?:\bpip install|is not installed|to be installed|please install)"
     R"(|need to install|have you installed))",
     "A package that the job needs is missing: {message}"},

    // A native check of the job's input, raised as an exception.
    {kUserError, kFatal,
     R"((?:MXNet|XGBoost|LightGBM|DGL|TVM)Error: .*Check failed: (?<check>.+))"
     R"(|(?:Runtime|Assertion)Error: Assertion [`'](?<check>.+)' failed)",
     "A library refused the job's input, on its check `{check}`"},

    // Native code that stops itself.
    {kNativeCrash, kFatal, R"(Check failed: (?<check>.+))",
     "Native code aborted on its check `{check}`"},
    {kNativeCrash, kFatal,
     R"(: Assertion [`'](?<check>.+)' failed|(?-i:A)ssertion failed: (?<check>.+))"
     R"(|Error: (?<check>.*)INTERNAL ASSERT FAILED)",
     "Native code failed its assertion[ `{check}`]"},
    {kNativeCrash, kFatal,
     R"(double free or corruption|double free detected|corrupted (?:size vs|double-linked))"
     R"(|(?:free|malloc|realloc|munmap_chunk|malloc_consolidate)\(\): \w+)"
     R"(|stack smashing detected|buffer overflow detected|ERROR: AddressSanitizer)"
     R"(|Attempt to free invalid pointer)",
     "Native code corrupted memory: {message}"},
    {kNativeCrash, kFatal,
     R"((?:^|: )F\d{0,4} [^\]]*\.cc:\d+\] (?<reason>.+)|LLVM ERROR: (?<reason>.+))"
     R"(|fatal runtime error: (?<reason>.+)|OMP: Error #\d+: (?<reason>.+))",
     "Native code aborted: {reason}"},

    // A signal that ended one of the job's processes, in the words of whatever started it.
    {kNativeCrash, kFatal,
     R"(Fatal Python error: (?<signal>Segmentation fault|Bus error|Illegal|Floating))"
     R"(|killed by signal: (?<signal>Segmentation fault|Illegal|Floating))"
     R"(|(?<signal>Segmentation fault|Bus error|Illegal instruction)"
     R"(|Floating point exception) +\(core dumped\)|(?:^|\d )Segmentation (?<signal>fault)\b)"
     R"(|Unexpected segmentation (?<signal>fault))"
     R"(|(?:terminated with|died with|Caught|received|exited on) signal:? (?<signal>SIG(?:SEGV)"
     R"(|BUS|ILL|FPE)|11|[478])\b|Signals\.(?<signal>SIG(?:SEGV|BUS|ILL|FPE)))"
     R"(|exitcode *: -(?<signal>11|[478])\b|return code = -(?<signal>11|[478])\b)"
     R"(|the workers are \{(?<signal>SIG(?:SEGV|BUS|ILL|FPE))|\*\*\* caught (?<signal>segfault))"
     R"(|^# +(?<signal>SIG\w+) \(0x\w+\) at pc=|(?<signal>SIGSEGV): segmentation violation)"
     R"(|Signal: (?<signal>Segmentation fault|Illegal instruction|Floating point))"
     R"(|task \d+: (?<signal>Segmentation fault|Illegal instruction))"
     R"(|`(?<signal>Segmentation fault|Illegal instruction)` is detected)"
     R"(|Windows fatal exception: |(?<signal>SIG(?:SEGV|ILL|FPE))\)? (?:\(@\w+\) )?received)",
     "The job crashed in native code[ with {signal}]"},
    {kKilled, kSymptom,
     R"(exitcode *: -(?<signal>9)\b|return code = -(?<signal>9)\b|Signals\.(?<signal>SIGKILL))"
     R"(|(?:terminated with|exited on) signal (?<signal>SIGKILL|9)\b)"
     R"(|SignalException: Process \d+ got signal: (?<signal>\d+))"
     R"(|killed by signal: (?<signal>Terminated))",
     "One of the job's processes was killed by {signal}, which Trainshed did not send"},
    {kKilled, kSymptom, R"(CANCELLED AT .* DUE TO|^KeyboardInterrupt\s*$)",
     "The job was interrupted from outside: {message}"},

    {kUserError, kFatal, R"(^(?:bdb\.)?BdbQuit\s*$)", "The job's debugger quit",
     "A breakpoint needs 'trainshed run -it'. Take it out to run the job unattended."},
    {kUserError, kFatal, R"(EOFError: EOF when reading a line)",
     "The job asked for typed input, and got none",
     "Use 'trainshed run -it' to answer it, or pipe its input to 'trainshed run'."},

    // Uncaught errors in other languages.
    {kUserError, kFatal,
     R"(Exception in thread "[^"]*" (?<error>.+)|^panic: (?<error>.+))"
     R"(|^ERROR: LoadError: (?<error>.+)|thread '[^']*' (?:\(\d+\) )?panicked at (?<error>.+))",
     "The job failed with {error}"},
    {kUserError, kSymptom, R"(^Error in .+ :|^\S+: error: (?:unrecognized|argument|the following))",
     kFailedWith},

    // What is left when the first failure printed nothing.
    {kNativeCrash, kEcho, R"(\bwhat\(\): +(?<reason>.+))",
     "Native code threw an exception that nothing caught: {reason}"},
    {kNativeCrash, kEcho,
     R"(terminate called (?:after|without|recursively)|Fatal Python error: \w+: )"
     R"(|pure virtual method called)",
     "Native code aborted: {message}"},
    {kNativeCrash, kEcho,
     R"(Fatal Python error: (?<signal>Aborted)|(?<signal>Aborted) +\(core dumped\))"
     R"(|exitcode *: -(?<signal>6)\b|return code = -(?<signal>6)\b)"
     R"(|(?:terminated with|killed by) signal:? (?<signal>SIGABRT|Aborted))"
     R"(|Signals\.(?<signal>SIGABRT))",
     "The job crashed in native code with {signal}"},
    {kKilled, kEcho,
     R"(DataLoader worker \(pid.*exited unexpectedly|BrokenProcessPool|TerminatedWorkerError)"
     R"(|subprocesses has abruptly died|WorkerLostError|worker died unexpectedly)",
     "One of the job's helper processes died without a word: {message}"},
    {kKilled, kHint, R"(^Killed\s*$|\d Killed  +\S)",
     "One of the job's processes was killed by SIGKILL, which Trainshed did not send"},
    {kUserError, kEcho,
     R"(ChildFailedError|CalledProcessError: |ProcessExitedException|ProcessRaisedException)"
     R"(|exits with return code = [1-9]|BrokenPipeError|\bEOFError|ConnectionResetError)",
     kFailedWith},
});

}  // namespace

std::span<const Rule> ProgramRules() { return kProgramRules; }

}  // namespace trainshed::worker
