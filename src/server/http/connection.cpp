// The only file that includes Beast, which is slow to compile.

#include "server/http/connection.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/read_size.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "base/log.h"
#include "server/http/exchange.h"

namespace sluice::server {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using asio::awaitable;
using asio::use_awaitable;
using Clock = std::chrono::steady_clock;
using Reservation = std::shared_ptr<api::RequestMemory::Reservation>;
using AnswerPtr = std::unique_ptr<api::Answer>;
using Parser = http::request_parser<http::string_body>;

constexpr size_t kReadBytes = size_t{64} * 1024;
constexpr std::chrono::seconds kLinger{5};

Exchange describe(const Parser::value_type& request, const Router& router) {
  const std::string target(request.target());
  return {.head = RequestHead{.method = std::string(request.method_string()),
                              .path = router.without_root(target.substr(0, target.find('?'))),
                              .host = std::string(request[http::field::host]),
                              .authorization = std::string(request[http::field::authorization]),
                              .x_api_key = std::string(request["x-api-key"]),
                              .origin = std::string(request[http::field::origin]),
                              .fetch_site = std::string(request["sec-fetch-site"]),
                              .asked_headers = std::string(request[http::field::access_control_request_headers]),
                              .accept = std::string(request[http::field::accept]),
                              .query = target.substr(std::min(target.find('?'), target.size() - 1) + 1)},
          .id = request_id_from(request["x-request-id"]),
          .forwarded_for = std::string(request["x-forwarded-for"]),
          .gzipped = beast::iequals(request[http::field::content_encoding], "gzip"),
          .http_1_0 = request.version() == 10};
}

void check_encoding(const Parser::value_type& request) {
  const auto encoding = request[http::field::content_encoding];
  if (!encoding.empty() && !beast::iequals(encoding, "gzip") && !beast::iequals(encoding, "identity")) {
    throw api::ApiError(415, "Content-Encoding must be gzip or identity", "unsupported_encoding");
  }
}

}  // namespace

// Makes a drain wait for one request.
class InProgress {
 public:
  explicit InProgress(ServerState& state) : state_(state) {
    const std::lock_guard lock(state_.mutex);
    ++state_.requests;
  }
  ~InProgress() {
    const std::lock_guard lock(state_.mutex);
    if (--state_.requests == 0) state_.emptied.notify_all();
  }
  InProgress(const InProgress&) = delete;
  InProgress& operator=(const InProgress&) = delete;

