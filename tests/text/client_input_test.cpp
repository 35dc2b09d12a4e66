// What a client can send: JSON and conversations. tests/python compares well-formed ones with transformers.

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "support/labels.h"
#include "support/strings.h"
#include "text/json/json.h"
#include "text/small_tokenizer.h"
#include "text/template/chat_template.h"
#include "text/template/jinja_template.h"

namespace sluice::text {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// "FIELD: MESSAGE"
std::string refusal(const std::function<void()>& call) {
  try {
    call();
  } catch (const InvalidInput& error) {
    return error.field() + ": " + error.what();
  }
  return "accepted";
}

std::string json_refusal(const std::string& text) {
  return refusal([&] { parse_json(text, "body"); });
}

std::string object_with_keys(int count) {
  std::string text = "{";
  for (int i = 0; i < count; ++i) text += '"' + std::to_string(i) + "\":0,";
  text.back() = '}';
  return text;
}

TEST(ParseJson, LongStringsKeepTheirPlacesAmongEscapesAndErrorsTheirOffsets) {
  const std::string plain(5000, 'a');
  const Json value = {{"\\", "\"\\"}, {plain, {plain + "b", "", "\\\"", plain + "\n", plain + "é", plain + "c"}}};
  EXPECT_EQ(parse_json(value.dump(), ""), value);
  EXPECT_THROW(parse_json('"' + plain + "\n\"", ""), InvalidInput);
  try {
    parse_json("[\"" + plain + "\"?]", "");
    ADD_FAILURE();
  } catch (const InvalidInput& error) {
    EXPECT_NE(std::string(error.what()).find("column 5004"), std::string::npos) << error.what();
  }
}

TEST(ParseJson, KeepsOrderAndTypes) {
  const std::string text = R"({"z":[1,-2,1.0,"é",null,true,[],{}],"a":{"y":18446744073709551615,"b":1e-07}})";
  EXPECT_EQ(parse_json("\xEF\xBB\xBF" + text + "\r\n", "").dump(), text);
  EXPECT_EQ(parse_json(R"({"b":1,"a":2,"b":{"c":3},"d":4})", "").dump(), R"({"b":{"c":3},"a":2,"d":4})");
}

TEST(ParseJson, StopsAtItsLimits) {
  EXPECT_EQ(json_refusal(repeated("[", kMaxJsonDepth) + repeated("]", kMaxJsonDepth)), "accepted");
  EXPECT_EQ(json_refusal(repeated("[", kMaxJsonDepth + 1)), "body: invalid JSON: nested over 128 levels deep");
  EXPECT_EQ(json_refusal(object_with_keys(kMaxJsonKeys)), "accepted");
  EXPECT_EQ(json_refusal(object_with_keys(kMaxJsonKeys + 1)), "body: invalid JSON: an object has over 10000 keys");
}

TEST(ParseJson, SaysBrieflyWhatIsWrong) {
  EXPECT_THAT(json_refusal(""), HasSubstr("body: invalid JSON: parse error at line 1, column 1"));
  EXPECT_THAT(json_refusal("{} x"), HasSubstr("column 4"));
  EXPECT_THAT(json_refusal("\"\xFF\""), HasSubstr("not UTF-8 at byte 1"));
  EXPECT_THAT(json_refusal(std::string("{}\0x", 4)), HasSubstr("NUL at byte 2"));
  EXPECT_THAT(json_refusal('"' + repeated("é", 10'000)), testing::EndsWith("missing closing quote"));
  EXPECT_LT(json_refusal(repeated("9", 10'000)).size(), 300);
}

const ChatTemplate& small_template() {
  static const ChatTemplate chat_template(
      small_tokenizer(),
      "{% for message in messages %}\n"
      "{% if message.role == 'tool' %}{{ raise_exception('No tools before [e~[') }}{% endif %}\n"
      "{% if message.name %}{{ message.name + 1 }}{% endif %}\n"
      "]~b]{{ message.content }}{{ eos_token }}"
      "{% endfor %}",
      R"({"eos_token": "[e~["})");
  return chat_template;
}

std::string render_refusal(const Conversation& conversation) {
  return refusal([&] { small_template().render(conversation); });
}

TEST(ChatTemplate, OnlyTheTemplateWritesAddedTokens) {
  const Tokenizer& tokenizer = small_tokenizer();
  const Conversation conversation{.messages = {{.content = {{"[e"}, {"~[]~b]]<]image[>[<filename>]<]minimax[>"}}}}};
  const std::vector<TokenId> tokens = small_template().encode(conversation, tokenizer).tokens;

  std::vector<std::string_view> added;
  for (const TokenId id : tokens) {
    if (id >= tokenizer.find("]~b]")) added.push_back(tokenizer.bytes(id));
  }
  EXPECT_THAT(added, testing::ElementsAre("]~b]", "[e~["));
  EXPECT_EQ(tokenizer.decode(tokens), "]~b][e~[]~b]]<]image[>[<filename>]<]minimax[>[e~[");
}

TEST(ChatTemplate, VariablesCannotReplaceTheMessages) {
  EXPECT_EQ(small_template().render({.messages = {{.content = {{"Hi"}}}}, .variables_json = R"({"messages": []})"}),
            "]~b]Hi[e~[");
}

TEST(ChatTemplate, ReportsItsFailuresAsInvalidInput) {
  EXPECT_EQ(render_refusal({.messages = {{.role = Role::kTool}}}),
            "messages: the chat template cannot render this: No tools before [e~[");
  EXPECT_THAT(render_refusal({.messages = {{.extra_json = R"({"name": "a"})"}}}),
              HasSubstr("line 3: String + Integer has no meaning"));
}

TEST(ChatTemplate, NamesTheFieldAtFault) {
  SLOW_UNDER_SANITIZERS();
  EXPECT_EQ(render_refusal({.messages = {{}, {.content = {{"\xFF[e~["}}}}}),
            "messages[1].content: not UTF-8 at byte 0");
  EXPECT_EQ(render_refusal({.messages = {{.tool_calls = {{}, {.arguments_json = "[]"}}}}}),
            "messages[0].tool_calls[1].function.arguments: must be a JSON object, not array");
  EXPECT_THAT(render_refusal({.tools = {{"{"}}}), HasSubstr("tools[0].function: invalid JSON"));
  EXPECT_THAT(render_refusal({.variables_json = "7"}), HasSubstr("chat_template_kwargs: must be a JSON object"));
  EXPECT_THAT(render_refusal({.messages = {{.extra_json = "{\"a\":[" + repeated("0,", kMaxTemplateValues) + "0]}"}}}),
              HasSubstr("messages[0] would give the chat template over 20000 JSON values"));
  EXPECT_THAT(render_refusal({.messages = std::vector<Message>(kMaxTemplateEntries + 1)}),
              HasSubstr("over 65536 messages and tools"));
}

TEST(JinjaTemplate, ALazyListRendersAsAPlainOne) {
  Json list = Json::array({Json::object()});
  for (int number = 1; number < 20; ++number) list.push_back({{"n", number % 9}, {"inner", {{"text", "a"}}}});
  const std::vector<LazyList> lazy = {{"list", list.size(), [&](size_t index) { return list[index]; }}};
  for (const char* expression : {"list",
                                 "list | tojson",
                                 "list[1] | length",
                                 "list[1] | list",
                                 "list[1] is mapping",
                                 "list[1] is iterable",
                                 "list | select | list | length",
                                 "list[1] == list[10]",
                                 "list[1] == list[2]",
                                 "list[1] == 1",
                                 "list[10] in list[:3]",
                                 "list[0] == {}",
                                 "'n' in list[1]",
                                 "list[1].get('n')",
                                 "list[1].items() | list",
                                 "list[1].keys() | list",
                                 "list[1].values() | list",
                                 "list[1] | dictsort",
                                 "dict(list[1], m=2)",
                                 "namespace(list[1]).n",
                                 "list[1] ~ ''",
                                 "list | map(attribute='n') | join",
                                 "list[1:] | selectattr('n', 'eq', 3) | list",
                                 "list[1].items is defined"}) {
    const JinjaTemplate jinja(std::string("{{ ") + expression + " }}",
                              [](std::string_view text) { return std::string(text); });
    EXPECT_EQ(jinja.render(Json::object(), lazy), jinja.render({{"list", list}})) << expression;
  }
}

TEST(ChatTemplate, RefusesABrokenOrMissingSource) {
  const auto load = [](const char* source, const char* config) {
    return [=] { return ChatTemplate(small_tokenizer(), source, config); };
  };
  EXPECT_THAT(load("{% if true %}", ""), ThrowsMessage<Error>(HasSubstr("does not parse")));
  EXPECT_THAT(load("{{ 'open", ""), ThrowsMessage<Error>(HasSubstr("does not parse")));
  EXPECT_THAT(load("", "{}"), ThrowsMessage<Error>(HasSubstr("there is no chat template")));
  EXPECT_THAT(load("text", "{"), ThrowsMessage<Error>(HasSubstr("tokenizer_config.json: invalid JSON")));
}

}  // namespace
}  // namespace sluice::text
