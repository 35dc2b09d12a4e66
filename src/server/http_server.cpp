// The only file that includes Beast and Asio, which are slow to compile.
//
// A connection is one coroutine on a strand of its own, and a few threads run them all. A small request is prepared in
// place. A large one goes to a separate pool, so that tokenizing it delays neither streams nor small requests.

#include "server/http_server.h"

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>

#include "base/fail.h"
#include "base/log.h"
#include "server/body_budget.h"
#include "server/exchange.h"
#include "server/gzip.h"

namespace sluice {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using asio::awaitable;
using asio::use_awaitable;
using Tcp = asio::ip::tcp;
using Clock = std::chrono::steady_clock;
using Parser = http::request_parser<http::string_body>;

constexpr size_t kNetworkThreads = 4;
constexpr size_t kPreparingThreads = 4;
constexpr size_t kReadBytes = size_t{64} * 1024;
constexpr std::chrono::seconds kLinger{5};
constexpr std::chrono::seconds kShutdownGrace{1};
constexpr std::chrono::milliseconds kAcceptRetry{100};

class Connection;

struct Shared {
  const Router& router;
  HttpLimits limits;
  BodyBudget bodies{limits.all_body_bytes};
  asio::thread_pool preparing{kPreparingThreads};
  std::atomic<bool> stopping = false;

