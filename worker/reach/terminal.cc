#include "worker/reach/terminal.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/status_macros.h"

namespace trainshed::worker {

absl::StatusOr<Terminal> Terminal::Open(const v1::TerminalSize& size) {
  Fd master(posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC | O_NONBLOCK));
  std::array<char, 64> name{};
  if (!master || unlockpt(master.get()) != 0 ||
      ptsname_r(master.get(), name.data(), name.size()) != 0) {
    return ErrnoError("make a terminal");
  }
  ASSIGN_OR_RETURN(Fd device, OpenFile(name.data(), O_RDWR | O_NOCTTY));
  // So that Backspace takes back a whole character.
  if (termios settings{}; tcgetattr(device.get(), &settings) == 0) {
    settings.c_iflag |= IUTF8;
    tcsetattr(device.get(), TCSANOW, &settings);
  }
  Terminal terminal(std::move(master), std::move(device));
  terminal.Resize(size);
  return terminal;
}

Fd Terminal::OpenScreen() const { return Fd(fcntl(master_.get(), F_DUPFD_CLOEXEC, 0)); }

void Terminal::Resize(const v1::TerminalSize& size) const {
  const auto fit = [](int count, int usual) {
    return static_cast<uint16_t>(count > 0 ? std::min(count, 0xffff) : usual);
  };
  const winsize window{.ws_row = fit(size.lines(), 24), .ws_col = fit(size.columns(), 80)};
  ioctl(master_.get(), TIOCSWINSZ, &window);
}

void Terminal::Type(std::string_view keys) const {
  constexpr int kPatienceMs = 5000;
  for (pollfd room{.fd = master_.get(), .events = POLLOUT};
       !keys.empty() && poll(&room, 1, kPatienceMs) > 0;) {
    const ssize_t count = write(master_.get(), keys.data(), keys.size());
    if (count < 0 && errno != EAGAIN) return;
    keys.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

}  // namespace trainshed::worker
