// The real HTTP server and APIs over a scripted engine, so that the Python tests can show well-formed replies to the
// official clients. Each line of input is the JSON {"text", "step"}: the next request's reply, and how many of its
// tokens come at a time. It serves until its input ends.

#include <iostream>
#include <nlohmann/json.hpp>

#include "api/scripted_model.h"
#include "server/http_server.h"
#include "text/json.h"
#include "text/markers.h"

namespace sluice {
namespace {

void serve() {
  ScriptedModel model;
  Router router(std::nullopt);
  router.open(model.served);
  const HttpServer server("127.0.0.1", 0, router);
  std::cout << server.url() << '\n' << std::flush;

  RequestId id = 0;
  for (std::string line; std::getline(std::cin, line);) {
    const Json reply = parse_json(line, "reply");
    const std::string text = reply.at("text");
    const FinishReason finish = text.ends_with(marker::kEndOfTurn) ? FinishReason::kStop : FinishReason::kLength;
    model.engine.play(id++, model.tokenizer.encode(text), finish, reply.at("step"));
  }
}

}  // namespace
}  // namespace sluice

int main() {
  try {
    sluice::serve();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
