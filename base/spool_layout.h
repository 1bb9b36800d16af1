// An attempt's spool folder: what the local executor and its workers agree on. A worker waits for
// one byte on stdin, and then reads its assignment.
#pragma once

namespace trainshed::spool {

// A worker is started with the folder open as this descriptor.
inline constexpr int kFolderDescriptor = 4;

// A FIFO. The worker's two processes hold it open for writing, as this descriptor, and nothing else
// does. So a hangup proves that both are gone, even to a server that did not start them.
inline constexpr char kAliveFile[] = "alive";
inline constexpr int kAliveDescriptor = 3;

// In decimal: the marker (see base/process.h) that the worker takes, and the job inherits.
inline constexpr char kMarkerFile[] = "marker";

// A trainshed.v1.Assignment. The worker removes it once the job's processes are gone and the server
// has the result. While it stands, another worker can deliver what a dead one left.
inline constexpr char kAssignmentFile[] = "assignment";

// A worker with this argument has no spool. It only posts the notification of the assignment that
// the variable holds, in base64.
inline constexpr char kNotifyFlag[] = "--notify";
inline constexpr char kNotifyVariable[] = "TRAINSHED_ASSIGNMENT";

}  // namespace trainshed::spool
