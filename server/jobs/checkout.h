#pragma once

#include "trainshed/v1/spec.pb.h"

namespace trainshed::server {

// What is kept of a client's Git checkout: its `status` is read into the other fields, and its diff
// is cut to size. The commit is empty if there is none.
v1::Checkout ReadCheckout(const v1::Checkout& sent);

}  // namespace trainshed::server
