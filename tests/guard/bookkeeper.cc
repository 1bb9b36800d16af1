// Plays the worker's part for the guard's tests, with the worker's own GuardTally.
//
// usage: guard_bookkeeper FILE WAIT_LIMIT_SECONDS ID...
// Each line of input is answered with one:
//   set GPU BUDGET ROOM CEILING UNCOUNTED WORTH_WAITING   ok
//   read GPU            the reading's fields, in order
//   needed GPU          that one field
//   bell MILLISECONDS   1 if the descriptor becomes readable in time, or 0

#include <poll.h>

#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include "worker/guard/tally.h"

int main(int argc, char** argv) {
  using trainshed::worker::GuardTally;
  if (argc < 3) return 2;
  std::vector<GuardTally::Gpu> gpus;
  for (int i = 3; i < argc; ++i) gpus.push_back({.id = argv[i]});
  const auto made = GuardTally::Create(argv[1], gpus, absl::Seconds(std::strtod(argv[2], nullptr)));
  std::cout << std::unitbuf << (made.ok() ? "ok" : made.status().message()) << '\n';
  if (!made.ok()) return 1;
  GuardTally& tally = **made;

  std::string command;
  int number = 0;
  while (std::cin >> command >> number) {
    if (command == "set") {
      trainshed::worker::GuardLimits limits;
      std::cin >> limits.budget >> limits.room >> limits.ceiling >> limits.uncounted >>
          limits.worth_waiting;
      tally.SetLimits(number, limits);
      std::cout << "ok\n";
    } else if (command == "read") {
      const trainshed::worker::GuardReading read = tally.Read(number);
      std::cout << read.counted << ' ' << read.high_water << ' ' << read.wanted << ' '
                << read.refused_total << ' ' << read.refused_size << ' ' << read.refusals << ' '
                << read.touched << ' ' << read.processes << '\n';
    } else if (command == "needed") {
      std::cout << tally.Read(number).needed << '\n';
    } else {
      pollfd bell = {.fd = tally.fd(), .events = POLLIN};
      std::cout << poll(&bell, 1, number) << '\n';
    }
  }
  return 0;
}
