// What a kernel that was compiled for the host knows of the thread that runs it.
#pragma once

struct EmulatedThread {
  struct {
    unsigned x;
  } thread, block, block_size;
  void (*meet_block)();
  unsigned (*shuffle)(unsigned value, int mask);
};
