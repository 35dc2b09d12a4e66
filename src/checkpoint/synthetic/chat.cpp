#include "checkpoint/synthetic/parts.h"

#include <array>
#include <nlohmann/json.hpp>

#include "checkpoint/config/json.h"
#include "checkpoint/schema/config_writer.h"

namespace sluice::checkpoint {
namespace {

struct Merge {
  std::string_view left, right;
};

constexpr auto kMerges = std::to_array<Merge>({
    {" ", " "}, {" ", "t"},  {" ", "a"}, {"i", "n"}, {"h", "e"},   {"e", "r"},  {"o", "n"},   {" t", "he"},
    {"r", "e"}, {" ", "s"},  {"a", "t"}, {"e", "n"}, {"o", "r"},   {" ", "w"},  {"in", "g"},  {"n", "d"},
    {" ", "o"}, {" o", "f"}, {"u", "s"}, {"a", "i"}, {" a", "nd"}, {" t", "o"}, {"us", "er"}, {"\n", "\n"},
});

struct Marker {
  std::string_view text;
  bool special;
};

constexpr auto kMarkers = std::to_array<Marker>({
    {"]!p~[", true},
    {"<filename>", true},
    {"]~b]", true},
    {"[e~[", true},
    {"]<]image[>[", true},
    {"]<]video[>[", true},
    {"]<]start of image[>[", true},
    {"]<]end of image[>[", true},
    {"]~!b[", true},
    {"<tool_call>", false},
    {"</tool_call>", false},
    {"]<]minimax[>[", false},
    {"<mm:think>", false},
    {"</mm:think>", false},
});

// Byte-level BPE spells a printable Latin-1 byte as itself, and the other bytes, in order, as U+0100 and up.
std::string spell(std::string_view bytes) {
  std::string spelling;
  for (const char letter : bytes) {
    const int byte = static_cast<unsigned char>(letter);
    int code = byte;
    if (byte <= 0x20) code = 0x100 + byte;
    if (byte >= 0x7F && byte <= 0xA0) code = 0x121 + byte - 0x7F;
    if (byte == 0xAD) code = 0x143;
    if (code >= 0x80) spelling += static_cast<char>(0xC0 | (code >> 6));  // UTF-8's first byte of two
    spelling += static_cast<char>(code >= 0x80 ? 0x80 | (code & 0x3F) : code);
  }
  return spelling;
}

}  // namespace

std::string small_tokenizer() {
  auto root = nlohmann::ordered_json::parse(empty_tokenizer());
  auto& model = root["model"];
  TokenId id = 0;
  for (int byte = 0; byte < 256; ++byte) model["vocab"][spell(std::string(1, static_cast<char>(byte)))] = id++;
  for (const auto& [left, right] : kMerges) {
    model["vocab"][spell(left) + spell(right)] = id++;
    model["merges"].push_back(spell(left) + ' ' + spell(right));
  }
  for (const auto& [text, special] : kMarkers) {
    nlohmann::ordered_json token{{"id", id++}, {"content", text}, {"special", special}};
    for (const char* key : {"single_word", "lstrip", "rstrip", "normalized"}) token[key] = false;
    root["added_tokens"].push_back(std::move(token));
  }
  return json_file_text(root);
}

std::string_view small_chat_template() {
  return R"jinja({%- macro text_of(content) -%}
  {%- if content is string -%}
    {{- content -}}
  {%- elif content -%}
    {%- for part in content -%}
      {{- part.text if part.type == 'text' else ']<]' ~ part.type ~ '[>[' -}}
    {%- endfor -%}
  {%- endif -%}
{%- endmacro -%}

{%- macro element(key, value) -%}
  {{- ']<]minimax[>[<' ~ key ~ '>' -}}
  {%- if value is mapping -%}
    {%- for name, member in value.items() if member is not none -%}{{- element(name, member) -}}{%- endfor -%}
  {%- elif value is string -%}
    {{- value -}}
  {%- elif value is iterable -%}
    {%- for entry in value -%}{{- element('item', entry) -}}{%- endfor -%}
  {%- elif value is not none -%}
    {{- value | tojson -}}
  {%- endif -%}
  {{- ']<]minimax[>[</' ~ key ~ '>' -}}
{%- endmacro -%}

{%- set start = namespace(at=0, identity='You are a model with random weights.', instructions='Be helpful.') -%}
{%- if messages and messages[0].role == 'root' -%}
  {%- set start.identity = text_of(messages[0].content) -%}
  {%- set start.at = 1 -%}
{%- endif -%}
{%- if messages[start.at:] and messages[start.at].role in ['system', 'developer'] -%}
  {%- set start.instructions = text_of(messages[start.at].content) -%}
  {%- set start.at = start.at + 1 -%}
{%- endif -%}
{%- set turns = messages[start.at:] -%}

{{- ']~!b[]~b]system\n' ~ start.identity -}}
{%- if reasoning_effort -%}{{- '\n\n<effort>' ~ reasoning_effort ~ '</effort>' -}}{%- endif -%}
{{- '[e~[\n]~b]developer\n' ~ start.instructions -}}
{%- if tools -%}
  {{- '\n\n<tools>\n' -}}
  {%- for tool in tools -%}{{- '<tool>' ~ (tool.function | tojson(ensure_ascii=False)) ~ '</tool>\n' -}}{%- endfor -%}
  {{- '</tools>' -}}
{%- endif -%}
{{- '[e~[\n' -}}

{%- for turn in turns -%}
  {%- if turn.role == 'assistant' -%}
    {{- ']~b]ai\n' ~ ('<mm:think>' ~ turn.reasoning_content if turn.reasoning_content else '') ~ '</mm:think>' -}}
    {{- text_of(turn.content) -}}
    {%- if turn.tool_calls -%}
      {{- ']<]minimax[>[<tool_call>\n' -}}
      {%- for made in turn.tool_calls -%}
        {{- ']<]minimax[>[<invoke name="' ~ made.function.name ~ '">' -}}
        {%- for name, value in made.function.arguments.items() if value is not none -%}
          {{- element(name, value) -}}
        {%- endfor -%}
        {{- ']<]minimax[>[</invoke>\n' -}}
      {%- endfor -%}
      {{- ']<]minimax[>[</tool_call>' -}}
    {%- endif -%}
    {{- '[e~[\n' -}}
  {%- elif turn.role == 'tool' -%}
    {%- if loop.first or turns[loop.index0 - 1].role != 'tool' -%}{{- ']~b]tool' -}}{%- endif -%}
    {{- '\n<response>' ~ text_of(turn.content) ~ '</response>' -}}
    {%- if loop.last or turns[loop.index0 + 1].role != 'tool' -%}{{- '[e~[\n' -}}{%- endif -%}
  {%- else -%}
    {{- ']~b]' ~ ('user' if turn.role == 'user' else 'developer') ~ '\n' ~ text_of(turn.content) ~ '[e~[\n' -}}
  {%- endif -%}
{%- endfor -%}

{%- if add_generation_prompt -%}
  {{- ']~b]ai\n' -}}
  {%- if thinking_mode == 'enabled' -%}
    {{- '<mm:think>' -}}
  {%- elif thinking_mode == 'disabled' -%}
    {{- '</mm:think>' -}}
  {%- endif -%}
{%- endif -%}
)jinja";
}

}  // namespace sluice::checkpoint
