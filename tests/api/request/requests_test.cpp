// What requests may cost, what they share, and what is said of the fields that they misspell.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <future>

#include "api/anthropic/routes.h"
#include "api/generation/generation.h"
#include "api/request/body.h"
#include "api/responses/routes.h"
#include "api/scripted_model.h"
#include "api/wire.h"

namespace sluice::api {
namespace {

using testing::HasSubstr;

constexpr std::string_view kGreeting = R"("messages": [{"role": "user", "content": "Hi"}])";

std::string repeated(std::string_view text, size_t times) {
  std::string all;
  for (size_t time = 0; time < times; ++time) all += text;
  return all;
}

std::string chat_with(std::string_view fields) { return fmt::format("{{{}, {}}}", kGreeting, fields); }

class Requests : public testing::Test, protected ScriptedModel {
 protected:
  using Endpoint = ParsedRequest (*)(const ApiRequest&);

  ParsedRequest parse(Endpoint endpoint, std::string_view body, const std::string& scope = "") {
    return endpoint({.model = served, .body = body, .wake = [] {}, .cache_scope = scope});
  }

  ApiError refusal(Endpoint endpoint, std::string_view body) {
    try {
      parse(endpoint, body).prepare();
    } catch (const Error& error) {
      return to_api_error(error);
    }
    return {200, "accepted"};
  }
};

TEST_F(Requests, ValuesAreCountedWhileTheyAreParsed) {
  // Each text is malformed further on, so its refusal can only come from the middle of the parsing.
  const auto complaint = [this](const std::string& body) {
    const ApiError error = refusal(parse_chat_completion, body);
    EXPECT_EQ(error.code(), "too_many_values");
    return std::string(error.what());
  };
  const std::string lists = repeated("[0,0,0,0,0,0,0,0,0],", kMaxRequestValues / 10 + 1);
  EXPECT_THAT(complaint(R"({"unused": [)" + lists + "oops"), HasSubstr("the request has over 500000 JSON values"));
  EXPECT_THAT(complaint(R"({"messages": [)" + repeated("{},", kMaxListEntries + 1) + "oops"),
              HasSubstr("a list has over 65536 entries"));
  EXPECT_THAT(
      complaint(R"({"tools": [{}, {"a": [)" + repeated("0,", kMaxEntryValues + 1) + "oops"),
      HasSubstr("one entry has over 20000 JSON values, which would take too much memory; it passes that in 'tools'"));
  const Json call = {{"function", {{"name", "f"}, {"arguments", R"({"a": [)" + lists + "oops"}}}};
  const Json message = {{"role", "assistant"}, {"tool_calls", Json::array({call})}};
  EXPECT_THAT(complaint(to_text({{"messages", Json::array({message})}})), HasSubstr("arguments"));
}

TEST_F(Requests, ValuesReserveAKilobyteEachUpToTheAllowance) {
  const auto reserved = [](size_t lists) {
    const std::string body = R"({"a": [)" + repeated("[],", lists - 1) + "[]]}";
    uint64_t most = 0;
    Field::parse_body(body, [&most](uint64_t bytes) { most = bytes; });
    return most - 10 * body.size();
  };
  EXPECT_EQ(reserved(8), 10 * 1024);
  EXPECT_EQ(reserved(kMaxListEntries), 64 * kMiB);
}

// Each long key counts as a value too, so the count is odd after every member.
TEST_F(Requests, ValuesAreReservedWhileTheyAreParsedWhateverCountsAsOne) {
  std::string body = R"({"a": 0, )";
  for (int key = 0; key < 1000; ++key) body += fmt::format(R"("{:016}": 0, )", key);
  uint64_t most = 0;
  EXPECT_THROW(Field::parse_body(body, [&most](uint64_t bytes) { most = bytes; }), ApiError);  // it has no end
  EXPECT_EQ(most - 10 * body.size(), 1984 * 1024);
}

TEST_F(Requests, ABadTokenIdIsNamedWhereverItStands) {
  for (const auto& [prompt, complaint] :
       {std::pair("[1, 2.0, 999999]", "prompt[2] must be a token id"),
        std::pair("[1, 2, -3, 4]", "prompt[2] must be a token id"), std::pair("[1, 2.5]", "not 2.5"),
        std::pair("[1, [2]]", "not a list"), std::pair("[[1], [2, 4294967297]]", "prompt[1][1] must be a token id")}) {
    EXPECT_THAT(refusal(parse_completion, fmt::format(R"({{"prompt": {}}})", prompt)).what(), HasSubstr(complaint));
  }
}

TEST_F(Requests, TokenIdsAreNotCountedAsValues) {
  engine.window_tokens = 2 * kMaxRequestValues;
  const auto answer = parse(parse_completion, R"({"prompt": [)" + repeated("1,", kMaxRequestValues) + "1]}").prepare();
  EXPECT_EQ(engine.request(0).prompt.size(), kMaxRequestValues + 1);
}

TEST_F(Requests, ChoicesShareTheirLists) {
  parse(parse_chat_completion, chat_with(R"("n": 2, "bad_words": ["no"], "logit_bias": {"1": 1},
                                            "allowed_token_ids": [1], "stop_token_ids": [2])"))
      .prepare();
  const auto arrays = [this](RequestId id) {
    const engine::GenerationRequest request = engine.request(id);
    const engine::LogitsParams& logits_params = request.logits_params;
    return std::vector<const void*>{request.prompt.data(), request.stop_tokens.data(), logits_params.bad_words.data(),
                                    logits_params.logit_bias.data(), logits_params.allowed_tokens.data()};
  };
  EXPECT_EQ(arrays(0), arrays(1));
  EXPECT_EQ(std::ranges::count(arrays(0), nullptr), 0);
}

TEST_F(Requests, WhatCouldNeverFitIsRefusedAndLeavesNothingReserved) {
  served.request_memory = std::make_unique<RequestMemory>(4 * kMiB);
  for (const std::string& body :
       {R"({"prompt": "A", "unused": [)" + repeated("[],", 5000) + "[]]}",
        R"({"prompt": "A"})" + repeated(" ", 400'000),
        R"({"n": 128, "echo": true, "logprobs": 20, "prompt": "ABCDEFGH"})" + std::string()}) {
    const ApiError error = refusal(parse_completion, body);
    EXPECT_EQ(error.code(), "request_too_large") << error.what();
    EXPECT_EQ(served.request_memory->used(), 0U);
  }
  EXPECT_EQ(refusal(parse_completion, R"({"prompt": "A", "user": ")" + repeated("a", 200'000) + "\"}").status(), 200);
}

TEST(RequestMemory, LargeSharesLeaveRoomForSmallOnes) {
  RequestMemory memory(16 * kMiB);
  RequestMemory::Reservation large(memory);
  large.reserve(14 * kMiB);
  EXPECT_THROW(RequestMemory::Reservation(memory).reserve(2 * kMiB), ApiError);
  RequestMemory::Reservation first(memory);
  RequestMemory::Reservation second(memory);
  first.reserve(kMiB);
  second.reserve(kMiB);
  EXPECT_THROW(RequestMemory::Reservation(memory).reserve(1), ApiError);
  large.keep(3 * kMiB);
  large.settle();
  EXPECT_EQ(memory.used(), 5 * kMiB);
}

TEST_F(Requests, ScoresThatAreNotStreamedAreBounded) {
  const std::vector<TokenId> tokens(kMaxScores / 21 + 1, 'A');
  const auto answer = parse(parse_chat_completion, chat_with(R"("logprobs": true, "top_logprobs": 20)")).prepare();
  engine.send(0, update_of({tokens.begin() + 1, tokens.end()}));
  EXPECT_FALSE(answer->take().last);
  EXPECT_GT(served.request_memory->used(), uint64_t{100} * kMaxScores);
  engine.send(0, update_of({'A'}));
  EXPECT_EQ(answer->take().error.value_or(ApiError(200, "")).param(), "logprobs");
  EXPECT_TRUE(engine.is_cancelled(0));
}

TEST_F(Requests, ATurnHoldsItsRequestsMemoryUntilItIsPrepared) {
  std::promise<uint64_t> held;
  engine.on_prepare = [&](const engine::GenerationRequest&) { held.set_value(served.request_memory->used()); };
  const std::string body = chat_with(R"("user": ")" + repeated("a ", 50'000) + '"');
  const ApiRequest request{.model = served, .body = body, .wake = [] {}};
  const auto answer = parse_chat_completion(request).prepare();
  request.memory->settle();
  EXPECT_LT(served.request_memory->used(), 3 * body.size());
  engine.play(0, {'A'}, engine::FinishReason::kLength);
  answer->take();
  EXPECT_GE(held.get_future().get(), 10 * body.size());
}

TEST_F(Requests, EveryRouteGivesAKeyOneSaltThatNoClientCanSend) {
  std::promise<std::string> prepared;
  engine.on_prepare = [&](const engine::GenerationRequest& turn) { prepared.set_value(turn.cache_salt); };
  RequestId next = 0;
  const auto salt_of = [&](Endpoint endpoint, std::string_view body, const std::string& scope) {
    parse(endpoint, body, scope).prepare();
    return engine.request(next++).cache_salt;
  };
  const std::string plain = chat_with(R"("max_tokens": 9)");
  const std::string own = salt_of(parse_chat_completion, plain, "ab");
  EXPECT_EQ(salt_of(parse_completion, R"({"prompt": "A"})", "ab"), own);
  EXPECT_EQ(salt_of(parse_response, R"({"input": "A"})", "ab"), own);
  EXPECT_EQ(salt_of(parse_message, plain, "ab"), own);
  EXPECT_NE(salt_of(parse_chat_completion, plain, "a"), own);
  EXPECT_NE(salt_of(parse_chat_completion, chat_with(R"("cache_salt": "b")"), "a"), own);
  EXPECT_NE(salt_of(parse_chat_completion, chat_with(R"("cache_salt": "b")"), "ab"), own);
  EXPECT_EQ(salt_of(parse_chat_completion, chat_with(R"("cache_salt": "ab")"), ""), "ab");
  EXPECT_EQ(refusal(parse_chat_completion, chat_with(R"("cache_salt": ")" + own + '"')).code(), "invalid_json");

  const auto answer = parse(parse_chat_completion, plain, "ab").prepare();
  engine.play(next, {'A'}, engine::FinishReason::kLength);
  answer->take();
  EXPECT_EQ(prepared.get_future().get(), own);
}

TEST_F(Requests, AGrammarIsCompiledOnceForEachKey) {
  const std::string body = R"({"prompt": "A", "guided_regex": "B+"})";
  for (const char* scope : {"one", "two"}) {
    ParsedRequest first = parse(parse_completion, body, scope);
    EXPECT_EQ(first.needs, Preparation::kGrammar);
    first.prepare();
    EXPECT_EQ(parse(parse_completion, body, scope).needs, Preparation::kNone);
  }
}

TEST_F(Requests, AnImageIsDecodedOnceForEachKey) {
  engine.vision_input = {.image_token = 300, .video_token = 301};
  served.media = std::make_unique<media::MediaReader>(media::MediaOptions{}, *engine.vision_input);
  const std::string body = R"({"messages": [{"role": "user", "content": [{"type": "image_url",
      "image_url": "data:image/gif;base64,R0lGODlhAQABAIAAAP8AAAAAACwAAAAAAQABAAACAkQBADs="}]}]})";
  for (const char* scope : {"one", "two"}) {
    ParsedRequest first = parse(parse_chat_completion, body, scope);
    EXPECT_EQ(first.needs, Preparation::kFewImages);
    first.prepare();
    EXPECT_EQ(parse(parse_chat_completion, body, scope).needs, Preparation::kNone);
  }
  EXPECT_NE(engine.request(0).media[0].segment->digest(), engine.request(1).media[0].segment->digest());
}

TEST(UnknownFields, AreBoundedInNumberAndLength) {
  UnknownFields unknown;
  std::vector<std::string> all;
  for (int request = 0; request < 100; ++request) {
    Json members;
    for (int key = 0; key < 20; ++key) members[fmt::format("{} {} {}", request, key, repeated("x", 1000))] = 1;
    const Field body = Field::parse_body(to_text(members));
    EXPECT_FALSE(body["model"]);
    const std::vector<std::string> warnings = unknown.warnings_for(body, "test");
    EXPECT_LE(warnings.size(), UnknownFields::kMostForOneRequest + 1);
    all.insert(all.end(), warnings.begin(), warnings.end());
  }
  ASSERT_EQ(all.size(), UnknownFields::kMostNames + 1);
  EXPECT_LT(all.front().size(), 200U);
  EXPECT_EQ(all.back(), "further unknown fields will not be logged");
}

}  // namespace
}  // namespace sluice::api