 private:
  ServerState& state_;
};

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Socket socket, ServerState& shared)
      : shared_(shared),
        channel_(std::move(socket)),
        ping_timer_(channel_.socket().get_executor()),
        buffer_(shared.limits.header_bytes + kReadBytes) {}
  ~Connection() {
    in_progress_.reset();
    const std::lock_guard lock(shared_.mutex);
    shared_.connections.remove(this);
    shared_.emptied.notify_all();
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  asio::any_io_executor strand() { return ping_timer_.get_executor(); }

  static awaitable<void> run(std::shared_ptr<Connection> self, std::optional<TlsContext> tls) {
    try {
      self->peer_ = self->channel_.set_up();
      if (tls) {
        const bool started = co_await self->channel_.start_tls(*tls, Clock::now() + self->shared_.limits.idle);
        self->lacks_tls_ = !started;
      }
      for (bool again = true; again && !self->shared_.stopping;) again = co_await self->serve_request();
      if (!self->shared_.stopping) co_await self->linger();
    } catch (const boost::system::system_error&) {  // NOLINT(bugprone-empty-catch): the client left or timed out
    } catch (const std::exception& error) {
      log_error(fmt::format("{}: {}", self->peer_, error.what()));
    }
    self->channel_.socket().close();  // ends watch_for_departure()
  }

  // Runs on the strand.
  void end(Closing closing) {
    if (closing == Closing::kAtOnce || !answering_) channel_.socket().close();
    wake();
  }

  static void evict(const ConnectionTable::Victim& victim) {
    const std::shared_ptr<Connection> connection = victim.lock();
    if (!connection) return;
    asio::post(connection->strand(), [connection] {
      std::unique_lock lock(connection->shared_.mutex);
      if (!connection->shared_.connections.still_evicted(connection.get())) return;
      lock.unlock();
      connection->end(Closing::kAtOnce);
    });
  }

 private:
  // Returns whether another request may follow.
  awaitable<bool> serve_request() {
    Exchange exchange;
    Reservation memory;
    AnswerPtr answer;
    try {
      answer = co_await receive(exchange, memory);
      co_await respond(exchange, *answer);
    } catch (const boost::system::system_error&) {
      in_progress_.reset();
      if (!exchange.head.method.empty()) log_exchange(exchange, peer_, answer.get(), false);
      throw;
    }
    log_exchange(exchange, peer_, answer.get(), true);
    answering_ = false;
    in_progress_.reset();
    {
      const std::lock_guard lock(shared_.mutex);
      shared_.connections.note_idle(this);
    }
    channel_.socket().cancel();  // ends watch_for_departure()
    co_return exchange.keep_alive;
  }

  awaitable<AnswerPtr> receive(Exchange& exchange, Reservation& memory) {
    Parser parser;
    parser.header_limit(static_cast<uint32_t>(shared_.limits.header_bytes));
    parser.body_limit(shared_.limits.body_bytes);
    AnswerPtr answer;
    try {
      const Clock::time_point deadline = Clock::now() + shared_.limits.idle;
      while (!parser.is_header_done()) co_await read_some(parser, deadline);
      exchange = describe(parser.get(), shared_.router);
      in_progress_.emplace(shared_);  // before admit(), or a drain could miss a request that got in
      if (lacks_tls_) throw api::ApiError(400, "this server speaks TLS: use https:// in its URL", "tls_required");
      exchange.ticket = shared_.router.admit(exchange.head);
      if (!exchange.ticket.is_for_anyone) take_place();
      check_encoding(parser.get());
      if (exchange.head.method == "POST") {  // the others may come without a key
        memory = shared_.router.reserve();
        co_await read_body(parser, *memory);
      }

      answering_ = true;
      answer = co_await start(exchange, std::move(parser.get().body()), memory);
    } catch (const boost::system::system_error&) {
      throw;
    } catch (const std::exception& error) {
      answer = api::error_answer(api::to_api_error(error));
      if (exchange.head.method.empty()) exchange = describe(parser.get(), shared_.router);  // as much as was understood
    }
    // What is left of an unread body could be mistaken for the next request.
    exchange.keep_alive = parser.is_done() && parser.get().keep_alive() && !lacks_tls_ &&
                          !shared_.router.is_draining() && !(exchange.http_1_0 && answer->streamed());
    exchange.cors_headers = shared_.router.cors().headers_for(exchange.head);
    co_return answer;
  }

  awaitable<void> read_body(Parser& parser, api::RequestMemory::Reservation& memory) {
    if (parser.is_done()) co_return;
    if (beast::iequals(parser.get()[http::field::expect], "100-continue")) {
      co_await write("HTTP/1.1 100 Continue\r\n\r\n");
    }
    buffer_.reserve(kReadBytes);
    parser.eager(true);
    while (!parser.is_done()) {
      co_await read_some(parser, Clock::now() + shared_.limits.stall);
      memory.reserve(parser.get().body().size());
    }
  }

  void take_place() {
    ConnectionTable::Victim victim;
    std::unique_lock lock(shared_.mutex);
    if (!shared_.connections.take_place(this, victim)) {
      throw api::ApiError(
          429, fmt::format("the server has {} requests in progress, which is its limit", shared_.limits.connections),
          "too_many_connections");
    }
    lock.unlock();
    evict(victim);
  }

  std::span<char> room_for(size_t bytes) {
    const asio::mutable_buffer room = buffer_.prepare(bytes);
    return {static_cast<char*>(room.data()), room.size()};
  }

  // Throws ApiError if the client can still be told what is wrong.
  awaitable<void> read_some(Parser& parser, Clock::time_point deadline) {
    beast::error_code error = http::error::need_more;
    if (buffer_.size() > 0) buffer_.consume(parser.put(buffer_.data(), error));
    while (error == http::error::need_more && buffer_.size() < buffer_.max_size()) {
      const std::span<char> room = room_for(beast::read_size(buffer_, kReadBytes));
      const size_t bytes = co_await channel_.read(room, deadline);
      buffer_.commit(bytes);
      buffer_.consume(parser.put(buffer_.data(), error));
    }
    if (!error) co_return;
    const HttpLimits& limits = shared_.limits;
    if (error == http::error::body_limit) {
      throw api::ApiError(413, "the request body is larger than " + format_bytes(limits.body_bytes), "body_too_large");
    }
    if (error == http::error::header_limit || error == http::error::need_more) {
      throw api::ApiError(431, "the headers are larger than " + format_bytes(limits.header_bytes), "headers_too_large");
    }
    throw api::ApiError(400, "this is not a valid HTTP request: " + error.message(), "invalid_http");
  }

  // Takes a request through its stages.
  awaitable<AnswerPtr> start(const Exchange& exchange, std::string body, const Reservation& memory) {
    api::ParsedRequest parsed;
    RequestThreads& threads = shared_.request_threads;
    if (exchange.gzipped && !body.empty()) {
      co_await asio::co_spawn(threads.to_parse(body.size()), unpack(body, *memory), use_awaitable);
    }
    AnswerPtr answer;
    if (body.empty()) {
      answer = co_await parse(exchange, body, memory, parsed);
    } else {
      answer =
          co_await asio::co_spawn(threads.to_parse(body.size()), parse(exchange, body, memory, parsed), use_awaitable);
    }
    if (!answer)
      answer = co_await asio::co_spawn(threads.to_prepare(parsed.needs), prepare(parsed, memory), use_awaitable);
    co_return answer;
  }

  // unpack(), parse() and prepare() may run off the strand, while the connection's coroutine waits for them.
  awaitable<void> unpack(std::string& body, api::RequestMemory::Reservation& memory) {
    if (shared_.stopping) throw api::shutting_down();
    body = gunzip(body, shared_.limits.body_bytes, [&](size_t bytes) { memory.reserve(body.size() + bytes); });
    co_return;
  }
  // Frees the body. Gives the answer too, if there is nothing to prepare.
  awaitable<AnswerPtr> parse(const Exchange& exchange, std::string& body, const Reservation& memory,
                             api::ParsedRequest& parsed) {
    if (shared_.stopping) throw api::shutting_down();
    parsed = shared_.router.parse(exchange.head, exchange.ticket, body, waker(), memory);
    std::string().swap(body);
    if (parsed.needs == api::Preparation::kNone) co_return co_await prepare(parsed, memory);
    memory->settle();
    co_return nullptr;
  }
  awaitable<AnswerPtr> prepare(api::ParsedRequest& parsed, const Reservation& memory) {
    if (shared_.stopping) throw api::shutting_down();
    AnswerPtr answer = parsed.prepare();
    parsed = {};
    if (memory) memory->settle();
    co_return answer;
  }

  api::Wake waker() {
    return [weak = weak_from_this(), executor = strand()] {
      asio::post(executor, [weak] {
        if (const auto self = weak.lock()) self->wake();
      });
    };
  }

  void wake() {
    woken_ = true;
    ping_timer_.cancel();
  }

  awaitable<api::AnswerPart> take(api::Answer& answer) {
    api::AnswerPart part = answer.take();
    while (part.slow_part_follows) {
      const std::string before = std::move(part.bytes);
      part = co_await asio::co_spawn(shared_.request_threads.checks, take_slow_part(answer), use_awaitable);
      part.bytes.insert(0, before);
    }
    co_return part;
  }
  // Runs off the strand.
  awaitable<api::AnswerPart> take_slow_part(api::Answer& answer) {
    co_return shared_.stopping ? answer.fail(api::shutting_down()) : answer.take();
  }

  awaitable<void> respond(Exchange& exchange, api::Answer& answer) {
    api::AnswerPart part = co_await take(answer);
    if (!part.last) watch_for_departure();
    if (!part.last && !answer.streamed()) {
      // Without chunks, a client could not tell a late failure from a reply.
      const auto due = exchange.http_1_0 ? Clock::time_point::max() : Clock::now() + shared_.limits.first_padding;
      part = co_await next_part(answer, due);
    }
    if (!part.last || answer.streamed()) co_return co_await respond_in_pieces(exchange, answer, std::move(part));

    exchange.status = part.error ? part.error->status() : 200;
    if (part.error) {
      part.bytes = Router::error_shape(exchange.head.path)(*part.error);
      exchange.retry_seconds = part.error->retry_seconds;
    }
    std::string response =
        body_head(exchange, part.error ? "application/json" : answer.content_type(), part.bytes.size());
    if (exchange.head.method != "HEAD") response += part.bytes;
    co_await write(response);
  }

  // A stream, or a body that takes so long that white space must go before it to keep the client waiting.
  awaitable<void> respond_in_pieces(Exchange& exchange, api::Answer& answer, api::AnswerPart part) {
    exchange.status = 200;
    const std::string head = pieces_head(exchange, answer);
    co_await write(head);
    for (;;) {
      // It is too late for a status, so the body is left unfinished, which clients treat as a failure.
      if (part.error) {
        part.bytes = Router::error_shape(exchange.head.path)(*part.error);
        exchange.keep_alive = false;
      }
      const std::string piece = body_piece(exchange, part.bytes, part.last && !part.error);
      co_await write(piece);
      if (part.last) co_return;
      part = co_await next_part(answer, Clock::now() + shared_.limits.ping);
    }
  }

  // Waits until there is something to send, be it only a ping.
  awaitable<api::AnswerPart> next_part(api::Answer& answer, Clock::time_point ping_due) {
    for (;;) {
      if (!woken_ && !shared_.stopping) {
        ping_timer_.expires_at(ping_due);
        beast::error_code woken_early;
        co_await ping_timer_.async_wait(asio::redirect_error(use_awaitable, woken_early));
      }
      woken_ = false;
      if (!channel_.socket().is_open()) throw boost::system::system_error(asio::error::connection_aborted);
      if (shared_.stopping) co_return answer.fail(api::shutting_down());
      api::AnswerPart part = co_await take(answer);
      if (!part.last && part.bytes.empty() && Clock::now() >= ping_due)
        part.bytes = answer.streamed() ? answer.ping() : "\n";
      if (part.last || !part.bytes.empty()) co_return part;
    }
  }

  // Only a read shows that a client has left while we have nothing to write. Bytes that come instead are the start of
  // its next request.
  void watch_for_departure() {
    channel_.socket().async_wait(Socket::wait_read, [self = shared_from_this()](beast::error_code error) {
      const size_t room = std::min(self->buffer_.max_size() - self->buffer_.size(), kReadBytes);
      if (error || !self->answering_ || room == 0) return;
      const Transfer transfer = self->channel_.read_without_waiting(self->room_for(room));
      self->buffer_.commit(transfer.bytes);
      if (transfer.need == Transfer::Need::kEnded) {
        self->end(Closing::kAtOnce);
      } else {
        self->watch_for_departure();
      }
    });
  }

  awaitable<void> write(std::string_view bytes) { return channel_.write(bytes, shared_.limits.stall); }

  // Closing with bytes unread resets the connection, and the client would lose the refusal that we just sent.
  awaitable<void> linger() {
    channel_.end_writing();
    buffer_.clear();
    const std::span<char> room = room_for(kReadBytes);
    for (const Clock::time_point deadline = Clock::now() + kLinger;;) co_await channel_.read(room, deadline);
  }

  ServerState& shared_;
  Channel channel_;
  asio::steady_timer ping_timer_;  // rings for a ping, and is cancelled to wake the coroutine
  beast::flat_buffer buffer_;
  std::string peer_;
  std::optional<InProgress> in_progress_;
  bool lacks_tls_ = false;  // so it is only told that
  bool answering_ = false;
  bool woken_ = false;
};

void open_connection(Socket socket, ServerState& state) {
  const auto connection = std::make_shared<Connection>(std::move(socket), state);
  std::unique_lock lock(state.mutex);
  const ConnectionTable::Victim victim = state.connections.add(connection);
  std::optional<TlsContext> tls = state.tls;
  lock.unlock();
  Connection::evict(victim);
  asio::co_spawn(connection->strand(), Connection::run(connection, std::move(tls)), asio::detached);
}

void end_connections(ServerState& state, Closing closing) {
  std::unique_lock lock(state.mutex);
  const std::vector<std::weak_ptr<Connection>> connections = state.connections.all();
  lock.unlock();
  for (const std::weak_ptr<Connection>& weak : connections) {
    if (const auto connection = weak.lock()) {
      asio::post(connection->strand(), [connection, closing] { connection->end(closing); });
    }
  }
}

}  // namespace sluice::server
