#pragma once

// Between the listener and its connections. It includes Asio, which is slow to compile.

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include <boost/asio/thread_pool.hpp>

#include "server/http/channel.h"
#include "server/http/connection_table.h"
#include "server/http/limits.h"
#include "server/router.h"

namespace sluice::server {

// Threads for the two stages of api/endpoints.h. A request waits to be parsed only behind others of its own size, and
// few of the largest, which take the most memory, are parsed at once. It waits to be prepared only behind others that
// need the same kind of work. Checks of finished replies have threads too, so that a slow one holds up no stream.
struct RequestThreads {
  boost::asio::thread_pool small{16};
  boost::asio::thread_pool medium{16};
  boost::asio::thread_pool large{2};
  boost::asio::thread_pool few_images{8};
  boost::asio::thread_pool grammars{4};
  boost::asio::thread_pool images{8};
  boost::asio::thread_pool videos{8};
  boost::asio::thread_pool checks{8};
  boost::asio::thread_pool control{4};

  boost::asio::thread_pool& to_parse(size_t body_bytes) {
    if (body_bytes <= kSmallBodyBytes) return small;
    return body_bytes <= kMediumBodyBytes ? medium : large;
  }
  boost::asio::thread_pool& to_prepare(api::Preparation work) {
    if (work == api::Preparation::kControl) return control;
    if (work == api::Preparation::kVideos) return videos;
    if (work == api::Preparation::kImages) return images;
    return work == api::Preparation::kGrammar ? grammars : few_images;
  }
  void join() {
    for (auto* pool : {&small, &medium, &large, &few_images, &grammars, &images, &videos, &checks, &control})
      pool->join();
  }
};

struct ServerState {
  const Router& router;
  HttpLimits limits;
  RequestThreads request_threads;
  std::atomic<bool> stopping = false;

  std::mutex mutex;
  std::condition_variable emptied;  // a connection or a request has ended
  ConnectionTable connections{limits.connections};
  std::optional<TlsContext> tls;  // for new connections
  size_t requests = 0;            // whose head has come, and whose response has not been written
};

// Serves the socket on its executor, which must be a strand.
void open_connection(Socket socket, ServerState& state);

// Call end_connections() once `stopping` is set. With kWithError, a request that is being answered first gets an error.
enum class Closing { kWithError, kAtOnce };
void end_connections(ServerState& state, Closing closing);

}  // namespace sluice::server
