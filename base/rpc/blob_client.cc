#include "base/rpc/blob_client.h"

#include <fcntl.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/digest.h"
#include "base/file_copy.h"
#include "base/rpc/manifest.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "grpcpp/impl/channel_interface.h"
#include "trainshed/v1/blob_service.grpc.pb.h"

namespace trainshed {
namespace {

constexpr Bytes kChunkSize = KiB(512);
constexpr size_t kDigestsPerCall = 10'000;
constexpr absl::Duration kCallTimeout = absl::Minutes(1);

absl::StatusOr<v1::FindMissingBlobsResponse> Ask(const Connection& connection,
                                                 const v1::FindMissingBlobsRequest& request) {
  v1::FindMissingBlobsResponse response;
  RETURN_IF_ERROR(FromGrpc(
      v1::BlobService::Stub(connection.channel())
          .FindMissingBlobs(connection.NewContext(kCallTimeout).get(), request, &response)));
  return response;
}

// Files that are too small to be worth a call each, in groups that fit one.
struct Batches {
  explicit Batches(const BlobClient::Entries& entries) {
    constexpr Bytes kLargestSmallFile = KiB(256);
    Bytes size = 0;
    for (const v1::ManifestEntry* entry : entries) {
      if (!entry->has_digest() || entry->size_bytes() > kLargestSmallFile) {
        others.push_back(entry);
        continue;
      }
      size += entry->size_bytes();
      if (small.empty() || size > kMaxBatchSize || std::ssize(small.back()) == kMaxBatchBlobs) {
        small.emplace_back();
        size = entry->size_bytes();
      }
      small.back().push_back(entry);
    }
  }

  std::vector<BlobClient::Entries> small;
  BlobClient::Entries others;
};

absl::Status ChangedMeanwhile(const Path& source) {
  return absl::DataLossError(Printable(source.native()) + " changed while it was being sent");
}

absl::Status DamagedBlob(std::string_view digest) {
  return absl::DataLossError(absl::StrCat("the server's copy of blob ", digest, " is damaged"));
}

absl::Status MakeEntry(const v1::ManifestEntry& entry, const Folder& destination,
                       absl::FunctionRef<absl::Status(const Fd&)> fill) {
  if (entry.has_directory()) return destination.MakeFolder(entry.path());
  if (entry.has_link_target()) return destination.MakeLink(entry.path(), entry.link_target());
  return destination.MakeFile(entry.path(), entry.executable() ? 0777 : 0666, [&](const Fd& file) {
    RETURN_IF_ERROR(fill(file));
    return entry.modify_time_ns() == 0 ? absl::OkStatus()
                                       : SetModifyTime(file, entry.modify_time_ns());
  });
}

}  // namespace

absl::StatusOr<std::vector<std::string>> BlobClient::FindMissing(
    std::vector<std::string> digests) const {
  std::ranges::sort(digests);
  digests.erase(std::ranges::unique(digests).begin(), digests.end());
  std::vector<std::string> missing;
  for (size_t first = 0; first < digests.size(); first += kDigestsPerCall) {
    v1::FindMissingBlobsRequest request;
    for (size_t i = first; i < std::min(digests.size(), first + kDigestsPerCall); ++i) {
      request.add_digests(digests[i]);
    }
    RETURN_IF_ERROR(Retry([&]() -> absl::Status {
      ASSIGN_OR_RETURN(const auto response, Ask(*connection_, request));
      for (const v1::MissingBlob& blob : response.missing()) missing.push_back(blob.digest());
      return absl::OkStatus();
    }));
  }
  return missing;
}

absl::Status BlobClient::SendFile(const v1::ManifestEntry& entry, const Path& source,
                                  absl::FunctionRef<absl::Status(Bytes)> on_piece) const {
  ASSIGN_OR_RETURN(const Fd file, OpenFile(source, O_RDONLY | O_NOFOLLOW | O_NONBLOCK));
  absl::Status status = Send(entry.digest(), entry.size_bytes(),
                             [&](Bytes offset, Bytes size) -> absl::StatusOr<std::string> {
                               RETURN_IF_ERROR(on_piece(size));
                               return ReadAt(file, offset, size);
                             });
  return absl::IsDataLoss(status) ? ChangedMeanwhile(source) : status;
}

absl::StatusOr<BlobClient::Entries> BlobClient::SendSmallFiles(
    const Entries& files, absl::FunctionRef<Path(const v1::ManifestEntry&)> source_of) const {
  Batches batches(files);
  v1::BlobService::Stub stub(connection_->channel());
  for (const Entries& batch : batches.small) {
    v1::WriteBlobsRequest request;
    for (const v1::ManifestEntry* entry : batch) {
      const Path source = source_of(*entry);
      ASSIGN_OR_RETURN(const Fd file, OpenFile(source, O_RDONLY | O_NOFOLLOW | O_NONBLOCK));
      ASSIGN_OR_RETURN(std::string content, ReadAt(file, 0, entry->size_bytes()));
      if (Digest(content) != entry->digest()) return ChangedMeanwhile(source);
      request.add_contents(std::move(content));
    }
    RETURN_IF_ERROR(Retry([&] {
      v1::WriteBlobsResponse response;
      const auto context = connection_->NewContext(absl::InfiniteDuration());
      return FromGrpc(stub.WriteBlobs(context.get(), request, &response));
    }));
  }
  return std::move(batches.others);
}

absl::StatusOr<std::string> BlobClient::SendManifest(const v1::Manifest& manifest) const {
  const std::string bytes = manifest.SerializeAsString();
  std::string digest = Digest(bytes);
  RETURN_IF_ERROR(Send(digest, std::ssize(bytes), [&](Bytes offset, Bytes size) {
    return absl::StatusOr<std::string>(bytes.substr(offset, size));
  }));
  return digest;
}

absl::StatusOr<v1::Manifest> BlobClient::ReceiveManifest(const std::string& digest) const {
  ASSIGN_OR_RETURN(const std::string bytes, ReceiveWhole(digest));
  return ParseManifest(bytes);
}

absl::StatusOr<std::string> BlobClient::ReceiveWhole(const std::string& digest) const {
  std::string bytes;
  RETURN_IF_ERROR(Read(digest, [&](std::string_view data) {
    bytes += data;
    return std::ssize(bytes) <= kMaxManifestSize
               ? absl::OkStatus()
               : absl::InvalidArgumentError("the manifest is too large");
  }));
  return bytes;
}

absl::Status BlobClient::Receive(const Entries& entries, const Folder& destination,
                                 absl::FunctionRef<absl::Status(Bytes)> on_piece) const {
  const Batches batches(entries);
  v1::BlobService::Stub stub(connection_->channel());
  for (const Entries& batch : batches.small) {
    v1::ReadBlobsRequest request;
    for (const v1::ManifestEntry* entry : batch) request.add_digests(entry->digest());
    v1::ReadBlobsResponse response;
    RETURN_IF_ERROR(Retry([&] {
      const auto context = connection_->NewContext(absl::InfiniteDuration());
      return FromGrpc(stub.ReadBlobs(context.get(), request, &response));
    }));
    for (int index = 0; index < std::ssize(batch); ++index) {
      const v1::ManifestEntry& entry = *batch[index];
      if (index >= response.contents_size() || Digest(response.contents(index)) != entry.digest()) {
        return DamagedBlob(entry.digest());
      }
      RETURN_IF_ERROR(on_piece(entry.size_bytes()));
      RETURN_IF_ERROR(MakeEntry(entry, destination, [&](const Fd& file) {
        return WriteAll(file.get(), response.contents(index));
      }));
    }
  }
  for (const v1::ManifestEntry* entry : batches.others) {
    RETURN_IF_ERROR(on_piece(entry->size_bytes()));
    RETURN_IF_ERROR(MakeEntry(*entry, destination, [&](const Fd& file) {
      return Read(entry->digest(),
                  [&](std::string_view data) { return WriteAll(file.get(), data); });
    }));
  }
  return absl::OkStatus();
}

absl::Status BlobClient::Retry(absl::FunctionRef<absl::Status()> call) const {
  while (true) {
    absl::Status status = call();
    if (absl::IsAborted(status)) {
      absl::SleepFor(absl::Milliseconds(50));  // Someone else is sending the same content.
    } else if (IsTransient(status)) {
      RETURN_IF_ERROR(reconnect_());
    } else {
      return status;
    }
  }
}

absl::Status BlobClient::Send(const std::string& digest, Bytes size, Source source) const {
  v1::FindMissingBlobsRequest request;
  request.add_digests(digest);
  // After a cut link the server holds on to the dead write for a while, and refuses others. So a
  // repeat offers one byte, and the rest follows only once that has been taken.
  bool repeated = false;
  Bytes probe_end = -1;
  return Retry([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto response, Ask(*connection_, request));
    if (response.missing().empty()) return absl::OkStatus();
    const Bytes received = response.missing(0).received_bytes();
    const Bytes offset = received <= size ? received : 0;
    const bool probe = std::exchange(repeated, true) && offset != probe_end;
    probe_end = probe ? std::min(size, offset + 1) : -1;
    return SendFrom(digest, size, offset, probe ? probe_end : size, source);
  });
}

