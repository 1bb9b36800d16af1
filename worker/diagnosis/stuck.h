// Finds the process that the others of a hung job are waiting for. Pure.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace trainshed::worker {

struct StackFrame {
  std::string file;
  int line = 0;
  std::string function;
};

struct PythonThread {
  std::string name;
  // The deepest first.
  std::vector<StackFrame> frames;
};

struct PythonProcess {
  int pid = 0;
  int parent = 0;
  std::string command;
  std::optional<int> rank;
  // Its number among the workers of a PyTorch data loader, or -1 if that is not known.
  std::optional<int> loader_worker;
  // The main thread first. Empty if they could not be read, and `problem` says why.
  std::vector<PythonThread> threads;
  std::string problem;
};

// "rank 1", or "loader worker 0 of rank 1". Empty for a process that is neither.
std::string RoleOf(const PythonProcess& process);

struct Stuck {
  // Its role, or "process 123". Empty if no one process stands out, or it is the first
  // that runs the user's code.
  std::string who;
  // The deepest line of the user's own code. May be empty.
  std::string location;
  // The rest is about the same process, for comparing it with those of other nodes.
  std::optional<int> rank;
  bool loads_batches = false;
  // As in trainshed.v1.Standstill.
  int suspicion = 0;
};

// `processes` has parents before their children.
Stuck FindStuck(const std::vector<PythonProcess>& processes);

}  // namespace trainshed::worker
