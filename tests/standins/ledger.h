// The memory of the stand-in GPUs, in a file that every process maps.
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace trainshed::standins {

enum Vendor : int64_t { kNvidia, kAmd };
enum Sizes : int64_t { kExactSizes, kUnavailableSizes, kZeroSizes };
enum Pids : int64_t { kLocalPids, kForeignPids, kHiddenPids };
enum Failure : int64_t { kNoFailure, kHang, kError, kCrash, kLost };
enum Role : int64_t { kCompute = 1, kGraphics = 2 };
enum Parking : int64_t { kAbsent, kWorks, kBusy, kRefuses, kHangs, kBreaks, kCorrupts };
// The numbers are those of CUprocessState.
enum ProcessState : int64_t { kRunning, kLocked, kCheckpointed, kFailed };

// What a test may change at any moment. standins.py has the same fields, and explains them.
struct Settings {
  Vendor vendor;
  int64_t total;
  int64_t reserved;
  int64_t context;
  int64_t pool_step;
  int64_t display;
  int64_t utilization;
  int64_t utilization_each;
  int64_t free_delay_ms;
  int64_t lists_dead;
  Sizes sizes;
  Pids pids;
  int64_t shown_pid;
  int64_t wide_records;
  int64_t old_driver;
  int64_t mig;
  int64_t integrated;
  int64_t compute_mode;
  Failure failure;
  int64_t init_error;
  int64_t pci_bus;
  Parking parking;
  std::array<char, 48> id;
  std::array<char, 64> model;
};

struct Holder {
  // 0 in a free slot.
  pid_t pid;
  int64_t roles;
  int64_t bytes;
  // The part of that which is managed memory.
  int64_t managed;
  // Until when its last kernel keeps the card busy, or 0.
  int64_t busy_until_ms;
  // When it was first seen dead, or 0.
  int64_t died_ms;
  ProcessState state;
  // What it held before it was checkpointed.
  int64_t parked;
  // It has shared memory with another process.
  bool exchanged;
  // A restore has changed its memory.
  bool corrupted;
};

struct Card {
  Settings settings;
  int64_t used;
  int64_t peak;
  int64_t refusals;
  int64_t xid_count;
  std::array<int64_t, 64> xids;
  std::array<Holder, 128> holders;
};

// A process as the driver lists it.
struct Listed {
  pid_t pid;
  int64_t roles;
  int64_t bytes;
  bool busy;
};

// Thread-safe, and sound after any process is killed at any instant. For an AMD card it also keeps
// the changing files of FOLDER/sys up to date.
class Ledger {
 public:
  static constexpr int kMaxCards = 8;

  // Makes the ledger if there is none. Null if that fails.
  static Ledger* Open(const std::string& folder);
  // The one that STANDIN_GPUS names, or null.
  static Ledger* OfThisProcess();

  // The cards of one vendor, in the order they were added.
  std::vector<int> CardsOf(Vendor vendor);
  // Adds the card if `card` is the next number.
  void Configure(int card, const Settings& settings);
  Settings SettingsOf(int card);
  // Its state, once what the dead held has come back.
  Card Read(int card);
  std::vector<Listed> List(int card);
  int Utilization(int card);
  void RaiseXid(int card, int64_t xid);

  // These two wait while the process is not in the running state.

  // Changes what this process holds. False, with nothing changed, if the card lacks the room.
  bool Hold(int card, int64_t change, bool managed = false);
  // Makes the card busy for a moment, in this process's name.
  void Launch(int card);

  // Calls `change` under the lock, with what a live process has on each card. False if it has
  // nothing on any.
  bool ChangeProcess(pid_t pid, const std::function<void(Card&, Holder&)>& change);

 private:
  struct Shared {
    pthread_mutex_t mutex;
    int count;
    std::array<Card, kMaxCards> cards;
  };
  class Lock;

  Ledger(std::string folder, Shared* shared) : folder_(std::move(folder)), shared_(shared) {}

  int DeviceFile(int card);
  Holder* OwnSlot(int card);
  void AwaitRunning(int card, std::optional<Lock>& lock);
  void Sweep(int card);
  void Publish(int card);

  const std::string folder_;
  Shared* const shared_;
  std::array<int, 2> device_files_ = {-1, -1};
  std::array<Holder*, kMaxCards> own_slots_{};
};

}  // namespace trainshed::standins