absl::Status BlobClient::SendFrom(const std::string& digest, Bytes size, Bytes offset, Bytes end,
                                  Source source) const {
  v1::BlobService::Stub stub(connection_->channel());
  const auto context = connection_->NewContext(absl::InfiniteDuration());
  v1::WriteBlobResponse response;
  const auto writer = stub.WriteBlob(context.get(), &response);
  v1::WriteBlobRequest request;
  request.set_digest(digest);
  request.set_size_bytes(size);
  request.set_offset(offset);
  absl::Status reading;
  do {
    const Bytes wanted = std::min(kChunkSize, end - offset);
    absl::StatusOr<std::string> data = source(offset, wanted);
    reading = data.status();
    if (data.ok() && std::ssize(*data) < wanted) reading = absl::DataLossError("the file shrank");
    if (!reading.ok()) break;
    request.set_data(*std::move(data));
    if (!writer->Write(request)) break;
    request.Clear();
    offset += wanted;
  } while (offset < end);
  writer->WritesDone();
  const absl::Status sending = FromGrpc(writer->Finish());
  return reading.ok() ? sending : reading;
}

absl::Status BlobClient::Read(const std::string& digest, Sink sink) const {
  v1::BlobService::Stub stub(connection_->channel());
  v1::ReadBlobRequest request;
  request.set_digest(digest);
  Hasher hasher;
  RETURN_IF_ERROR(Retry([&] {
    const auto context = connection_->NewContext(absl::InfiniteDuration());
    const auto reader = stub.ReadBlob(context.get(), request);
    absl::Status storing;
    for (v1::ReadBlobResponse response; storing.ok() && reader->Read(&response);) {
      storing = sink(response.data());
      hasher.Add(response.data());
      request.set_offset(request.offset() + std::ssize(response.data()));
    }
    if (!storing.ok()) context->TryCancel();
    const absl::Status receiving = FromGrpc(reader->Finish());
    return storing.ok() ? receiving : storing;
  }));
  return std::move(hasher).Finish() == digest ? absl::OkStatus() : DamagedBlob(digest);
}

}  // namespace trainshed
