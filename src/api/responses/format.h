#pragma once

#include <memory>
#include <optional>
#include <string>

#include "api/generation/generation.h"
#include "api/prompt/tool_set.h"
#include "api/responses/store.h"

namespace sluice::api {

enum class ResponseKind {
  kReply,
  kCompaction,      // a response whose one item is the compaction, as a `compaction_trigger` asks for
  kCompactedItems,  // the object of /v1/responses/compact, which has the retained items too
};

struct ResponseOptions {
  ResponseKind kind = ResponseKind::kReply;
  std::string settings_json;  // an object: the members that repeat the request
  ClientTools tools;
  bool encrypted_content = false;  // reasoning items carry their text in that field too
  bool summaries = false;          // and in their `summary`

  // The conversation that the output continues: its `previous` and `input_json`.
  StoredResponse past;
  ResponseStore* store = nullptr;  // null if the response is not to be kept
  std::string scope;
};

// Writes a reply as a response of OpenAI's Responses API.
std::unique_ptr<ReplyFormat> responses_format(ResponseOptions options);

// A whole stream that only reports this error.
std::unique_ptr<Answer> failed_response(std::shared_ptr<ReplyFormat> format, const ApiError& error);

}  // namespace sluice::api
