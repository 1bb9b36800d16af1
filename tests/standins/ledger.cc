#include "tests/standins/ledger.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <string_view>
#include <utility>

namespace trainshed::standins {
namespace {

// Foreign PIDs count down from the largest that Linux gives.
constexpr pid_t kLargestPid = (1 << 22) - 1;
// As long as NVML's slowest sample.
constexpr int64_t kKernelMs = 1000;

int64_t NowMs() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

// A holder locks one byte of the device file, which the kernel unlocks when it dies or execs.
struct flock SlotLock(int card, const Card& state, const Holder& holder) {
  return {.l_type = F_WRLCK,
          .l_whence = SEEK_SET,
          .l_start = card * std::ssize(state.holders) + (&holder - state.holders.data()),
          .l_len = 1};
}

std::vector<Listed> ListHolders(const Card& card) {
  std::vector<Listed> listed;
  if (card.settings.pids == kHiddenPids) return listed;
  for (const Holder& holder : card.holders) {
    if (holder.pid == 0 || holder.bytes == 0) continue;
    if (holder.died_ms != 0 && card.settings.lists_dead == 0) continue;
    pid_t pid = holder.pid;
    if (card.settings.pids == kForeignPids) {
      const bool collides = card.settings.shown_pid != 0 && listed.empty();
      pid = collides ? static_cast<pid_t>(card.settings.shown_pid) : kLargestPid - pid;
    }
    // Managed memory is in the card's total, but in no process's figure.
    const int64_t bytes = card.settings.sizes == kZeroSizes ? 0 : holder.bytes - holder.managed;
    listed.push_back({pid, holder.roles, bytes, holder.busy_until_ms != 0});
  }
  return listed;
}

int UtilizationOf(const Card& card) {
  if (std::ranges::any_of(card.holders, &Holder::busy_until_ms)) return 100;
  const int64_t users = std::ranges::count_if(card.holders, [](const Holder& holder) {
    return holder.pid != 0 && holder.died_ms == 0 && holder.bytes > 0;
  });
  return static_cast<int>(
      std::min<int64_t>(100, card.settings.utilization + users * card.settings.utilization_each));
}

// Files that change at nearly the same instant, as a driver's do.
class Update {
 public:
  void Add(const std::string& path, int64_t number) {
    const std::string text = std::to_string(number) + "\n";
    const int file = open(Part(path).c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    if (file < 0) return;
    // Otherwise ext4 writes the file out when it is renamed.
    posix_fallocate(file, 0, std::ssize(text));
    if (write(file, text.data(), text.size()) > 0) paths_.push_back(path);
    close(file);
  }

  void Commit() const {
    for (const std::string& path : paths_) rename(Part(path).c_str(), path.c_str());
  }

 private:
  static std::string Part(std::string path) { return path.insert(path.rfind('/') + 1, "."); }

  std::vector<std::string> paths_;
};

int64_t OwnRoles() {
  const char* value = getenv("STANDIN_GRAPHICS");
  if (value == nullptr) return kCompute;
  return std::string_view(value) == "too" ? kCompute | kGraphics : kGraphics;
}

}  // namespace

class Ledger::Lock {
 public:
  explicit Lock(Shared* shared) : mutex_(&shared->mutex) {
    // The totals that a killed holder may have left half changed are recounted by every sweep.
    if (pthread_mutex_lock(mutex_) == EOWNERDEAD) pthread_mutex_consistent(mutex_);
  }
  Lock(const Lock&) = delete;
  ~Lock() { pthread_mutex_unlock(mutex_); }

