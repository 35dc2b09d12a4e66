#pragma once

// The APIs, from a request's bytes to its answer's, with no HTTP. A chat completion goes through the folders like this:
//
//   request/     parses the body into Fields, within the request's memory, and reads what all the APIs spell alike
//   openai/      request.cpp reads the rest, into ReplyOptions and a Conversation; so do anthropic/ and responses/
//   prompt/      renders the chat template, tokenizes, places the media, and makes a Job for each choice
//   generation/  submits the Jobs to the engine, and turns its tokens into text, reasoning and tool calls
//   openai/      chat.cpp writes those as a body or as server-sent events, which the server pulls from an Answer
//   monitoring/  counts it all, for /metrics and /status
//
// The way to the engine has two stages. *Parsing* goes as far as the tokens, in time that follows the body's size.
// *Preparing* compiles a new grammar, and fetches and decodes media. That can take minutes, so parsing says what is
// left, and the server gives each kind of work threads of its own. An exception only ever refuses a request: see
// to_api_error().

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "api/answer.h"
#include "api/generation/account.h"
#include "api/served_model.h"

namespace sluice::api {

struct ApiRequest {
  const ServedModel& model;
  std::string_view body;  // until the request has been parsed
  Wake wake;
  // Stands for the request's API key, and is empty on a server without keys. Nothing that is cached from a prompt may
  // be shared between scopes. It is the same after a restart, and may be stored: the key is slow to guess from it.
  std::string cache_scope;
  bool has_other_keys = false;  // so the server's figures describe strangers' prompts too
  std::shared_ptr<RequestMemory::Reservation> memory = model.request_memory->reserve();
  std::chrono::steady_clock::time_point arrived = std::chrono::steady_clock::now();
  std::string id;  // the end of the path, on a route that ends in {id}
  Caller caller;
  std::string query;  // of the URL, as it was sent
};

// The slowest thing that preparing will do, from the quickest to the slowest. The media's kinds are MediaWork's,
// and kControl is an admin route's wait for the engine.
enum class Preparation { kNone, kFewImages, kGrammar, kImages, kVideos, kControl };

template <typename Result>
struct Parsed {
  Preparation needs = Preparation::kNone;
  std::function<Result()> prepare;  // at most once, on any thread
};
using ParsedRequest = Parsed<std::unique_ptr<Answer>>;

// For an answer that needs no preparing.
inline ParsedRequest answered(std::unique_ptr<Answer> answer) {
  return {
      .prepare = [ready = std::make_shared<std::unique_ptr<Answer>>(std::move(answer))] { return std::move(*ready); }};
}

ParsedRequest parse_chat_completion(const ApiRequest& request);
ParsedRequest parse_completion(const ApiRequest& request);
ParsedRequest parse_tokenize(const ApiRequest& request);

// Adapts an endpoint that has nothing to prepare, such as those below, to the form of the parse_ functions.
template <std::unique_ptr<Answer> (*endpoint)(const ApiRequest&)>
ParsedRequest at_once(const ApiRequest& request) {
  return answered(endpoint(request));
}
std::unique_ptr<Answer> detokenize(const ApiRequest& request);
std::unique_ptr<Answer> list_models(const ApiRequest& request);
std::unique_ptr<Answer> describe_model(const ApiRequest& request);
std::unique_ptr<Answer> describe_tokenizer(const ApiRequest& request);
std::unique_ptr<Answer> check_health(const ApiRequest& request);
std::unique_ptr<Answer> report_metrics(const ApiRequest& request);
std::unique_ptr<Answer> report_status(const ApiRequest& request);

}  // namespace sluice::api
