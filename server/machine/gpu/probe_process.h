#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/file.h"
#include "base/process.h"
#include "server/machine/gpu/report.h"

namespace trainshed::server {

// Puts questions to trainshed-gpu-probe, which it starts as needed, and never blocks. Every
// question gets one report: a probe that dies or stays silent gets one with an error. After an
// error the probe is killed, and the next waits longer each time. A probe also dies with the thread
// that started it.
class ProbeProcess {
 public:
  // A probe's first answer may take `start_patience`, and each later one `patience`.
  ProbeProcess(std::vector<std::string> command, absl::Duration patience,
               absl::Duration start_patience)
      : command_(std::move(command)), patience_(patience), start_patience_(start_patience) {}
  ProbeProcess(const ProbeProcess&) = delete;
  ProbeProcess& operator=(const ProbeProcess&) = delete;
  ~ProbeProcess() { Kill(); }

  // Not while an answer is due, nor too soon after an error, nor while a killed probe is still
  // stuck in the kernel, where more would only pile up.
  bool CanAsk(absl::Time now) const;
  void Ask(absl::Time now);
  // To be called whenever descriptor() is readable or deadline() has passed.
  std::optional<ProbeReport> Collect(absl::Time now);
  // Ends the probe, so that the next question starts a fresh one.
  void Kill();

  int descriptor() const { return socket_.get(); }
  absl::Time deadline() const;
  bool busy() const { return busy_; }
  // When the latest question was put.
  absl::Time asked() const { return asked_; }
  // The last question to be settled got no answer in time.
  bool hung() const { return hung_; }

 private:
  absl::Status Start();
  void Receive();

  const std::vector<std::string> command_;
  const absl::Duration patience_;
  const absl::Duration start_patience_;
  // How long the probe may take over the latest question.
  absl::Duration allowed_;
  ProcessId process_;
  // Open until the probe is gone.
  Fd socket_;
  std::string received_;
  absl::Status spawned_;
  bool killed_ = false;
  bool busy_ = false;
  bool hung_ = false;
  int errors_in_a_row_ = 0;
  absl::Time asked_ = absl::InfinitePast();
  absl::Time retry_ = absl::InfinitePast();
};

}  // namespace trainshed::server