 private:
  pthread_mutex_t* mutex_;
};

Ledger* Ledger::Open(const std::string& folder) {
  const int file = open((folder + "/ledger").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0644);
  if (file < 0) return nullptr;
  const bool fresh = lseek(file, 0, SEEK_END) == 0;
  void* memory = MAP_FAILED;
  if (!fresh || ftruncate(file, sizeof(Shared)) == 0) {
    memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  close(file);
  if (memory == MAP_FAILED) return nullptr;
  auto* shared = static_cast<Shared*>(memory);
  if (fresh) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&shared->mutex, &attributes);
  }
  return new Ledger(folder, shared);
}

Ledger* Ledger::OfThisProcess() {
  static Ledger* const ledger = [] {
    const char* folder = getenv("STANDIN_GPUS");
    Ledger* opened = folder == nullptr ? nullptr : Open(folder);
    if (opened != nullptr) {
      pthread_atfork(nullptr, nullptr, [] { OfThisProcess()->own_slots_ = {}; });
    }
    return opened;
  }();
  return ledger;
}

std::vector<int> Ledger::CardsOf(Vendor vendor) {
  const Lock lock(shared_);
  std::vector<int> cards;
  for (int card = 0; card < shared_->count; ++card) {
    if (shared_->cards[card].settings.vendor == vendor) cards.push_back(card);
  }
  return cards;
}

void Ledger::Configure(int card, const Settings& settings) {
  const Lock lock(shared_);
  shared_->cards.at(card).settings = settings;
  shared_->count = std::max(shared_->count, card + 1);
  Publish(card);
}

Settings Ledger::SettingsOf(int card) {
  const Lock lock(shared_);
  return shared_->cards[card].settings;
}

Card Ledger::Read(int card) {
  const Lock lock(shared_);
  Sweep(card);
  return shared_->cards[card];
}

std::vector<Listed> Ledger::List(int card) { return ListHolders(Read(card)); }

int Ledger::Utilization(int card) { return UtilizationOf(Read(card)); }

void Ledger::RaiseXid(int card, int64_t xid) {
  const Lock lock(shared_);
  Card& state = shared_->cards[card];
  state.xids[state.xid_count++ % state.xids.size()] = xid;
}

void Ledger::AwaitRunning(int card, std::optional<Lock>& lock) {
  for (lock.emplace(shared_); own_slots_[card] != nullptr && own_slots_[card]->state != kRunning;
       lock.emplace(shared_)) {
    lock.reset();
    usleep(2000);
  }
}

bool Ledger::ChangeProcess(pid_t pid, const std::function<void(Card&, Holder&)>& change) {
  const Lock lock(shared_);
  bool found = false;
  for (int card = 0; card < shared_->count; ++card) {
    Sweep(card);
    for (Holder& holder : shared_->cards[card].holders) {
      if (holder.pid != pid || holder.died_ms != 0) continue;
      change(shared_->cards[card], holder);
      found = true;
    }
    Sweep(card);
  }
  return found;
}

bool Ledger::Hold(int card, int64_t change, bool managed) {
  std::optional<Lock> lock;
  AwaitRunning(card, lock);
  Card& state = shared_->cards[card];
  const auto fits = [&] {
    return change <= 0 || change <= state.settings.total - state.settings.reserved - state.used;
  };
  if (!fits()) Sweep(card);
  Holder* own = fits() ? OwnSlot(card) : nullptr;
  if (own == nullptr) {
    ++state.refusals;
    return false;
  }
  change = std::max(change, -own->bytes);
  own->bytes += change;
  if (managed) own->managed += change;
  state.used += change;
  if (state.used > state.peak) {
    Sweep(card);
    state.peak = std::max(state.peak, state.used);
  }
  Publish(card);
  return true;
}

void Ledger::Launch(int card) {
  std::optional<Lock> lock;
  AwaitRunning(card, lock);
  Holder* own = OwnSlot(card);
  if (own != nullptr && std::exchange(own->busy_until_ms, NowMs() + kKernelMs) == 0) Publish(card);
}

int Ledger::DeviceFile(int card) {
  const Vendor vendor = shared_->cards[card].settings.vendor;
  int& file = device_files_[vendor];
  if (file < 0) {
    const std::string path = folder_ + (vendor == kAmd ? "/dev/kfd" : "/dev/nvidiactl");
    file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0644);
  }
  return file;
}

Holder* Ledger::OwnSlot(int card) {
  if (own_slots_[card] != nullptr) return own_slots_[card];
  Sweep(card);
  Card& state = shared_->cards[card];
  for (Holder& holder : state.holders) {
    struct flock range = SlotLock(card, state, holder);
    if (holder.pid != 0 || fcntl(DeviceFile(card), F_SETLK, &range) != 0) continue;
    holder = {.pid = getpid(), .roles = OwnRoles()};
    return own_slots_[card] = &holder;
  }
  return nullptr;
}

void Ledger::Sweep(int card) {
  Card& state = shared_->cards[card];
  bool changed = false;
  state.used = 0;
  for (Holder& holder : state.holders) {
    if (holder.pid == 0) continue;
    struct flock range = SlotLock(card, state, holder);
    // Unlike F_GETLK, this also sees the caller's own locks.
    if (holder.died_ms == 0 && fcntl(DeviceFile(card), F_OFD_GETLK, &range) == 0 &&
        range.l_type == F_UNLCK) {
      holder.died_ms = NowMs();
      changed = true;
    }
    if (holder.busy_until_ms != 0 && (holder.died_ms != 0 || NowMs() >= holder.busy_until_ms)) {
      holder.busy_until_ms = 0;
      changed = true;
    }
    if (holder.died_ms != 0 && NowMs() - holder.died_ms >= state.settings.free_delay_ms) {
      holder = {};
      changed = true;
    }
    state.used += holder.bytes;
  }
  if (changed) Publish(card);
}

void Ledger::Publish(int card) {
  const Card& state = shared_->cards[card];
  if (state.settings.vendor != kAmd) return;
  const std::string device =
      folder_ + "/sys/class/drm/renderD" + std::to_string(128 + card) + "/device/";
  Update update;
  if (state.settings.failure == kNoFailure) {
    update.Add(device + "gpu_busy_percent", UtilizationOf(state));
    update.Add(device + "mem_info_vram_used", state.used + state.settings.reserved);
  }

  const std::string processes = folder_ + "/sys/class/kfd/kfd/proc/";
  const std::string figure = "/vram_" + std::to_string(1000 + card);
  std::vector<std::string> listed;
  for (const Listed& process : ListHolders(state)) {
    if ((process.roles & kCompute) == 0) continue;
    const std::string& folder = listed.emplace_back(processes + std::to_string(process.pid));
    mkdir(folder.c_str(), 0755);
    if (state.settings.sizes == kUnavailableSizes) {
      unlink((folder + figure).c_str());
    } else {
      update.Add(folder + figure, process.bytes);
    }
  }
  update.Commit();
  DIR* entries = opendir(processes.c_str());
  if (entries == nullptr) return;
  while (const dirent* entry = readdir(entries)) {
    const std::string folder = processes + entry->d_name;
    if (entry->d_name[0] == '.' || std::ranges::count(listed, folder) > 0) continue;
    // A folder with no figure at all is another card's, and is for that card to remove.
    if (unlink((folder + figure).c_str()) == 0 || state.settings.sizes == kUnavailableSizes) {
      rmdir(folder.c_str());
    }
  }
  closedir(entries);
}

}  // namespace trainshed::standins
