// A stand-in for libnccl.so.2 that behaves as broken peer-to-peer transfers do. They move no data, and with
// $BROKEN_NCCL_HANGS they never end.

#include <unistd.h>

#include <cstdlib>

// NOLINTBEGIN(readability-identifier-naming): NCCL's names. The arguments are not read.
extern "C" {

const char* ncclGetErrorString() { return ""; }
const char* ncclGetLastError() { return ""; }
int ncclGetVersion() { return 0; }
int ncclGetUniqueId() { return 0; }
int ncclCommInitRank() { return 0; }
int ncclCommSplit() { return 0; }
int ncclGroupStart() { return 0; }
int ncclSend() { return 0; }
int ncclRecv() { return 0; }
int ncclAllGather() { return 0; }

int ncclGroupEnd() {
  while (std::getenv("BROKEN_NCCL_HANGS") != nullptr) pause();
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
