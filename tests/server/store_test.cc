// A program of its own, since it enters a mount namespace, and only one with no threads may.
#include "server/store/store.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <algorithm>
#include <random>

#include "absl/strings/str_cat.h"
#include "base/file.h"
#include "gtest/gtest.h"

namespace trainshed::server {
namespace {

constexpr Bytes kPage = KiB(4);

// The mount is this process's alone, and goes with it.
bool MountSmallDisk(const Path& folder) {
  const uid_t user = getuid();
  const gid_t group = getgid();
  const auto set = [](const char* file, std::string_view text) {
    const absl::StatusOr<Fd> opened = OpenFile(file, O_WRONLY);
    return opened.ok() && WriteAll(opened->get(), text).ok();
  };
  return unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0 && set("/proc/self/setgroups", "deny") &&
         set("/proc/self/uid_map", absl::StrCat("0 ", user, " 1")) &&
         set("/proc/self/gid_map", absl::StrCat("0 ", group, " 1")) &&
         mount("tmpfs", folder.c_str(), "tmpfs", 0, "size=8m") == 0;
}

// Another program on the same disk.
class Filler {
 public:
  explicit Filler(Path path)
      : path_(std::move(path)), file_(OpenFile(path_, O_WRONLY | O_CREAT).value()) {}

  // It fails if the store's own threads take some first, and that is as good.
  void TakeWhatIsFree() const {
    const auto free = static_cast<Bytes>(std::filesystem::space(path_).available);
    posix_fallocate(file_.get(), Size(), free);
  }
  void GiveBack(Bytes size) const {
    std::filesystem::resize_file(path_, Size() - std::min(size, Size()));
  }

 private:
  Bytes Size() const { return FileSize(file_).value(); }

  Path path_;
  Fd file_;
};

TEST(StoreTest, ADiskThatFillsAgainAndAgainNeitherHangsItNorLosesACommit) {
  const Path disk = testing::TempDir();
  if (!MountSmallDisk(disk)) GTEST_SKIP() << "this machine does not let users make namespaces";
  const Layout layout{disk};
  std::unique_ptr<Store> store = Store::Open(layout, "owner").value();
  const auto add = [&](int number) {
    JobRecord record;
    record.set_id(number);
    v1::JobSpec spec;
    spec.add_command(std::string(900, 'x'));
    return store->AddJob(record, spec);
  };

  alarm(120);  // A hang fails the test, and does not stop the suite.
  std::seed_seq seed = {1};
  std::mt19937 dice(seed);
  std::vector<int> committed;
  const Filler filler(disk / "filler");
  constexpr int kRounds = 600;
  for (int number = 1; number <= kRounds; ++number) {
    // Only scraps come back, so that the disk fills at each step of a recovery in turn.
    const auto draw = dice() % 5;
    if (draw < 2 && number > 1) filler.TakeWhatIsFree();
    if (draw == 2) filler.GiveBack(kPage * static_cast<Bytes>(dice() % 12));
    const absl::Status status = add(number);
    if (status.ok()) committed.push_back(number);
    ASSERT_TRUE(status.ok() || absl::IsResourceExhausted(status)) << status;
    ASSERT_TRUE(store->GetJob(JobId{committed.back()}).ok());
  }
  EXPECT_LT(std::ssize(committed), kRounds);

  filler.GiveBack(MiB(8));
  EXPECT_EQ(add(kRounds + 1), absl::OkStatus());
  store.reset();
  store = Store::Open(layout, "owner").value();
  for (const int number : committed) EXPECT_TRUE(store->GetJob(JobId{number}).ok()) << number;
  alarm(0);
}

}  // namespace
}  // namespace trainshed::server
