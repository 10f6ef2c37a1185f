// How a kernel tells the host of an index out of range. The host includes this file too.
#pragma once

/// In host memory that the GPU writes. Only the first fault is kept, until the host clears `is_ready` and `is_claimed`.
struct FaultRecord {
  int is_claimed;
  int is_ready;
  /// Stands for the user's op.
  long long site;
  long long index;
  long long start;
  long long stop;
};
