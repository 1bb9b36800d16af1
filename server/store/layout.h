// Where the server keeps what, below its state folder. base/home.h has the parts that clients know.
#pragma once

#include "base/file.h"
#include "server/store/ids.h"

namespace trainshed::server {

struct Layout {
  Path home;

  Path format() const { return home / "format"; }
  Path host() const { return home / "host"; }
  Path store() const { return home / "store"; }
  Path commit_mark() const { return home / "store.mark"; }
  Path environments() const { return home / "environments"; }
  Path logs() const { return home / "logs"; }
  Path blobs() const { return home / "blobs"; }
  Path reserve() const { return home / "reserve"; }
  Path saved_flags() const { return home / "server.flags"; }
  Path plans() const { return home / "plans"; }
  Path settings_file() const { return home / "server.conf"; }
  Path tls() const { return home / "tls"; }
  // For workers that have taken on another account, and so cannot open the server's own socket.
  Path worker_socket() const { return home / "workers" / "server.sock"; }
  // Written by workers.
  Path spools() const { return home / "spools"; }
  // Written by jobs.
  Path jobs() const { return home / "jobs"; }
  Path job(JobId id) const { return jobs() / ToString(id); }
  // A file for each owner; see Assignment.shared_writes.
  Path shared_writes() const { return home / "writes"; }
  Path homes() const { return home / "homes"; }
};

}  // namespace trainshed::server
