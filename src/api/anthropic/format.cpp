#include "api/anthropic/format.h"

#include <string_view>
#include <utility>

#include "api/generation/reply_blocks.h"
#include "api/wire.h"

namespace sluice::api {
namespace {

using BlockKind = ReplyBlock::Kind;

std::string_view anthropic_error_type(int status) {
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 404) return "not_found_error";
  if (status == 413) return "request_too_large";
  if (status == 429) return "rate_limit_error";
  if (status == 503) return "overloaded_error";
  return status >= 500 ? "api_error" : "invalid_request_error";
}

Json error_fields(const ApiError& error) {
  return {{"error", {{"type", anthropic_error_type(error.status())}, {"message", error.what()}}}};
}

// Clients add the three input counts to get the size of the prompt.
Json message_usage(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.cached_tokens},
          {"output_tokens", usage.completion_tokens},
          {"output_tokens_details", {{"thinking_tokens", usage.reasoning_tokens}}}};
}

Json empty_block(const ReplyBlock& block, const ClientTools& tools) {
  if (block.kind == BlockKind::kReasoning) return {{"type", "thinking"}, {"thinking", ""}, {"signature", ""}};
  if (block.kind == BlockKind::kText) return {{"type", "text"}, {"text", ""}};
  Json call = {{"type", "tool_use"}, {"id", "toolu_" + block.id}, {"name", block.name}, {"input", Json::object()}};
  if (const auto tool = tools.find(block.name); tool != tools.end() && !tool->second.space.empty())
    call.update({{"name", tool->second.name}, {"toolset_name", tool->second.space}});
  return call;
}

Json compaction_block(const Json& content) { return {{"type", "compaction"}, {"content", content}}; }

std::string delta_event(size_t index, std::string_view type, std::string_view key, std::string_view text) {
  return to_typed_event("content_block_delta", {{"index", index}, {"delta", {{"type", type}, {key, text}}}});
}

class AnthropicFormat final : public ReplyFormat {
 public:
  AnthropicFormat(std::string model, MessageOptions options) : model_(std::move(model)), options_(std::move(options)) {}

  std::string add_summary(const std::string& summary, const Usage& usage) override {
    summary_ = summary;
    summary_usage_ = usage;
    const Json delta = {{"type", "compaction_delta"}, {"content", summary}};
    return start_once(usage) +
           to_typed_event("content_block_start", {{"index", 0}, {"content_block", compaction_block(nullptr)}}) +
           to_typed_event("content_block_delta", {{"index", 0}, {"delta", delta}}) +
           to_typed_event("content_block_stop", {{"index", 0}});
  }

  std::string body(const std::vector<ReplyDelta>& replies, const Usage& usage) override {
    blocks_.push(replies.front().events, true);
    Json message = empty_message(usage);
    message.update(stop_fields(replies.front().ending.value_or(Ending())));
    message.update(closing_fields(usage));
    message.erase("content");
    std::string content = summary_ ? '[' + to_text(compaction_block(*summary_)) : "[";
    for (const ReplyBlock& block : blocks_.closed()) content += (content.size() > 1 ? "," : "") + whole_block(block);
    std::string text = to_text(message);
    append_member(text, "content", content + "]");
    return text;
  }

  // `message_start` holds the count of cached tokens, so it waits for the engine's first update, or for the first ping.
  std::string stream_start(const Usage& usage) override {
    usage_at_start_ = usage;
    return {};
  }

  std::string stream_ping() override { return start_once(usage_at_start_) + to_typed_event("ping", Json::object()); }

  std::string stream_progress(const Json& fields, const Usage& /*usage*/) override {
    return start_once(usage_at_start_) + to_typed_event("ping", fields);
  }

  std::string stream_delta(size_t /*job*/, const ReplyDelta& delta, const Usage& usage) override {
    std::string events = start_once(usage);
    for (const BlockStep& step : blocks_.push(delta.events, delta.ending.has_value())) events += step_events(step);
    if (delta.ending) {
      Json fields = {{"delta", stop_fields(*delta.ending)}};
      fields.update(closing_fields(usage));
      events += to_typed_event("message_delta", fields);
    }
    return events;
  }

  std::string stream_end(const Usage& /*usage*/) override { return to_typed_event("message_stop", Json::object()); }

  std::string stream_error(const ApiError& error) override { return to_typed_event("error", error_fields(error)); }

