// Files, confined folders, manifests and code fingerprints, on a real file system.
#include <fcntl.h>
#include <sys/stat.h>

#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/code_fingerprint.h"
#include "base/file.h"
#include "base/folder.h"
#include "base/host_memory.h"
#include "base/rpc/manifest.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/base/scratch_folder.h"

namespace trainshed {
namespace {

using ::absl::OkStatus;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

using FileTest = ScratchFolderTest;

TEST_F(FileTest, ErrorsNameThePath) {
  const absl::Status status = ReadFile(root_ / "miss\ning").status();
  EXPECT_TRUE(absl::IsNotFound(status));
  EXPECT_THAT(status.message(), HasSubstr(R"(/miss\x0aing: No such file)"));
}

TEST_F(FileTest, FullDiskIsResourceExhausted) {
  const Fd full = OpenFile("/dev/full", O_WRONLY).value();
  const absl::Status status = WriteAll(full.get(), "x");
  EXPECT_TRUE(absl::IsResourceExhausted(status));
  EXPECT_THAT(status.message(), HasSubstr("/dev/full"));
}

TEST_F(FileTest, ReadsAndWritesAtOffsets) {
  const Fd file = OpenFile(root_ / "a", O_RDWR | O_CREAT).value();
  ASSERT_EQ(WriteAt(file, 2, "cd"), OkStatus());
  ASSERT_EQ(WriteAt(file, 0, "ab"), OkStatus());
  EXPECT_EQ(FileSize(file).value(), 4);
  EXPECT_EQ(ReadAt(file, 1, 100).value(), "bcd");
  EXPECT_EQ(ReadAt(file, 9, 100).value(), "");
}

TEST_F(FileTest, DescriptorsCloseOnExecAndWithTheirOwner) {
  Pipe pipe = MakePipe().value();
  EXPECT_EQ(fcntl(pipe.reader.get(), F_GETFD), FD_CLOEXEC);
  pipe.writer = OpenFile(root_, O_RDONLY).value();
  EXPECT_EQ(fcntl(pipe.writer.get(), F_GETFD), FD_CLOEXEC);
  EXPECT_EQ(ReadAll(pipe.reader).value(), "");
}

TEST_F(FileTest, WriteAllWaitsForASlowReader) {
  Pipe pipe = MakePipe().value();
  ASSERT_EQ(fcntl(pipe.writer.get(), F_SETFL, O_NONBLOCK), 0);
  const std::string data(MiB(2), 'x');
  const std::jthread writer([&] {
    EXPECT_EQ(WriteAll(pipe.writer.get(), data), OkStatus());
    pipe.writer.Close();
  });
  EXPECT_EQ(ReadAll(pipe.reader).value().size(), data.size());
}

TEST_F(FileTest, ReplacingLeavesAnOpenReaderTheOldContent) {
  Write("a", "old");
  const Fd reader = OpenFile(root_ / "a", O_RDONLY).value();
  ASSERT_EQ(ReplaceFile(root_ / "a", "new"), OkStatus());
  EXPECT_EQ(ReadAll(reader).value(), "old");
  EXPECT_EQ(ReadFile(root_ / "a").value(), "new");
  EXPECT_THAT(ListFolder(root_).value(), ElementsAre("a"));
}

TEST_F(FileTest, FoldersArePrivateAndMadeOnce) {
  ASSERT_EQ(MakeFolders(root_ / "a/b/"), OkStatus());
  EXPECT_EQ(MakeFolders(root_ / "a/b"), OkStatus());
  EXPECT_EQ(std::filesystem::status(root_ / "a").permissions(), std::filesystem::perms::owner_all);
  Write("file", "");
  EXPECT_THAT(MakeFolders(root_ / "file").message(), HasSubstr("Not a directory"));
}

TEST_F(FileTest, RemoveTreeFollowsNoLink) {
  Write("kept/a", "");
  Write("tree/locked/b", "");
  Link("tree/link", root_ / "kept");
  ASSERT_EQ(chmod((root_ / "tree/locked").c_str(), 0500), 0);
  EXPECT_EQ(RemoveTree(root_ / "tree"), OkStatus());
  EXPECT_EQ(RemoveTree(root_ / "tree"), OkStatus());
  EXPECT_FALSE(Exists(root_ / "tree"));
  EXPECT_TRUE(Exists(root_ / "kept/a"));
}

TEST_F(FileTest, HashesAWholeFile) {
  const std::string content(KiB(128), 'x');
  Write("a", content);
  Hasher hasher;
  EXPECT_EQ(hasher.AddFile(OpenFile(root_ / "a", O_RDONLY).value()).value(), KiB(128));
  EXPECT_EQ(std::move(hasher).Finish(), Digest(content));
}

TEST(RelativePathTest, RefusesEveryWayOut) {
  for (const char* path : {"", "/etc", "..", "a/../b", "a/..", "./a", "a//b", "a/"}) {
    EXPECT_TRUE(absl::IsInvalidArgument(CheckRelativePath(path))) << path;
  }
  EXPECT_FALSE(CheckRelativePath(std::string_view("..\0a", 4)).ok());
  EXPECT_EQ(CheckRelativePath("..a/b../.c/caf\xe9"), OkStatus());
}

TEST(RelativePathTest, LinkMayClimbOnlyFirstAndNotPastTheTop) {
  EXPECT_TRUE(LinkStaysInside("a/b/link", "../../c"));
  EXPECT_TRUE(LinkStaysInside("link", "./c/"));
  EXPECT_FALSE(LinkStaysInside("a/link", "../../c"));
  EXPECT_FALSE(LinkStaysInside("link", "/etc"));
  EXPECT_FALSE(LinkStaysInside("link", ""));
  // "here" may be a link to ".".
  EXPECT_FALSE(LinkStaysInside("link", "here/.."));
}

class FolderTest : public ScratchFolderTest {
 protected:
  absl::Status Make(std::string_view path) const {
    return folder_.MakeFile(path, 0600, [](const Fd& file) { return WriteAll(file.get(), "new"); });
  }

