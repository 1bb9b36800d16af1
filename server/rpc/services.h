// The gRPC services. They identify the caller, check the request, delegate, and translate.
#pragma once

#include <memory>

#include "server/rpc/backend.h"

namespace grpc {
class Service;
}

namespace trainshed::server {

// Where the two ends of a channel meet, which may have come through different doors.
struct ChannelExchange;
std::shared_ptr<ChannelExchange> MakeChannelExchange(const Backend& backend);

// `backend` must outlive each.
std::unique_ptr<grpc::Service> MakeJobService(const Backend* backend);
std::unique_ptr<grpc::Service> MakeBlobService(const Backend* backend);
std::unique_ptr<grpc::Service> MakeChannelService(const Backend* backend,
                                                  std::shared_ptr<ChannelExchange> exchange);
std::unique_ptr<grpc::Service> MakeDashboardService(const Backend* backend);
std::unique_ptr<grpc::Service> MakeFileService(const Backend* backend);
std::unique_ptr<grpc::Service> MakeUserService(const Backend* backend);
std::unique_ptr<grpc::Service> MakeWorkerService(const Backend* backend);

}  // namespace trainshed::server
