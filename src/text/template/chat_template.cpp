// How a client's text stays text. Each added token in the template's source is tagged with a byte that UTF-8 never has,
// so no conversation can hold it. The tag follows the token through any macro or filter, and is taken out of the
// result: a token that had none was quoted, or pieced together from a client's strings. Nor does a quoted token match a
// tagged one, so a template that splits a message at </mm:think> leaves it whole.
// The engine's own record of which text came from input is lost in `tojson` and `split`, and for object keys.

#include "text/template/chat_template.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/fail.h"
#include "base/strings.h"
#include "platform/machine.h"
#include "text/json/json.h"
#include "text/markers.h"
#include "text/template/jinja_template.h"
#include "text/utf8.h"

namespace sluice::text {
namespace {

constexpr char kTag = '\xFF';
// More bytes that UTF-8 never has are put into messages, to find their places in the result.
constexpr char kDisguised = '\xFE';  // starts a system message that is passed off as a user's
constexpr char kCut = '\xFD';        // ends a message that is to be continued
constexpr char kMedium = '\xFC';     // is on each side of the number of an image or a video

using Media = std::vector<std::shared_ptr<const media::MediaSource>>;

std::string tagged(std::string_view marker) { return kTag + std::string(marker); }

std::string tag_added_tokens(std::string_view text, const Tokenizer& tokenizer) {
  std::string out;
  size_t done = 0;
  tokenizer.encode(text, [&](TokenId /*id*/, size_t offset) {
    out.append(text.substr(done, offset - done)) += kTag;
    done = offset;
    return true;
  });
  return out.append(text.substr(done));
}

// The prompt up to an image or a video, or to its end.
struct Passage {
  std::string text;
  std::vector<size_t> markers;  // the offsets of those that the template wrote, ascending
  std::shared_ptr<const media::MediaSource> medium;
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

bool is_marker(std::string_view token) {
  return std::ranges::count(marker::kControl, token) > 0 || token == marker::kThinkOpen ||
         token == marker::kThinkClose || token == marker::kNamespace;
}

void encode_passage(const Passage& passage, const Tokenizer& tokenizer, std::vector<TokenId>& out) {
  size_t call_tag = std::string::npos;  // the offset after the last namespace marker
  const auto accept = [&](TokenId id, size_t offset) {
    const std::string_view token = tokenizer.bytes(id);
    if (!std::ranges::binary_search(passage.markers, offset)) return offset == call_tag && !is_marker(token);
    if (token == marker::kNamespace) call_tag = offset + token.size();
    return true;
  };
  tokenizer.encode_into(passage.text, accept, out);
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
  constexpr std::array kNames = {"root", "system", "developer", "user", "assistant", "tool"};  // in Role's order
  return kNames.at(static_cast<size_t>(role));
}

Json to_json(const ToolCall& call, const std::string& field) {
  Json json;
  json["id"] = checked_text(call.id, field + ".id");
  json["type"] = "function";
  json["function"]["name"] = checked_text(call.name, field + ".function.name");
  json["function"]["arguments"] = parse_object(call.arguments_json, field + ".function.arguments");
  return json;
}

// Always a string, which every template takes. MiniMax's templates print a list of parts as this same string, with a
// placeholder where this has a medium's number.
std::string content_of(const Message& message, const std::string& field, size_t next_medium) {
  checked_text(message.text(), field);
  std::string content;
  for (const ContentPart& part : message.content) {
    content += part.media ? kMedium + std::to_string(next_medium++) + kMedium : part.text;
  }
  return content;
}

// The shape that templates expect: a message of OpenAI's chat API, with the arguments of its calls parsed.
Json to_json(const Message& message, const std::string& field, size_t first_medium) {
  if (message.tool_calls.size() > kMaxTemplateValues) {
    throw InvalidInput(field, fmt::format("{} has over {} tool calls", field, kMaxTemplateValues));
  }
  Json json = parse_object(message.extra_json, field);
  json["role"] = role_name(message.role);
  json["content"] = content_of(message, field + ".content", first_medium);
  if (message.reasoning) json["reasoning_content"] = checked_text(*message.reasoning, field + ".reasoning_content");
  if (message.role == Role::kTool) json["tool_call_id"] = checked_text(message.tool_call_id, field + ".tool_call_id");

  Json calls;
  for (const ToolCall& call : message.tool_calls) {
    calls.push_back(to_json(call, fmt::format("{}.tool_calls[{}]", field, calls.size())));
  }
  if (!calls.empty()) json["tool_calls"] = std::move(calls);
  return json;
}

Json to_json(const Tool& tool, const std::string& field) {
  Json json = {{"type", "function"}};
  json["function"] = parse_object(tool.function_json, field + ".function");
  return json;
}

// All but the messages and the tools.
Json to_variables(const Conversation& conversation, const Json& defaults) {
  Json variables = parse_object(conversation.variables_json, "chat_template_kwargs");
  variables.insert(defaults.begin(), defaults.end());
  if (conversation.thinking) variables["thinking_mode"] = name_of(*conversation.thinking);
  if (conversation.effort) variables["reasoning_effort"] = checked_text(*conversation.effort, "reasoning_effort");
  variables["add_generation_prompt"] = conversation.add_generation_prompt && !conversation.continue_final_message;
  variables["tools"] = nullptr;  // where there are none it is not an empty list, as in transformers
  return variables;
}

// Parsing and rendering each free many small blocks, in which the next step's large arrays do not fit.
void return_memory_if_long(const Conversation& conversation) {
  constexpr size_t kManyEntries = 4096;
  if (conversation.messages.size() + conversation.tools.size() >= kManyEntries) platform::return_freed_memory();
}

// M3's template begins the reply with the mode's marker. M3.1's has no switch, so that is done for it.
std::string with_thinking_marker(std::string prompt, const Conversation& conversation) {
  const Thinking mode = conversation.thinking.value_or(Thinking::kAdaptive);
  if (!conversation.add_generation_prompt || mode == Thinking::kAdaptive) return prompt;
  const std::string_view start = mode == Thinking::kEnabled ? marker::kThinkOpen : marker::kThinkClose;
  if (!prompt.ends_with(tagged(start))) prompt += tagged(start);
  return prompt;
}

// M3's template keeps only a leading system message, though agents send more. M3.1's gives each a developer turn.
void disguise_if_instruction(Json& message) {
  auto& content = message["content"].get_ref<std::string&>();
  if (content.empty() || (message["role"] != "system" && message["role"] != "developer")) return;
  content.insert(0, 1, kDisguised);
  message["role"] = "user";
}

// Disguised messages become developer turns. Under a template whose turns are not MiniMax's, they stay the user's.
std::string without_disguises(std::string_view text) {
  const std::string user = tagged(marker::kStartOfTurn) + "user\n";
  const std::string developer = tagged(marker::kStartOfTurn) + "developer\n";
  std::string plain;
  for (size_t at = text.find(kDisguised); at != std::string_view::npos; at = text.find(kDisguised)) {
    plain += text.substr(0, at);
    if (plain.ends_with(user)) plain.replace(plain.size() - user.size(), user.size(), developer);
    text.remove_prefix(at + 1);
  }
  return plain.append(text);
}

void check_continued(const std::vector<Message>& messages) {
  if (messages.empty() || messages.back().role != Role::kAssistant || !messages.back().tool_calls.empty()) {
    throw InvalidInput("messages", "only an assistant's message without tool calls can be continued");
  }
}

void mark_cut(Json& last) {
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

// What a file gives as `chat_template`: the source, or several with names.
Json templates_in(std::string_view file) {
  const std::string_view start = without_leading_space(file);
  for (const std::string_view page : {"<!DOCTYPE", "<!doctype", "<html"}) {
    if (start.starts_with(page)) fail("it is a web page, not a chat template: download the raw file");
  }
  if (start.starts_with("```")) fail("it begins with a Markdown code fence: remove the fences");
  // JSON with a fault must not pass for Jinja, which would print its braces and quotes in every prompt.
  const bool has_key = file.find("chat_template") < std::min({file.find("{%"), file.find("{{"), file.find("{#")});
  const bool is_object = start.starts_with('{') && without_leading_space(start.substr(1)).starts_with('"');
  if (!has_key && !is_object && !Json::accept(file)) return file;
  const Json json = parse_json(file, "");
  return json.is_object() ? json.value("chat_template", Json()) : json;
}

std::optional<std::string> template_named(const Json& templates, const std::string& name) {
  Json source;
  if (templates.is_string() && name == "default") source = templates;
  if (templates.is_object()) source = templates.value(name, Json());
  for (const Json& entry : templates) {
    if (entry.is_object() && entry.value("name", Json()) == Json(name)) source = entry.value("template", Json());
  }
  return source.is_string() ? std::optional(source.get<std::string>()) : std::nullopt;
}

Json special_tokens_in(const Json& config) {
  Json tokens = Json::object();
  for (const char* name :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    Json token = config.value(name, Json());
    if (token.is_object()) token = token.value("content", Json());
    if (token.is_string()) tokens[name] = token;
  }
  return tokens;
}

Json default_variables(const Json& config, const Tokenizer& tokenizer) {
  Json variables = {{"documents", nullptr}};
  const Json tokens = special_tokens_in(config);
  for (const auto& token : tokens.items()) {
    variables[token.key()] = tag_added_tokens(token.value().get<std::string>(), tokenizer);
  }
  return variables;
}

// A conversation for trying a template, in which each message has a text of its own. Tool results answer calls.
Conversation trial_of(const std::vector<Role>& roles) {
  Conversation trial;
  size_t caller = 0;
  for (const Role role : roles) {
    const std::string id = fmt::format("call{:05}", trial.messages.size());
    if (role == Role::kAssistant) caller = trial.messages.size();
    if (role == Role::kTool) {
      trial.messages[caller].tool_calls.push_back({id, "called_tool", R"({"key": "its argument"})"});
      trial.tools = {{R"({"name": "offered_tool", "description": "A tool.", "parameters": {"type": "object",
          "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}})"}};
    }
    trial.messages.push_back({.role = role, .content = {{"text of " + id}}, .tool_call_id = id});
    if (role == Role::kAssistant) trial.messages.back().reasoning = "";
  }
  return trial;
}

}  // namespace

class ChatTemplate::Impl {
 public:
  Impl(std::string_view source, const Json& config, const Tokenizer& tokenizer) try
      : jinja_(source, [&](std::string_view text) { return tag_added_tokens(text, tokenizer); }),
        defaults_(default_variables(config, tokenizer)) {
    learn_roles();
    run_trials(tokenizer);
    learn_tools();
  } catch (const Error& error) {
    fail("the chat template cannot be used: {}", readable(error));
  }