  const Folder folder_ = Folder::Open(root_ / "inside").value();
};

TEST_F(FolderTest, MakesMissingParents) {
  ASSERT_EQ(Make("a/b/c"), OkStatus());
  ASSERT_EQ(folder_.MakeLink("d/link", "../a/b/c"), OkStatus());
  EXPECT_EQ(ReadFile(root_ / "inside/d/link").value(), "new");
}

TEST_F(FolderTest, WritesNothingOutside) {
  ASSERT_EQ(MakeFolders(root_ / "outside"), OkStatus());
  Link("inside/door", "../outside");
  EXPECT_TRUE(absl::IsInvalidArgument(Make("../outside/a")));
  EXPECT_TRUE(absl::IsInvalidArgument(Make((root_ / "outside/a").native())));
  EXPECT_TRUE(absl::IsFailedPrecondition(Make("door/a")));
  EXPECT_TRUE(absl::IsFailedPrecondition(folder_.MakeFolder("door/a")));
  EXPECT_TRUE(absl::IsFailedPrecondition(folder_.MakeLink("door/a", "b")));
  EXPECT_THAT(ListFolder(root_ / "outside").value(), IsEmpty());
}

TEST_F(FolderTest, ReplacesALinkAndNotItsTarget) {
  Write("target", "old");
  Link("inside/a", "../target");
  ASSERT_EQ(Make("a"), OkStatus());
  EXPECT_EQ(ReadFile(root_ / "inside/a").value(), "new");
  EXPECT_EQ(ReadFile(root_ / "target").value(), "old");
}

TEST_F(FolderTest, FailedWriteLeavesTheOldFileAndNoOther) {
  Write("inside/a", "old");
  EXPECT_TRUE(absl::IsAborted(
      folder_.MakeFile("a", 0600, [](const Fd&) { return absl::AbortedError("cut off"); })));
  EXPECT_EQ(ReadFile(root_ / "inside/a").value(), "old");
  EXPECT_THAT(ListFolder(root_ / "inside").value(), ElementsAre("a"));
}

using ManifestTest = ScratchFolderTest;

v1::ManifestEntry FileEntry(const std::string& path) {
  v1::ManifestEntry entry;
  entry.set_path(path);
  entry.set_digest(Digest(""));
  return entry;
}

v1::ManifestEntry LinkEntry(const std::string& path, const std::string& target) {
  v1::ManifestEntry entry = FileEntry(path);
  entry.set_link_target(target);
  return entry;
}

std::string ProblemWith(const std::vector<v1::ManifestEntry>& entries) {
  v1::Manifest manifest;
  manifest.mutable_entries()->Add(entries.begin(), entries.end());
  return std::string(ParseManifest(manifest.SerializeAsString()).status().message());
}

TEST_F(ManifestTest, DescribesAFolderInAFormThatParses) {
  Write("a/run", "12345");
  Write("a.txt", "123");
  Write("skipped/b", "");
  Link("link", "a");
  ASSERT_EQ(chmod((root_ / "a/run").c_str(), 0700), 0);
  v1::Manifest manifest;
  WalkFolder(
      root_,
      [&](const std::string& path, const struct stat&) {
        *manifest.add_entries() = DescribeEntry(root_, path).value();
        return path != "skipped";
      },
      [](const std::string&, const absl::Status& status) { ADD_FAILURE() << status; });
  SortManifest(manifest);

  const v1::Manifest parsed = ParseManifest(manifest.SerializeAsString()).value();
  std::vector<std::string> paths;
  for (const v1::ManifestEntry& entry : parsed.entries()) paths.push_back(entry.path());
  ASSERT_THAT(paths, ElementsAre("a", "a.txt", "a/run", "link", "skipped"));
  EXPECT_EQ(parsed.entries(1).digest(), Digest("123"));
  EXPECT_FALSE(parsed.entries(1).executable());
  EXPECT_TRUE(parsed.entries(2).executable());
  EXPECT_EQ(parsed.entries(3).link_target(), "a");
  EXPECT_EQ(TotalSize(parsed), 8);
}

TEST_F(ManifestTest, SaysWhatItCannotHold) {
  Link("link", "../elsewhere");
  ASSERT_EQ(mkfifo((root_ / "fifo").c_str(), 0600), 0);
  EXPECT_THAT(DescribeEntry(root_, "link").status().message(), HasSubstr("could leave"));
  EXPECT_THAT(DescribeEntry(root_, "fifo").status().message(), HasSubstr("not a file"));
}

using HostMemoryTest = ScratchFolderTest;

TEST_F(HostMemoryTest, WhatZfsWouldGiveBackIsAvailable) {
  Write("meminfo", "MemTotal:       16777216 kB\nMemAvailable:    1048576 kB\n");
  EXPECT_EQ(AvailableHostMemory(root_).value(), GiB(1));
  const auto with_cache = [&](Bytes size) {
    Write("spl/kstat/zfs/arcstats",
          absl::StrCat("9 1 0x01 147 39984 5046215046 1234567890\n"
                       "name                            type data\n"
                       "c_min                           4    ",
                       GiB(1), "\nsize                            4    ", size,
                       "\ncompressed_size                 4    77\n"));
    return AvailableHostMemory(root_).value();
  };
  EXPECT_EQ(with_cache(GiB(9)), GiB(9));
  EXPECT_EQ(with_cache(MiB(300)), GiB(1));
}

TEST_F(ManifestTest, RefusesEachBrokenRule) {
  EXPECT_THAT(ProblemWith({FileEntry("../a")}), HasSubstr("could leave"));
  EXPECT_THAT(ProblemWith({LinkEntry("a", "..")}), HasSubstr("could leave"));
  EXPECT_THAT(ProblemWith({FileEntry("a"), FileEntry("a")}), HasSubstr("repeated"));
  EXPECT_THAT(ProblemWith({FileEntry("b"), FileEntry("a")}), HasSubstr("out of order"));
  EXPECT_THAT(ProblemWith({LinkEntry("a", "."), FileEntry("a.txt"), LinkEntry("a/b", "..")}),
              HasSubstr("below a file or a link"));
  v1::ManifestEntry entry = FileEntry("a");
  entry.set_digest("../../store");
  EXPECT_THAT(ProblemWith({entry}), HasSubstr("no valid digest"));
  entry.set_size_bytes(-1);
  EXPECT_THAT(ProblemWith({entry}), HasSubstr("impossible size"));
  EXPECT_TRUE(absl::IsInvalidArgument(ParseManifest("\xff\xff").status()));
}

class FingerprintTest : public ScratchFolderTest {
 protected:
  bool ChangesWith(const Path& file, const std::vector<std::string>& command) const {
    const std::string before = CodeFingerprint(root_, command);
    Write(file, RandomToken());
    return CodeFingerprint(root_, command) != before;
  }
};

TEST_F(FingerprintTest, FollowsTheCodeAndNotTheData) {
  const std::vector<std::string> command = {"python", "scripts/train.py"};
  for (const char* file : {"scripts/train.py", "scripts/train.py", "scripts/model.py", "util.py",
                           "package/__init__.py", "package/layers.py"}) {
    EXPECT_TRUE(ChangesWith(file, command)) << file;
  }
  for (const char* file : {"model.pt", "scripts/log.txt", "unrelated/other.py"}) {
    EXPECT_FALSE(ChangesWith(file, command)) << file;
  }
  EXPECT_TRUE(ChangesWith("trainer", {"./trainer"}));
}

TEST_F(FingerprintTest, IsTheSameForACopyElsewhere) {
  Write("one/train.py", "x");
  Write("two/train.py", "x");
  EXPECT_EQ(CodeFingerprint(root_ / "one", {"python", "train.py"}),
            CodeFingerprint(root_ / "two/", {"python", "./train.py"}));
}

TEST_F(FingerprintTest, FollowsTheNamedScriptInACrowdedFolder) {
  for (int image = 0; image < 2100; ++image) Write(absl::StrCat(image, ".png"), "");
  EXPECT_TRUE(ChangesWith("train.py", {"python", "train.py"}));
  EXPECT_FALSE(ChangesWith("another.png", {"python", "train.py"}));
}

}  // namespace
}  // namespace trainshed