  std::mutex mutex;
  std::condition_variable emptied;
  std::map<const Connection*, std::weak_ptr<Connection>> connections;
};

ApiError shutting_down() { return {503, "the server is shutting down", "shutting_down"}; }

Exchange describe(const Parser::value_type& request) {
  const std::string target(request.target());
  return {.head = {.method = std::string(request.method_string()),
                   .path = target.substr(0, target.find('?')),
                   .authorization = std::string(request[http::field::authorization]),
                   .x_api_key = std::string(request["x-api-key"])},
          .gzipped = beast::iequals(request[http::field::content_encoding], "gzip"),
          .http_1_0 = request.version() == 10};
}

void check_encoding(const Parser::value_type& request) {
  const auto encoding = request[http::field::content_encoding];
  if (!encoding.empty() && !beast::iequals(encoding, "gzip") && !beast::iequals(encoding, "identity")) {
    throw ApiError(415, "Content-Encoding must be gzip or identity", "unsupported_encoding");
  }
}

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Tcp::socket socket, Shared& shared)
      : shared_(shared),
        stream_(std::move(socket)),
        alarm_(stream_.get_executor()),
        buffer_(shared.limits.header_bytes + kReadBytes) {}
  ~Connection() {
    const std::lock_guard lock(shared_.mutex);
    shared_.connections.erase(this);
    shared_.emptied.notify_all();
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  asio::any_io_executor strand() { return alarm_.get_executor(); }

  static awaitable<void> run(std::shared_ptr<Connection> self, bool crowded) {
    try {
      Tcp::socket& socket = self->stream_.socket();
      self->peer_ = socket.remote_endpoint().address().to_string();
      socket.set_option(Tcp::no_delay(true));
      socket.non_blocking(true);
      self->crowded_ = crowded;
      for (bool again = true; again && !self->shared_.stopping;) again = co_await self->serve_request();
      if (!self->shared_.stopping) co_await self->linger();
    } catch (const boost::system::system_error&) {  // NOLINT(bugprone-empty-catch): the client left or timed out
    } catch (const std::exception& error) {
      log_error(fmt::format("{}: {}", self->peer_, error.what()));
    }
  }

  // These two run on the strand.
  void ask_to_stop() {
    if (!answering_) stream_.close();
    wake();
  }
  void close() {
    stream_.close();
    wake();
  }

 private:
  // Returns whether another request may follow.
  awaitable<bool> serve_request() {
    Exchange exchange;
    BodyBudget::Share share(shared_.bodies);
    std::unique_ptr<Answer> answer;
    try {
      answer = co_await receive(exchange, share);
      co_await respond(exchange, *answer);
    } catch (const boost::system::system_error&) {
      if (!exchange.head.method.empty()) log_exchange(exchange, peer_, answer ? answer->summary() : "", false);
      throw;
    }
    log_exchange(exchange, peer_, answer->summary(), true);
    answering_ = false;
    stream_.socket().cancel();  // ends watch_for_departure()
    co_return exchange.keep_alive;
  }

  awaitable<std::unique_ptr<Answer>> receive(Exchange& exchange, BodyBudget::Share& share) {
    Parser parser;
    parser.header_limit(static_cast<uint32_t>(shared_.limits.header_bytes));
    parser.body_limit(shared_.limits.body_bytes);
    std::unique_ptr<Answer> answer;
    try {
      if (crowded_) {
        throw ApiError(503,
                       fmt::format("the server has {} connections, which is its limit", shared_.limits.connections),
                       "too_many_connections");
      }
      stream_.expires_after(shared_.limits.idle);
      while (!parser.is_header_done()) co_await read_some(parser);
      exchange = describe(parser.get());
      shared_.router.admit(exchange.head);
      check_encoding(parser.get());
      co_await read_body(parser, share);

      answering_ = true;
      const std::string& body = parser.get().body();
      if (exchange.gzipped || body.size() > kSmallBodyBytes) {
        answer = co_await asio::co_spawn(shared_.preparing, prepare(exchange, body, share), use_awaitable);
      } else {
        answer = co_await prepare(exchange, body, share);
      }
    } catch (const boost::system::system_error&) {
      throw;
    } catch (const std::exception& error) {
      answer = error_answer(to_api_error(error));
      if (exchange.head.method.empty()) exchange = describe(parser.get());  // as much of it as was understood
    }
    // What is left of an unread body could be mistaken for the next request.
    exchange.keep_alive = parser.is_done() && parser.get().keep_alive() && !(exchange.http_1_0 && answer->streamed());
    co_return answer;
  }

  awaitable<void> read_body(Parser& parser, BodyBudget::Share& share) {
    if (parser.is_done()) co_return;
    if (beast::iequals(parser.get()[http::field::expect], "100-continue")) {
      co_await write("HTTP/1.1 100 Continue\r\n\r\n");
    }
    buffer_.reserve(kReadBytes);
    parser.eager(true);
    while (!parser.is_done()) {
      stream_.expires_after(shared_.limits.stall);
      co_await read_some(parser);
      share.grow_to(parser.get().body().size());
    }
  }

  // Throws ApiError if the client can still be told what is wrong.
  awaitable<void> read_some(Parser& parser) {
    beast::error_code error;
    co_await http::async_read_some(stream_, buffer_, parser, asio::redirect_error(use_awaitable, error));
    if (!error) co_return;
    const HttpLimits& limits = shared_.limits;
    if (error == http::error::body_limit) {
      throw ApiError(413, "the request body is larger than " + format_bytes(limits.body_bytes), "body_too_large");
    }
    if (error == http::error::header_limit || error == http::error::buffer_overflow) {
      throw ApiError(431, "the headers are larger than " + format_bytes(limits.header_bytes), "headers_too_large");
    }
    if (error.category() == make_error_code(http::error::bad_method).category() &&
        error != http::error::end_of_stream && error != http::error::partial_message) {
      throw ApiError(400, "this is not a valid HTTP request: " + error.message(), "invalid_http");
    }
    throw boost::system::system_error(error);
  }

  // May run off the strand, while the connection's coroutine waits for it.
  awaitable<std::unique_ptr<Answer>> prepare(const Exchange& exchange, std::string_view body,
                                             BodyBudget::Share& share) {
    if (shared_.stopping) throw shutting_down();
    const std::string unpacked = exchange.gzipped ? gunzip(body, shared_.limits.body_bytes) : "";
    share.grow_to(unpacked.size());
    co_return shared_.router.answer(exchange.head, exchange.gzipped ? unpacked : body, waker());
  }

  Wake waker() {
    return [weak = weak_from_this(), executor = strand()] {
      asio::post(executor, [weak] {
        if (const auto self = weak.lock()) self->wake();
      });
    };
  }

  void wake() {
    woken_ = true;
    alarm_.cancel();
  }

  awaitable<void> respond(Exchange& exchange, Answer& answer) {
    const bool streamed = answer.streamed();
    AnswerPart part = answer.take();
    if (!part.last) watch_for_departure();
    if (streamed) {
      exchange.status = 200;
      const std::string head = stream_head(exchange);
      co_await write(head);
      for (;;) {
        const std::string piece = stream_piece(exchange, part.bytes, part.last);
        co_await write(piece);
        if (part.last) co_return;
        part = co_await next_part(answer);
      }
    }
    if (!part.last) part = co_await next_part(answer);
    exchange.status = part.error ? part.error->status() : 200;
    if (part.error) part.bytes = Router::error_shape(exchange.head.path)(*part.error);
    std::string response =
        body_head(exchange, part.error ? "application/json" : answer.content_type(), part.bytes.size());
    if (exchange.head.method != "HEAD") response += part.bytes;
    co_await write(response);
  }

  // Waits until there is something to send, be it only a ping.
  awaitable<AnswerPart> next_part(Answer& answer) {
    const Clock::time_point ping_due =
        answer.streamed() ? Clock::now() + shared_.limits.ping : Clock::time_point::max();
    for (;;) {
      if (!woken_ && !shared_.stopping) {
        alarm_.expires_at(ping_due);
        beast::error_code woken_early;
        co_await alarm_.async_wait(asio::redirect_error(use_awaitable, woken_early));
      }
      woken_ = false;
      if (!stream_.socket().is_open()) throw boost::system::system_error(asio::error::connection_aborted);
      AnswerPart part = shared_.stopping ? answer.fail(shutting_down()) : answer.take();
      if (part.bytes.empty() && Clock::now() >= ping_due) part.bytes = answer.ping();
      if (part.last || !part.bytes.empty()) co_return part;
    }
  }

  // Only a read shows that a client has left while we have nothing to write. Bytes that come instead are the start of
  // its next request.
  void watch_for_departure() {
    stream_.socket().async_wait(Tcp::socket::wait_read, [self = shared_from_this()](beast::error_code error) {
      const size_t room = std::min(self->buffer_.max_size() - self->buffer_.size(), kReadBytes);
      if (error || !self->answering_ || room == 0) return;
      self->buffer_.commit(self->stream_.socket().read_some(self->buffer_.prepare(room), error));
      if (error && error != asio::error::would_block) {
        self->close();
      } else {
        self->watch_for_departure();
      }
    });
  }

  awaitable<void> write(std::string_view bytes) {
    while (!bytes.empty()) {
      stream_.expires_after(shared_.limits.stall);
      bytes.remove_prefix(co_await stream_.async_write_some(asio::buffer(bytes.data(), bytes.size()), use_awaitable));
    }
  }

  // Closing with bytes unread resets the connection, and the client would lose the refusal that we just sent.
  awaitable<void> linger() {
    stream_.socket().shutdown(Tcp::socket::shutdown_send);
    stream_.expires_after(kLinger);
    buffer_.clear();
    for (;;) co_await stream_.async_read_some(buffer_.prepare(kReadBytes), use_awaitable);
  }

  Shared& shared_;
  beast::tcp_stream stream_;
  asio::steady_timer alarm_;  // rings for a ping, and is cancelled to wake the coroutine
  beast::flat_buffer buffer_;
  std::string peer_;
  bool crowded_ = false;  // accepted only to be told that the server is full
  bool answering_ = false;
  bool woken_ = false;
};

