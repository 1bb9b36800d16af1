// Tells the worker what this process does to files. Each function keeps errno, and does nothing
// outside a job.
#pragma once

#include <cstdint>

#include "worker/tracer/layout.h"

namespace trainshed::tracer {

// After `descriptor` was opened with `flags`.
void NoteOpened(int descriptor, int flags);
bool IsBeingWritten(int descriptor);
// Before it is closed or replaced, and after `copy` has become a duplicate of it.
void NoteClosing(int descriptor);
void NoteDuplicated(int descriptor, int copy);
void NoteExit(int status);

// After a stat, or a try at creating it, has found this file.
void NoteLookedAt(uint64_t device, uint64_t inode);
void NoteInTheWay(int folder, const char* path);

// After a folder or link was made there, or something was removed.
void NoteName(Record::Kind kind, int folder, const char* path);
void NoteRenamed(int old_folder, const char* old_path, int new_folder, const char* new_path);

}  // namespace trainshed::tracer