  std::vector<Passage> render(const Conversation& conversation) const {
    const std::vector<Message>& messages = conversation.messages;
    Media media;
    std::vector<size_t> first_media;
    for (const Message& message : messages) {
      first_media.push_back(media.size());
      for (const ContentPart& part : message.content) {
        if (part.media) media.push_back(part.media);
      }
    }
    std::vector<const Tool*> tools;
    for (const Tool& tool : conversation.tools) {
      if (!tool.deferred) tools.push_back(&tool);
    }
    refuse_unseen_tools(messages, !tools.empty());
    if (conversation.continue_final_message) check_continued(messages);

    const auto message_at = [&](size_t index) { return message_json(conversation, index, first_media[index]); };
    const auto tool_at = [&](size_t index) { return to_json(*tools[index], fmt::format("tools[{}]", index)); };
    std::vector<LazyList> lists = {{"messages", messages.size(), message_at}};
    if (!tools.empty()) lists.push_back({"tools", tools.size(), tool_at});
    try {
      return_memory_if_long(conversation);
      std::string text = jinja_.render(to_variables(conversation, defaults_), lists);
      return_memory_if_long(conversation);
      text = without_disguises(text);
      return split_at_media(conversation.continue_final_message ? up_to_cut(std::move(text))
                                                                : with_thinking_marker(std::move(text), conversation),
                            media);
    } catch (const InvalidInput&) {
      throw;
    } catch (const Error& error) {
      throw InvalidInput("messages", fmt::format("the chat template cannot render this: {}", readable(error)));
    }
  }