// The usual soft limit, 1,024 descriptors, would run out before our own limit on connections does.
void raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

Tcp::endpoint resolve(const asio::any_io_executor& executor, const std::string& host, uint16_t port) {
  beast::error_code error;
  const auto found = Tcp::resolver(executor).resolve(host, std::to_string(port), Tcp::resolver::numeric_service, error);
  if (error || found.empty()) fail("cannot listen on --host '{}': {}", host, error.message());
  // Where "localhost" is both, clients are surest to reach 127.0.0.1.
  const auto v4 =
      std::find_if(found.begin(), found.end(), [](const auto& entry) { return entry.endpoint().address().is_v4(); });
  return (v4 == found.end() ? found.begin() : v4)->endpoint();
}

}  // namespace

class HttpServer::Impl {
 public:
  Impl(const std::string& host, uint16_t port, const Router& router, const HttpLimits& limits)
      : shared_{.router = router, .limits = limits}, acceptor_(asio::make_strand(network_)) {
    raise_descriptor_limit();
    const Tcp::endpoint wanted = resolve(network_.get_executor(), host, port);
    try {
      acceptor_ = Tcp::acceptor(acceptor_.get_executor(), wanted);
    } catch (const boost::system::system_error& error) {
      fail("cannot listen on {} port {}: {}; choose another with {}", host, port, error.code().message(),
           error.code() == boost::system::errc::address_not_available ? "--host" : "--port");
    }
    endpoint_ = acceptor_.local_endpoint();
    asio::co_spawn(acceptor_.get_executor(), accept(), asio::detached);
  }

