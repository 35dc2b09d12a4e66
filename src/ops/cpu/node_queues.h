#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "platform/memory_nodes.h"

namespace sluice::ops::cpu {

// Hands out a loop's tasks, each once. A thread gets those of its own memory node while there are any, and then helps
// the next node.
template <typename NodeOf>
class NodeQueues {
 public:
  NodeQueues(int nodes, int64_t tasks, const NodeOf& node_of) : nodes_(nodes), tasks_(tasks), node_of_(node_of) {}

  // Any thread may call this, but all of them together only once for each task.
  int64_t take(int node) {
    for (;; node = (node + 1) % nodes_) {
      std::atomic<int64_t>& next = cursors_[node].next;
      for (int64_t task = next++; task < tasks_; task = next++) {
        if (node_of_(task) == node) return task;
      }
    }
  }

 private:
  struct alignas(64) Cursor {
    std::atomic<int64_t> next = 0;
  };

  int nodes_;
  int64_t tasks_;
  const NodeOf& node_of_;
  std::array<Cursor, platform::MemoryNodes::kMost> cursors_;
};

}  // namespace sluice::ops::cpu
