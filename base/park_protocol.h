// How the server and workers use trainshed-gpu-park, which alone calls the driver to park.
//
//   park LOCK_MS LEAST PID...   Parks those that use CUDA, of which there must be LEAST. Before it
//                               touches any, it prints their PIDs on one line.
//   restore PID...              Brings each back to running, from whatever state it is in.
//   try GPU_ID FOLDER           Parks and restores a process of its own, and checks its memory.
//
// Its last line is kDone, or else says what failed, as a clause.
#pragma once

#include <string_view>

namespace trainshed::park {

inline constexpr std::string_view kProgram = "trainshed-gpu-park";
inline constexpr char kPark[] = "park";
inline constexpr char kRestore[] = "restore";
inline constexpr char kTry[] = "try";
inline constexpr std::string_view kDone = "done";

// The line that tells the outcome. Empty if the program died first.
inline std::string_view LastLine(std::string_view output) {
  if (output.ends_with('\n')) output.remove_suffix(1);
  const std::string_view line = output.substr(output.rfind('\n') + 1);
  return line.find_first_not_of("0123456789 ") == std::string_view::npos ? "" : line;
}

}  // namespace trainshed::park
