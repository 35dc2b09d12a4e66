#pragma once

// Between the listener and its connections. It includes Asio, which is slow to compile.

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/thread_pool.hpp>

#include "base/quick_work_only.h"
#include "server/body_budget.h"
#include "server/limits.h"
#include "server/router.h"

namespace sluice {

// Threads that parse and tokenize. Requests queue only behind others of their own size, and few of the largest, which
// take the most memory, are prepared at once. One that turns out to need a new grammar, or media that are slow to get,
// starts again in a lane for those.
struct PreparingLanes {
  boost::asio::thread_pool small{16};
  boost::asio::thread_pool medium{16};
  boost::asio::thread_pool large{2};
  boost::asio::thread_pool compiling{4};
  boost::asio::thread_pool media{8};

  boost::asio::thread_pool& of(size_t body_bytes) {
    if (body_bytes <= kSmallBodyBytes) return small;
    return body_bytes <= kMediumBodyBytes ? medium : large;
  }
  boost::asio::thread_pool& of(SlowWork::Kind work) { return work == SlowWork::Kind::kGrammar ? compiling : media; }
  void join() {
    for (auto* lane : {&small, &medium, &large, &compiling, &media}) lane->join();
  }
};

class Connection;

struct ServerState {
  const Router& router;
  HttpLimits limits;
  BodyBudget bodies{limits.all_body_bytes};
  PreparingLanes preparing;
  std::atomic<bool> stopping = false;

  std::mutex mutex;
  std::condition_variable emptied;  // a connection or a request has ended
  std::map<const Connection*, std::weak_ptr<Connection>> connections;
  size_t requests = 0;  // whose head has come, and whose response has not been written
};

// Serves the socket on its executor, which must be a strand.
void open_connection(boost::asio::ip::tcp::socket socket, ServerState& state);

// Once `stopping` is set. With kTell, a request that is being answered first gets an error.
enum class Farewell { kTell, kClose };
void end_connections(ServerState& state, Farewell farewell);

}  // namespace sluice
