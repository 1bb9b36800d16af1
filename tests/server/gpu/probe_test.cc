#include <unistd.h>

#include <deque>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/machine/gpu/probe/open_files.h"
#include "server/machine/gpu/probe/reader.h"
#include "tests/base/scratch_folder.h"

namespace trainshed::server {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;

TEST(ReportTest, ANameCannotForgeAField) {
  const ProbeReport sent{
      .sample = {.id = "GPU-1", .processes = {{7, "a b\n\nused 5", MiB(1)}, {0, "c", {}, true}}}};
  const std::string text = EncodeReport(sent);
  std::string received = text.substr(0, text.size() - 1);
  EXPECT_FALSE(TakeReport(received));
  received += "\nfrom_a_newer_probe 1\n" + text;

  for (int i = 0; i < 2; ++i) {
    const std::optional<ProbeReport> report = TakeReport(received);
    ASSERT_TRUE(report);
    EXPECT_EQ(report->sample.used, std::nullopt);
    EXPECT_THAT(report->sample.processes,
                ElementsAre(FieldsAre(7, R"(a b\x0a\x0aused 5)", MiB(1), false),
                            FieldsAre(0, "c", std::nullopt, true)));
  }
  EXPECT_EQ(received, "");
}

// Gives each measurement of a script in turn, and then the last for ever.
class ScriptedDevice : public Device {
 public:
  struct Step {
    Bytes used;
    Bytes ours;
  };

  explicit ScriptedDevice(std::deque<Step> script) : script_(std::move(script)) {}

  absl::Status Describe(ProbeReport& report) override {
    report.sample.total = GiB(16);
    return absl::OkStatus();
  }

  absl::StatusOr<MemoryUse> Measure() override {
    const Step step = script_.front();
    if (script_.size() > 1) script_.pop_front();
    return MemoryUse{step.used, {{.pid = getpid(), .bytes = step.ours, .local = true}}};
  }

  std::string_view device_file() const override { return "none"; }

 private:
  std::deque<Step> script_;
};

// What one reading blames on other programs.
Bytes HeldByOthers(std::deque<ScriptedDevice::Step> script) {
  const GpuSample sample =
      DeviceReader(std::make_unique<ScriptedDevice>(std::move(script))).Read().sample;
  return sample.used.value() - sample.processes.at(0).bytes.value();
}

TEST(DeviceReaderTest, AChangeInTheMiddleOfAMeasurementIsNotAnotherProgram) {
  EXPECT_EQ(HeldByOthers({{GiB(4), GiB(1)}, {GiB(1), GiB(4)}, {GiB(4), GiB(4)}}), 0);
}

TEST(DeviceReaderTest, ALastingChangeIsBelievedAmidChurn) {
  EXPECT_EQ(HeldByOthers({{GiB(9), GiB(1)}, {GiB(3), GiB(2)}, {GiB(3), GiB(1)}}), GiB(2));
}

TEST(DeviceReaderTest, OneWrongReadingDoesNotVouchForTheNext) {
  std::deque<ScriptedDevice::Step> script(16, {GiB(4), GiB(1)});
  script.front() = {GiB(1), GiB(4)};
  script.push_back({GiB(4), GiB(4)});
  DeviceReader reader(std::make_unique<ScriptedDevice>(script));
  EXPECT_FALSE(reader.Read().sample.itemized);
  EXPECT_TRUE(reader.Read().sample.itemized);
}

class OpenFilesTest : public ScratchFolderTest {
 protected:
  void Open(pid_t pid, int fd, const Path& target, std::string_view fdinfo = "") {
    Write(absl::StrCat(pid, "/fdinfo/", fd), fdinfo);
    CHECK_OK(MakeFolders(root_ / absl::StrCat(pid, "/fd")));
    Link(absl::StrCat(pid, "/fd/", fd), target);
  }

  void Draw(pid_t pid, int fd, int client, std::string_view memory,
            std::string_view address = "0000:03:00.0") {
    Open(pid, fd, "/dev/dri/renderD128",
         absl::StrCat("pos:\t0\ndrm-driver:\tamdgpu\ndrm-client-id:\t", client, "\ndrm-pdev:\t",
                      address, "\n", memory, "\n"));
  }
};

TEST_F(OpenFilesTest, OnlyAnOpenDeviceProvesUse) {
  Open(10, 3, "/dev/nvidiactl");
  Open(11, 3, "/home/me/nvidiactl");
  EXPECT_EQ(HasDeviceOpen(root_, 10, "nvidiactl"), true);
  EXPECT_EQ(HasDeviceOpen(root_, 11, "nvidiactl"), false);
  EXPECT_EQ(HasDeviceOpen(root_, 12, "nvidiactl"), false);
}

TEST_F(OpenFilesTest, CountsEachDrmClientOnceInItsOwnUnit) {
  Draw(10, 3, 1, "drm-total-vram:\t900 MiB\ndrm-resident-vram:\t300 MiB");
  Draw(10, 4, 1, "drm-total-vram:\t900 MiB\ndrm-resident-vram:\t300 MiB");
  Draw(10, 5, 2, "drm-memory-vram:\t2048 KiB");
  Draw(11, 3, 2, "drm-memory-vram:\t2048 KiB");
  Draw(12, 3, 3, "drm-resident-vram:\t4096");
  Draw(13, 3, 4, "drm-resident-vram:\t0");
  Draw(14, 3, 5, "drm-resident-vram:\t1 MiB", "0000:04:00.0");
  Draw(15, 3, 6, "drm-resident-vram:\t1 MiB");
  Open(15, 4, "/dev/kfd");

  EXPECT_THAT(MeasureDrmClients(FindDrmClients(root_, "0000:03:00.0")),
              ElementsAre(FieldsAre(10, MiB(302), true), FieldsAre(12, KiB(4), true)));
}

}  // namespace
}  // namespace trainshed::server