  void stop() {
    shared_.stopping = true;
    asio::post(acceptor_.get_executor(), [this] { acceptor_.close(); });
    tell_connections(&Connection::ask_to_stop);
    {
      std::unique_lock lock(shared_.mutex);
      shared_.emptied.wait_for(lock, kShutdownGrace, [this] { return shared_.connections.empty(); });
    }
    tell_connections(&Connection::close);
    network_.join();
    shared_.preparing.join();
  }

  const Tcp::endpoint& endpoint() const { return endpoint_; }

 private:
  awaitable<void> accept() {
    asio::steady_timer pause(acceptor_.get_executor());
    while (!shared_.stopping) {
      Tcp::socket socket(asio::make_strand(network_));
      beast::error_code error;
      co_await acceptor_.async_accept(socket, asio::redirect_error(use_awaitable, error));
      if (!error) {
        adopt(std::move(socket));
      } else if (!shared_.stopping) {  // out of descriptors, most likely
        pause.expires_after(kAcceptRetry);
        co_await pause.async_wait(use_awaitable);
      }
    }
  }

  void adopt(Tcp::socket socket) {
    const auto connection = std::make_shared<Connection>(std::move(socket), shared_);
    size_t others = 0;
    {
      const std::lock_guard lock(shared_.mutex);
      others = shared_.connections.size();
      shared_.connections.emplace(connection.get(), connection);
    }
    if (others >= 2 * shared_.limits.connections) return;  // even refusals take a descriptor each
    asio::co_spawn(connection->strand(), Connection::run(connection, others >= shared_.limits.connections),
                   asio::detached);
  }

  void tell_connections(void (Connection::*action)()) {
    std::unique_lock lock(shared_.mutex);
    const auto connections = shared_.connections;
    lock.unlock();
    for (const auto& [key, weak] : connections) {
      if (const auto connection = weak.lock()) {
        asio::post(connection->strand(), [connection, action] { (*connection.*action)(); });
      }
    }
  }

  Shared shared_;
  asio::thread_pool network_{kNetworkThreads};
  Tcp::acceptor acceptor_;
  Tcp::endpoint endpoint_;
};

HttpServer::HttpServer(const std::string& host, uint16_t port, const Router& router, const HttpLimits& limits)
    : impl_(std::make_unique<Impl>(host, port, router, limits)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): threads that cannot be stopped leave no way to go on
HttpServer::~HttpServer() { impl_->stop(); }

uint16_t HttpServer::port() const { return impl_->endpoint().port(); }

std::string HttpServer::url() const {
  const std::string address = impl_->endpoint().address().to_string();
  return fmt::format("http://{}:{}", impl_->endpoint().address().is_v6() ? "[" + address + "]" : address, port());
}

}  // namespace sluice
