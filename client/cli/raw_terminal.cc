#include "client/cli/raw_terminal.h"

#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

namespace trainshed {
namespace {

// A signal handler has no other way to these.
termios settings_before;
struct sigaction on_terminate_before;
std::atomic<const Doorbell*> resize_bell = nullptr;

void RestoreTerminal() {
  tcsetattr(STDIN_FILENO, TCSANOW, &settings_before);
  sigaction(SIGTERM, &on_terminate_before, nullptr);
}

}  // namespace

absl::StatusOr<v1::TerminalSize> SizeOfOwnTerminal() {
  winsize window{};
  if (ioctl(STDIN_FILENO, TIOCGWINSZ, &window) != 0) {
    return absl::InvalidArgumentError("standard input is not a terminal; piped input needs no -it");
  }
  v1::TerminalSize size;
  size.set_columns(window.ws_col);
  size.set_lines(window.ws_row);
  return size;
}

RawTerminal::RawTerminal(Console* console, const Doorbell* resized) : console_(*console) {
  tcgetattr(STDIN_FILENO, &settings_before);
  resize_bell = resized;
  struct sigaction action{};
  action.sa_flags = SA_RESTART;
  action.sa_handler = [](int) {
    if (const Doorbell* bell = resize_bell) bell->Ring();
  };
  sigaction(SIGWINCH, &action, nullptr);
  action.sa_handler = [](int signal) {
    RestoreTerminal();
    kill(getpid(), signal);
  };
  sigaction(SIGTERM, &action, &on_terminate_before);
  termios raw = settings_before;
  cfmakeraw(&raw);
  tcsetattr(STDIN_FILENO, TCSANOW, &raw);
  console_.SetRaw(true);
}

RawTerminal::~RawTerminal() {
  resize_bell = nullptr;
  RestoreTerminal();
  console_.SetRaw(false);
}

}  // namespace trainshed
