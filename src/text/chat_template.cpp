// How a client's text stays text. Before the template is parsed, each turn or media marker in its source is tagged with
// a byte that UTF-8 never has, so no conversation can hold it. The tag follows the marker through any macro or filter,
// and is taken out of the result: a marker that had none was quoted, or pieced together from a client's strings.
// The engine's own record of which text came from input is lost in `tojson` and `split`, and for object keys.

#include "text/chat_template.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/bom.h"
#include "base/fail.h"
#include "text/jinja_template.h"
#include "text/json.h"
#include "text/markers.h"
#include "text/utf8.h"

namespace sluice {
namespace {

constexpr char kTag = '\xFF';
// More such bytes are put into messages, to find their places in the result.
constexpr char kDisguised = '\xFE';  // starts a system message that is passed off as a user's
constexpr char kCut = '\xFD';        // ends a message that is to be continued
constexpr char kMedium = '\xFC';     // is on each side of the number of an image or a video

using Media = std::vector<std::shared_ptr<const MediaSource>>;

std::string tag_markers(std::string_view text) {
  std::string tagged;
  for (; !text.empty(); text.remove_prefix(1)) {
    if (std::ranges::any_of(marker::kControl, [&](std::string_view marker) { return text.starts_with(marker); })) {
      tagged += kTag;
    }
    tagged += text.front();
  }
  return tagged;
}

// The prompt up to an image or a video, or to its end.
struct Passage {
  std::string text;
  std::vector<size_t> markers;  // the offsets of those that the template wrote, ascending
  std::shared_ptr<const MediaSource> medium;
};

Passage remove_tags(std::string_view tagged) {
  Passage passage;
  passage.text.reserve(tagged.size());
  for (size_t tag = tagged.find(kTag); tag != std::string_view::npos; tag = tagged.find(kTag)) {
    passage.text += tagged.substr(0, tag);
    passage.markers.push_back(passage.text.size());
    tagged.remove_prefix(tag + 1);
  }
  passage.text += tagged;
  return passage;
}

std::vector<Passage> split_at_media(std::string_view tagged, const Media& media) {
  std::vector<Passage> passages;
  for (size_t start = tagged.find(kMedium); start != std::string_view::npos; start = tagged.find(kMedium)) {
    passages.push_back(remove_tags(tagged.substr(0, start)));
    tagged.remove_prefix(start + 1);
    size_t number = media.size();
    tagged.remove_prefix(std::from_chars(tagged.data(), tagged.data() + tagged.size(), number).ptr - tagged.data());
    if (number >= media.size() || !tagged.starts_with(kMedium)) fail("it cuts through an image or a video");
    tagged.remove_prefix(1);
    passages.back().medium = media[number];
  }
  passages.push_back(remove_tags(tagged));
  return passages;
}

std::vector<TokenId> encode_passage(const Passage& passage, const Tokenizer& tokenizer) {
  return tokenizer.encode(passage.text, [&](TokenId id, size_t offset) {
    const std::string_view token = tokenizer.bytes(id);
    const auto next = std::ranges::lower_bound(passage.markers, offset);
    // A client's text that ends in most of a token must not be completed by the start of the template's marker.
    if (next != passage.markers.end() && *next < offset + token.size()) return *next == offset;
    return std::ranges::find(marker::kControl, token) == marker::kControl.end();
  });
}

std::string readable(const Error& error) { return repair_utf8(remove_tags(error.what()).text); }

std::string_view checked_text(std::string_view text, const std::string& field) {
  if (const auto offset = find_invalid_utf8(text)) {
    throw InvalidInput(field, fmt::format("not UTF-8 at byte {}", *offset));
  }
  return text;
}

Json parse_object(std::string_view text, const std::string& field) {
  Json object = parse_json(text, field);
  if (!object.is_object()) throw InvalidInput(field, fmt::format("must be a JSON object, not {}", object.type_name()));
  return object;
}

const char* role_name(Role role) {
  switch (role) {
    case Role::kRoot:
      return "root";
    case Role::kSystem:
      return "system";
    case Role::kDeveloper:
      return "developer";
    case Role::kUser:
      return "user";
    case Role::kAssistant:
      return "assistant";
    case Role::kTool:
      return "tool";
  }
  return "";
}

Json to_json(const ToolCall& call, const std::string& field) {
  Json json;
  json["id"] = checked_text(call.id, field + ".id");
  json["type"] = "function";
  json["function"]["name"] = checked_text(call.name, field + ".function.name");
  json["function"]["arguments"] = parse_object(call.arguments_json, field + ".function.arguments");
  return json;
}

// Always a string, which every template takes. MiniMax's print a list of parts as just this, with a placeholder for
// each number.
std::string content_of(const Message& message, const std::string& field, Media& media) {
  checked_text(message.text(), field);
  std::string content;
  for (const ContentPart& part : message.content) {
    content += part.media ? kMedium + std::to_string(media.size()) + kMedium : part.text;
    if (part.media) media.push_back(part.media);
  }
  return content;
}

// The shape that templates expect: a message of OpenAI's chat API, with the arguments of its calls parsed.
Json to_json(const Message& message, const std::string& field, Media& media) {
  Json json = parse_object(message.extra_json, field);
  json["role"] = role_name(message.role);
  json["content"] = content_of(message, field + ".content", media);
  if (message.reasoning) json["reasoning_content"] = checked_text(*message.reasoning, field + ".reasoning_content");
  if (message.role == Role::kTool) json["tool_call_id"] = checked_text(message.tool_call_id, field + ".tool_call_id");

  Json calls;
  for (const ToolCall& call : message.tool_calls) {
    calls.push_back(to_json(call, fmt::format("{}.tool_calls[{}]", field, calls.size())));
  }
  if (!calls.empty()) json["tool_calls"] = std::move(calls);
  return json;
}

Json to_variables(const Conversation& conversation, const Json& defaults, Media& media) {
  Json messages = Json::array();
  for (const Message& message : conversation.messages) {
    messages.push_back(to_json(message, fmt::format("messages[{}]", messages.size()), media));
  }
  Json tools;  // none, not an empty list, as in transformers
  for (const Tool& tool : conversation.tools) {
    if (tool.deferred) continue;
    Json json = {{"type", "function"}};
    json["function"] = parse_object(tool.function_json, fmt::format("tools[{}].function", tools.size()));
    tools.push_back(std::move(json));
  }

  Json variables = parse_object(conversation.variables_json, "chat_template_kwargs");
  variables.insert(defaults.begin(), defaults.end());
  if (conversation.thinking) variables["thinking_mode"] = name_of(*conversation.thinking);
  if (conversation.effort) variables["reasoning_effort"] = checked_text(*conversation.effort, "reasoning_effort");
  variables["add_generation_prompt"] = conversation.add_generation_prompt && !conversation.continue_final_message;
  variables["tools"] = std::move(tools);
  variables["messages"] = std::move(messages);
  return variables;
}

// M3's template begins the reply with the mode's marker. M3.1's has no switch, so that is done for it.
std::string with_thinking_marker(std::string prompt, const Conversation& conversation) {
  const Thinking mode = conversation.thinking.value_or(Thinking::kAdaptive);
  if (!conversation.add_generation_prompt || mode == Thinking::kAdaptive) return prompt;
  const std::string_view start = mode == Thinking::kEnabled ? marker::kThinkOpen : marker::kThinkClose;
  if (!prompt.ends_with(start)) prompt += start;
  return prompt;
}

// M3's template keeps only a leading system message, though agents send more. M3.1's gives each a developer turn.
bool shows_late_instructions(const JinjaTemplate& jinja, const Json& defaults) {
  const std::string late = "A late instruction.";
  const Conversation probe{.messages = {{.content = {{"Hi"}}}, {.role = Role::kSystem, .content = {{late}}}}};
  try {
    Media none;
    return jinja.render(to_variables(probe, defaults, none)).find(late) != std::string::npos;
  } catch (const Error&) {
    return false;
  }
}

void disguise_late_instructions(Json& messages) {
  const size_t first_late = !messages.empty() && messages[0]["role"] == "root" ? 2 : 1;
  for (size_t index = first_late; index < messages.size(); ++index) {
    Json& message = messages[index];
    auto& content = message["content"].get_ref<std::string&>();
    if (content.empty() || (message["role"] != "system" && message["role"] != "developer")) continue;
    message["role"] = "user";
    content.insert(0, 1, kDisguised);
  }
}

// Under a template whose turns are not MiniMax's, they stay the user's.
std::string without_disguises(std::string_view text) {
  const std::string user = tag_markers(marker::kStartOfTurn) + "user\n";
  const std::string developer = tag_markers(marker::kStartOfTurn) + "developer\n";
  std::string plain;
  for (size_t at = text.find(kDisguised); at != std::string_view::npos; at = text.find(kDisguised)) {
    plain += text.substr(0, at);
    if (plain.ends_with(user)) plain.replace(plain.size() - user.size(), user.size(), developer);
    text.remove_prefix(at + 1);
  }
  return plain.append(text);
}

void mark_cut(Json& messages) {
  if (messages.empty() || messages.back()["role"] != "assistant" || messages.back().contains("tool_calls")) {
    throw InvalidInput("messages", "only an assistant's message without tool calls can be continued");
  }
  Json& last = messages.back();
  const bool in_reasoning = last["content"] == Json("") && !last.value("reasoning_content", "").empty();
  last[in_reasoning ? "reasoning_content" : "content"].get_ref<std::string&>() += kCut;
}

std::string up_to_cut(std::string text) {
  const size_t cut = text.find(kCut);
  if (cut == std::string::npos) fail("it leaves out the message that is to be continued");
  text.resize(cut);
  return text;
}

Json parse_config(std::string_view text) {
  try {
    return text.empty() ? Json::object() : parse_object(text, "");
  } catch (const InvalidInput& error) {
    fail("tokenizer_config.json: {}", error.what());
  }
}

// `chat_template` is the source, or a list of named ones.
std::string source_in(const Json& config) {
  Json source = config.value("chat_template", Json());
  if (source.is_array()) {
    const auto found = std::find_if(source.begin(), source.end(), [](const Json& entry) {
      return entry.is_object() && entry.value("name", Json()) == "default";
    });
    source = found == source.end() ? Json() : found->value("template", Json());
  }
  if (!source.is_string()) fail("there is no chat template in chat_template.jinja or tokenizer_config.json");
  return source.get<std::string>();
}

Json default_variables(const Json& config) {
  Json variables = {{"documents", nullptr}};
  for (const char* name :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    Json token = config.value(name, Json());
    if (token.is_object()) token = token.value("content", Json());
    if (token.is_string()) variables[name] = tag_markers(token.get<std::string>());
  }
  return variables;
}

// transformers would put a byte order mark in front of every prompt, which nobody who saved one means.
JinjaTemplate parse_template(std::string_view source) {
  if (const auto offset = find_invalid_utf8(source)) fail("the chat template is not UTF-8 at byte {}", *offset);
  try {
    return JinjaTemplate(tag_markers(without_bom(source)));
  } catch (const Error& error) {
    fail("the chat template does not parse: {}", readable(error));
  }
}

}  // namespace

struct ChatTemplate::Impl {
  Impl(std::string_view source, const Json& config)
      : jinja(source.empty() ? parse_template(source_in(config)) : parse_template(source)),
        defaults(default_variables(config)),
        needs_disguises(!shows_late_instructions(jinja, defaults)) {}

