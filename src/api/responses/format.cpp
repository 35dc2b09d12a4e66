#include "api/responses/format.h"

#include <ctime>
#include <string_view>
#include <utility>

#include "api/generation/compaction.h"
#include "api/generation/reply_blocks.h"
#include "api/responses/built_in_tools.h"
#include "api/responses/compaction.h"
#include "api/wire.h"

namespace sluice::api {
namespace {

using BlockKind = ReplyBlock::Kind;

Json response_usage(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens},
          {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}}},
          {"output_tokens", usage.completion_tokens},
          {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
          {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
}

// Reasoning and text each have one part, and events that are named after its type.
std::string part_type(BlockKind kind) { return kind == BlockKind::kReasoning ? "reasoning_text" : "output_text"; }

Json part_json(BlockKind kind, std::string_view text) {
  Json part = {{"type", part_type(kind)}, {"text", text}};
  if (kind == BlockKind::kText) part.update({{"annotations", Json::array()}, {"logprobs", Json::array()}});
  return part;
}

Json summary_part(std::string_view text) { return {{"type", "summary_text"}, {"text", text}}; }

std::string item_id(const ReplyBlock& block) {
  if (block.kind == BlockKind::kCall) return "fc_" + block.id;
  return (block.kind == BlockKind::kReasoning ? "rs_" : "msg_") + block.id;
}

// Codex sends a request again after a failure, unless that is an overflow or an invalid_prompt.
std::string_view failure_code(const ApiError& error) {
  if (error.code() == "context_length_exceeded") return error.code();
  if (error.status() == 429) return "rate_limit_exceeded";
  return error.status() < 500 ? "invalid_prompt" : "server_error";
}

bool is_built_in(const ClientTool& tool) { return tool.type != "function" && tool.type != "custom"; }

class ResponsesFormat final : public ReplyFormat {
 public:
  explicit ResponsesFormat(ResponseOptions options) : options_(std::move(options)) {}

  std::string body(const std::vector<ReplyDelta>& replies, const Usage& usage) override {
    take(replies.front());
    if (options_.kind != ResponseKind::kCompactedItems) return with_settings(end_response(usage));
    std::string& output = options_.past.input_json;
    output.insert(output.size() - 1, (output == "[]" ? "" : ",") + to_text(compaction()));
    std::string text = to_text(
        {{"id", id_}, {"object", "response.compaction"}, {"created_at", created_}, {"usage", response_usage(usage)}});
    append_member(text, "output", output);
    return text;
  }

  // Without this, Codex adds its own estimate of earlier reasoning to `input_tokens`, and compacts too soon.
  std::string_view stream_headers() const override { return "X-Reasoning-Included: true\r\n"; }

  std::string stream_start(const Usage& /*usage*/) override {
    if (sequence_number_ > 0) return {};
    std::string events = response_event("response.created", response("in_progress"));
    return events += response_event("response.in_progress", response("in_progress"));
  }

  std::string add_summary(const std::string& summary, const Usage& /*usage*/) override {
    leading_items_.push_back(compaction_item({summary, /*replaces_turns=*/true}));
    return first_item_events(leading_items_.front());
  }

  // Codex's idle timer sees events, and not comments.
  std::string stream_ping() override { return event("keepalive", Json::object()); }
  std::string stream_progress(const Json& fields, const Usage& /*usage*/) override {
    return event("keepalive", fields);
  }

  std::string stream_delta(size_t /*job*/, const ReplyDelta& delta, const Usage& /*usage*/) override {
    std::string events;
    for (const BlockStep& step : take(delta)) {
      if (options_.kind != ResponseKind::kReply) break;
      if (step.kind == BlockStep::Kind::kOpen) events += item_event("response.output_item.added", step);
      events += blocks_[step.index].kind == BlockKind::kCall ? call_events(step) : part_events(step);
      if (is_summarized(blocks_[step.index])) events += summary_events(step);
      if (step.kind == BlockStep::Kind::kClose) events += item_event("response.output_item.done", step);
    }
    return events;
  }

  std::string stream_end(const Usage& usage) override {
    const Json ended = end_response(usage);
    std::string events = options_.kind == ResponseKind::kCompaction ? first_item_events(ended["output"][0]) : "";
    return events += response_event(cut_off_ ? "response.incomplete" : "response.completed", ended);
  }

  // OpenAI's libraries raise on the first of these events, and Codex acts on the second.
  std::string stream_error(const ApiError& error) override {
    Json fields = {{"code", failure_code(error)}, {"message", error.what()}, {"param", null_if_empty(error.param())}};
    Json failed = response("failed");
    failed["error"] = fields;
    fields.update(Json::parse(openai_error(error)));
    std::string events = event("error", fields);
    return events += response_event("response.failed", failed);
  }

 private:
  std::vector<BlockStep> take(const ReplyDelta& delta) {
    std::vector<BlockStep> steps = blocks_.push(delta.events, delta.ending.has_value());
    if (!delta.ending) return steps;
    cut_off_ = delta.ending->out_of_tokens || blocks_.in_call();
    const size_t count = blocks_.closed().size();
    if (cut_off_ && !blocks_.in_call() && count > 0 && blocks_[count - 1].kind != BlockKind::kCall)
      cut_item_ = count - 1;
    return steps;
  }

  // Without its settings.
  Json response(std::string_view status) const {
    Json output = leading_items_;
    if (options_.kind == ResponseKind::kReply) {
      for (size_t index = 0; index < blocks_.closed().size(); ++index) output.push_back(closed_item(index));
    }
    return {{"id", id_},        {"object", "response"},          {"created_at", created_}, {"status", status},
            {"error", nullptr}, {"incomplete_details", nullptr}, {"output", output},       {"usage", nullptr}};
  }

  // The settings stay text, since a tree of the tools would take many times the memory.
  std::string with_settings(const Json& response) const {
    std::string text = to_text(response);
    text.back() = ',';
    text.append(options_.settings_json, 1);
    return text;
  }

  std::string response_event(std::string_view type, const Json& response) {
    std::string data = to_text({{"type", type}, {"sequence_number", sequence_number_++}});
    append_member(data, "response", with_settings(response));
    return frame_typed_event(type, data);
  }

  Json compaction() const { return compaction_item({summary_in(blocks_.closed(), cut_off_)}); }

  // It is stored before the client hears of its end, since the next request may name it at once.
  Json end_response(const Usage& usage) {
    Json ended = response(cut_off_ ? "incomplete" : "completed");
    if (cut_off_) ended["incomplete_details"] = {{"reason", "max_output_tokens"}};
    ended["usage"] = response_usage(usage);
    if (options_.kind == ResponseKind::kCompaction) ended["output"].push_back(compaction());
    if (options_.store == nullptr) return ended;
    StoredResponse stored = std::move(options_.past);
    stored.id = id_;
    stored.json = with_settings(ended);
    for (const Json& item : ended["output"]) stored.output.push_back({item["id"].get<std::string>(), to_text(item)});
    options_.store->keep(options_.scope, std::move(stored));
    return ended;
  }

  // A tool that was not offered counts as a plain function.
  ClientTool tool_of(const ReplyBlock& call) const {
    const auto found = options_.tools.find(call.name);
    return found == options_.tools.end() ? ClientTool{.name = call.name} : found->second;
  }

  bool is_summarized(const ReplyBlock& block) const {
    return options_.summaries && block.kind == BlockKind::kReasoning;
  }

  Json open_item(const ReplyBlock& block) const {
    Json item = {{"id", item_id(block)}, {"status", "in_progress"}};
    if (block.kind == BlockKind::kReasoning) {
      item.update({{"type", "reasoning"}, {"summary", Json::array()}, {"content", Json::array()}});
    } else if (block.kind == BlockKind::kText) {
      item.update({{"type", "message"}, {"role", "assistant"}, {"content", Json::array()}});
    } else if (const ClientTool tool = tool_of(block); is_built_in(tool)) {
      item["call_id"] = "call_" + block.id;
      item.update(built_in_call(tool.type, std::nullopt));
    } else {
      const bool custom = tool.type == "custom";
      item.update({{"type", custom ? "custom_tool_call" : "function_call"},
                   {"call_id", "call_" + block.id},
                   {"name", tool.name},
                   {custom ? "input" : "arguments", ""}});
      if (!tool.space.empty()) item["namespace"] = tool.space;
    }
    return item;
  }

  Json closed_item(size_t index) const {
    const ReplyBlock& block = blocks_[index];
    Json item = open_item(block);
    item["status"] = index == cut_item_ ? "incomplete" : "completed";
    if (item.contains("content")) item["content"].push_back(part_json(block.kind, block.text));
    if (item.contains("arguments")) item["arguments"] = block.text;
    if (item.contains("input")) item["input"] = custom_input(block.text);
    if (block.kind == BlockKind::kCall && is_built_in(tool_of(block)))
      item.update(built_in_call(tool_of(block).type, block.text));
    if (is_summarized(block)) item["summary"].push_back(summary_part(block.text));
    if (block.kind == BlockKind::kReasoning && options_.encrypted_content) {
      item["encrypted_content"] = carry_text(block.text);
    }
    return item;
  }

  std::string event(std::string_view type, Json fields) {
    fields["sequence_number"] = sequence_number_++;
    return to_typed_event(type, fields);
  }

  std::string first_item_events(const Json& item) {
    std::string events = event("response.output_item.added", {{"output_index", 0}, {"item", item}});
    return events += event("response.output_item.done", {{"output_index", 0}, {"item", item}});
  }

  size_t output_index(const BlockStep& step) const { return leading_items_.size() + step.index; }

  std::string item_event(std::string_view type, const BlockStep& step) {
    const Json item = step.kind == BlockStep::Kind::kOpen ? open_item(blocks_[step.index]) : closed_item(step.index);
    return event(type, {{"output_index", output_index(step)}, {"item", item}});
  }

  // An event about something inside an item.
  std::string inner_event(std::string_view type, const BlockStep& step, std::string_view key, const Json& value) {
    const ReplyBlock& block = blocks_[step.index];
    Json fields = {{"item_id", item_id(block)}, {"output_index", output_index(step)}, {key, value}};
    if (block.kind != BlockKind::kCall)
      fields[type.starts_with("response.reasoning_summary") ? "summary_index" : "content_index"] = 0;
    if (type.starts_with("response.output_text.")) fields["logprobs"] = Json::array();
    return event(type, std::move(fields));
  }

  std::string part_events(const BlockStep& step) {
    const ReplyBlock& block = blocks_[step.index];
    if (step.kind == BlockStep::Kind::kOpen) {
      return inner_event("response.content_part.added", step, "part", part_json(block.kind, ""));
    }
    const std::string family = "response." + part_type(block.kind);
    if (step.kind == BlockStep::Kind::kExtend) return inner_event(family + ".delta", step, "delta", step.text);
    std::string events = inner_event(family + ".done", step, "text", block.text);
    return events += inner_event("response.content_part.done", step, "part", part_json(block.kind, block.text));
  }

  // The model writes no summary, so it is the reasoning itself.
  std::string summary_events(const BlockStep& step) {
    if (step.kind == BlockStep::Kind::kOpen)
      return inner_event("response.reasoning_summary_part.added", step, "part", summary_part(""));
    if (step.kind == BlockStep::Kind::kExtend)
      return inner_event("response.reasoning_summary_text.delta", step, "delta", step.text);
    const std::string& text = blocks_[step.index].text;
    std::string events = inner_event("response.reasoning_summary_text.done", step, "text", text);
    return events += inner_event("response.reasoning_summary_part.done", step, "part", summary_part(text));
  }

  std::string call_events(const BlockStep& step) {
    const ReplyBlock& block = blocks_[step.index];
    const ClientTool tool = tool_of(block);
    if (step.kind == BlockStep::Kind::kOpen || is_built_in(tool)) return {};
    const bool closes = step.kind == BlockStep::Kind::kClose;
    if (tool.type == "function") {
      return closes ? inner_event("response.function_call_arguments.done", step, "arguments", block.text)
                    : inner_event("response.function_call_arguments.delta", step, "delta", step.text);
    }
    // Which part of the arguments is a custom tool's input is known only once they are whole.
    if (!closes) return {};
    const std::string input = custom_input(block.text);
    std::string events = inner_event("response.custom_tool_call_input.delta", step, "delta", input);
    return events += inner_event("response.custom_tool_call_input.done", step, "input", input);
  }

  ResponseOptions options_;
  std::string id_ = random_id("resp_");
  int64_t created_ = std::time(nullptr);
  int64_t sequence_number_ = 0;
  Json leading_items_ = Json::array();  // the compaction, if one came before the reply
  ReplyBlocks blocks_;
  bool cut_off_ = false;            // by the budget, or inside a call
  std::optional<size_t> cut_item_;  // the reasoning or text item in which the tokens ran out
};

class FailedResponse final : public Answer {
 public:
  FailedResponse(std::shared_ptr<ReplyFormat> format, ApiError error)
      : format_(std::move(format)), error_(std::move(error)) {}

  bool streamed() const override { return true; }
  AnswerPart take() override { return fail(error_); }
  AnswerPart fail(const ApiError& error) override {
    const std::string start = format_->stream_start({});
    return {.bytes = start + format_->stream_error(error), .last = true};
  }
  std::string summary() const override { return "failed: " + error_summary(error_); }

 private:
  std::shared_ptr<ReplyFormat> format_;
  ApiError error_;
};

}  // namespace

std::unique_ptr<ReplyFormat> responses_format(ResponseOptions options) {
  return std::make_unique<ResponsesFormat>(std::move(options));
}

std::unique_ptr<Answer> failed_response(std::shared_ptr<ReplyFormat> format, const ApiError& error) {
  return std::make_unique<FailedResponse>(std::move(format), error);
}

}  // namespace sluice::api