 private:
  Json empty_message(const Usage& usage) const {
    Json message = {{"id", id_},
                    {"type", "message"},
                    {"role", "assistant"},
                    {"model", model_},
                    {"content", Json::array()},
                    {"stop_reason", nullptr},
                    {"stop_sequence", nullptr},
                    {"usage", message_usage(usage)}};
    if (!options_.unavailable_tools.empty()) message["unavailable_tools"] = options_.unavailable_tools;
    return message;
  }

  Json closing_fields(const Usage& usage) const {
    Json fields = {{"usage", message_usage(usage)}};
    if (summary_) {
      Json& iterations = fields["usage"]["iterations"];
      iterations.push_back(with_type("compaction", message_usage(summary_usage_)));
      if (usage.prompt_tokens > 0) {
        iterations.emplace_back(with_type("message", message_usage(usage)))["model"] = model_;
      }
    }
    if (!options_.edits) return fields;
    Json& edits = fields["context_management"]["applied_edits"] = Json::array();
    for (const AppliedEdit& edit : *options_.edits)
      edits.push_back({{"type", edit.type}, {edit.counted, edit.count}, {"cleared_input_tokens", edit.tokens}});
    return fields;
  }

  std::string start_once(const Usage& usage) {
    if (std::exchange(started_, true)) return {};
    const Usage input{.prompt_tokens = usage.prompt_tokens, .cached_tokens = usage.cached_tokens};
    return to_typed_event("message_start", {{"message", empty_message(input)}});
  }

  // A stream cannot take back the start of a call, so a reply that ends inside one always says that it was cut off.
  Json stop_fields(const Ending& ending) const {
    std::string_view reason = ending.called_tools ? "tool_use" : "end_turn";
    if (ending.stop_string && !ending.called_tools) reason = "stop_sequence";
    if (ending.out_of_tokens || blocks_.in_call()) reason = "max_tokens";
    if (ending.out_of_window) reason = "model_context_window_exceeded";
    if (ending.compacted) reason = "compaction";
    return {{"stop_reason", reason}, {"stop_sequence", reason == "stop_sequence" ? Json(*ending.stop_string) : Json()}};
  }

  bool omits_thinking() const { return options_.display == ThinkingDisplay::kOmitted; }
  std::string_view shown(const std::string& reasoning) const {
    return omits_thinking() ? std::string_view() : reasoning;
  }

  // Never empty, since clients drop a thinking block that has none.
  std::string signature(const ReplyBlock& block) const { return carry_text(omits_thinking() ? block.text : ""); }

  // As JSON text, so that a call's numbers stay as the model spelled them.
  std::string whole_block(const ReplyBlock& block) const {
    Json json = empty_block(block, options_.tools);
    if (block.kind == BlockKind::kReasoning)
      json.update({{"thinking", shown(block.text)}, {"signature", signature(block)}});
    if (block.kind == BlockKind::kText) json["text"] = block.text;
    json.erase("input");
    std::string text = to_text(json);
    if (block.kind == BlockKind::kCall) append_member(text, "input", block.text);
    return text;
  }

  std::string step_events(const BlockStep& step) const {
    const ReplyBlock& block = blocks_[step.index];
    const size_t index = step.index + (summary_ ? 1 : 0);
    if (step.kind == BlockStep::Kind::kOpen) {
      return to_typed_event("content_block_start",
                            {{"index", index}, {"content_block", empty_block(block, options_.tools)}});
    }
    if (step.kind == BlockStep::Kind::kClose) {
      std::string stop = to_typed_event("content_block_stop", {{"index", index}});
      if (block.kind != BlockKind::kReasoning) return stop;
      return delta_event(index, "signature_delta", "signature", signature(block)) + stop;
    }
    if (block.kind == BlockKind::kText) return delta_event(index, "text_delta", "text", step.text);
    if (block.kind == BlockKind::kCall) return delta_event(index, "input_json_delta", "partial_json", step.text);
    // Omitted thinking still sends its deltas, empty, so that the client sees progress.
    return delta_event(index, "thinking_delta", "thinking", shown(step.text));
  }

  std::string model_;
  MessageOptions options_;
  std::optional<std::string> summary_;
  Usage summary_usage_;
  std::string id_ = random_id("msg_");
  ReplyBlocks blocks_;
  Usage usage_at_start_;
  bool started_ = false;
};

}  // namespace

std::unique_ptr<ReplyFormat> anthropic_format(std::string model, MessageOptions options) {
  return std::make_unique<AnthropicFormat>(std::move(model), std::move(options));
}

std::string anthropic_error(const ApiError& error) { return to_text(with_type("error", error_fields(error))); }

}  // namespace sluice::api