 private:
  using enum Role;

  Role shown_role(Role role) const { return std::ranges::count(unknown_roles_, role) > 0 ? kSystem : role; }

  Json message_json(const Conversation& conversation, size_t index, size_t first_medium) const {
    const std::vector<Message>& messages = conversation.messages;
    Json json = to_json(messages[index], fmt::format("messages[{}]", index), first_medium);
    json["role"] = role_name(shown_role(messages[index].role));
    const size_t first_late = shown_role(messages.front().role) == kRoot ? 2 : 1;
    if (needs_disguises_ && index >= first_late) disguise_if_instruction(json);
    if (conversation.continue_final_message && index + 1 == messages.size()) mark_cut(json);
    return json;
  }

  // Nothing if the template refuses the conversation, as it may: a client is then told why.
  std::optional<Passage> attempt(const Conversation& trial) const {
    try {
      return render(trial).front();
    } catch (const InvalidInput&) {
      return std::nullopt;
    }
  }

  bool shows(const std::vector<Role>& roles, size_t index) const {
    const Conversation trial = trial_of(roles);
    const std::optional<Passage> prompt = attempt(trial);
    return prompt && prompt->text.find(trial.messages[index].text()) != std::string::npos;
  }

  void learn_roles() {
    for (const Role role : {kRoot, kDeveloper}) {
      if (!shows({role, kUser}, 0)) unknown_roles_.push_back(role);
    }
    needs_disguises_ = !shows({kUser, kSystem}, 1);
  }