  std::vector<Passage> render(const Conversation& conversation) const {
    Media media;
    Json variables = to_variables(conversation, defaults, media);
    if (needs_disguises) disguise_late_instructions(variables["messages"]);
    if (conversation.continue_final_message) mark_cut(variables["messages"]);
    try {
      std::string text = without_disguises(jinja.render(variables));
      return split_at_media(conversation.continue_final_message ? up_to_cut(std::move(text))
                                                                : with_thinking_marker(std::move(text), conversation),
                            media);
    } catch (const Error& error) {
      throw InvalidInput("messages", fmt::format("the chat template cannot render this: {}", readable(error)));
    }
  }

  JinjaTemplate jinja;
  Json defaults;
  bool needs_disguises;
};

ChatTemplate::ChatTemplate(std::string_view source, std::string_view tokenizer_config_json)
    : impl_(std::make_unique<Impl>(source, parse_config(tokenizer_config_json))) {}

ChatTemplate::ChatTemplate(ChatTemplate&&) noexcept = default;
ChatTemplate& ChatTemplate::operator=(ChatTemplate&&) noexcept = default;
ChatTemplate::~ChatTemplate() = default;

std::string ChatTemplate::render(const Conversation& conversation) const {
  std::string text;
  for (const Passage& passage : impl_->render(conversation)) {
    text += passage.text;
    if (passage.medium) text += passage.medium->view.kind == MediaKind::kImage ? marker::kImage : marker::kVideo;
  }
  return text;
}

ChatPrompt ChatTemplate::encode(const Conversation& conversation, const Tokenizer& tokenizer) const {
  ChatPrompt prompt;
  for (const Passage& passage : impl_->render(conversation)) {
    const std::vector<TokenId> tokens = encode_passage(passage, tokenizer);
    prompt.tokens.insert(prompt.tokens.end(), tokens.begin(), tokens.end());
    if (passage.medium) prompt.media.push_back({prompt.tokens.size(), passage.medium});
  }
  return prompt;
}

}  // namespace sluice