  void learn_tools() {
    if (const std::optional<Passage> prompt = attempt(trial_of({kUser, kAssistant, kTool}))) {
      shows_tools_ = prompt->text.find("offered_tool") != std::string::npos;
      shows_calls_ = prompt->text.find("called_tool") != std::string::npos;
    }
  }

  void run_trials(const Tokenizer& tokenizer) const {
    render(trial_of({kUser}));
    std::vector<Role> long_chat = {kSystem, kUser};
    while (long_chat.size() < 40) long_chat.insert(long_chat.end(), {kAssistant, kUser});
    for (const std::vector<Role>& roles : {{kUser},
                                           {kUser, kAssistant, kUser},
                                           long_chat,
                                           {kRoot, kDeveloper, kUser},
                                           {kSystem, kSystem, kUser, kAssistant, kDeveloper, kUser},
                                           {kUser, kAssistant, kTool, kTool, kAssistant, kUser}}) {
      const Conversation trial = trial_of(roles);
      const std::optional<Passage> prompt = attempt(trial);
      if (!prompt) continue;
      for (const Message& message : trial.messages) {
        if (prompt->text.find(message.text()) != std::string::npos) continue;
        fail("in a trial, its prompt left out message {} of {}, whose role was {}",
             &message - trial.messages.data() + 1, roles.size(), role_name(message.role));
      }
      std::vector<TokenId> tokens;
      encode_passage(*prompt, tokenizer, tokens);
      if (tokens != tokenizer.encode(prompt->text)) {
        fail("it puts a special token together from pieces; write each one out whole");
      }
    }
  }

  void refuse_unseen_tools(const std::vector<Message>& messages, bool has_tools) const {
    if (!shows_tools_ && has_tools) {
      throw InvalidInput("tools", "the server's chat template does not show tools to the model");
    }
    for (const Message& message : messages) {
      if (shows_calls_ || message.tool_calls.empty()) continue;
      throw InvalidInput("messages", "the server's chat template does not show earlier tool calls to the model");
    }
  }

  JinjaTemplate jinja_;
  Json defaults_;
  std::vector<Role> unknown_roles_;  // those that it is given as "system", since it would drop or refuse them
  bool needs_disguises_ = false;
  bool shows_tools_ = true;
  bool shows_calls_ = true;
};

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer, std::string_view source,
                           std::string_view tokenizer_config_json) {
  const Json config = parse_config(tokenizer_config_json);
  const Json templates = source.empty() ? config.value("chat_template", Json()) : templates_in(source);
  const std::optional<std::string> usual = template_named(templates, "default");
  if (!usual && source.empty() && templates.is_null()) {
    fail("there is no chat template in chat_template.jinja, chat_template.json or tokenizer_config.json");
  }
  if (!usual) fail("the JSON has no \"chat_template\" that is a string, or a list with one named \"default\"");
  default_ = std::make_unique<Impl>(*usual, config, tokenizer);
  if (const auto other = template_named(templates, "tool_use"))
    tool_use_ = std::make_unique<Impl>(*other, config, tokenizer);
  Json description = special_tokens_in(config);
  description["chat_template"] = *usual;
  description_ = description.dump();
}

ChatTemplate::ChatTemplate(ChatTemplate&&) noexcept = default;
ChatTemplate& ChatTemplate::operator=(ChatTemplate&&) noexcept = default;
ChatTemplate::~ChatTemplate() = default;

const ChatTemplate::Impl& ChatTemplate::template_for(const Conversation& conversation) const {
  return tool_use_ && !conversation.tools.empty() ? *tool_use_ : *default_;
}

std::string ChatTemplate::render(const Conversation& conversation) const {
  std::string text;
  for (const Passage& passage : template_for(conversation).render(conversation)) {
    text += passage.text;
    if (passage.medium) text += passage.medium->view.kind == media::MediaKind::kVideo ? marker::kVideo : marker::kImage;
  }
  return text;
}

ChatPrompt ChatTemplate::encode(const Conversation& conversation, const Tokenizer& tokenizer) const {
  const std::vector<Passage> passages = template_for(conversation).render(conversation);
  size_t bytes = 0;
  for (const Passage& passage : passages) bytes += passage.text.size();
  ChatPrompt prompt;
  prompt.tokens.reserve(bytes);
  for (const Passage& passage : passages) {
    encode_passage(passage, tokenizer, prompt.tokens);
    if (passage.medium) prompt.media.push_back({prompt.tokens.size(), passage.medium});
  }
  return prompt;
}

}  // namespace sluice::text
