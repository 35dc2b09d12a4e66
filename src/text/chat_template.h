#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/numeric.h"
#include "text/conversation.h"
#include "text/tokenizer.h"

namespace sluice {

struct ChatPrompt {
  struct Slot {
    size_t at = 0;  // the index of the token that follows it
    std::shared_ptr<const MediaSource> source;
  };

  std::vector<TokenId> tokens;  // of all but the media
  std::vector<Slot> media;      // those that the template showed, in order
};

// A checkpoint's Jinja chat template, rendered as transformers' apply_chat_template renders it. The one departure
// is that a later system message which the template would drop or refuse becomes a developer turn, where it stands.
// Every method may be called from any thread.
class ChatTemplate {
 public:
  // Takes the texts of chat_template.jinja and tokenizer_config.json; either is empty where there is no such file. The
  // config supplies variables such as `eos_token`, and the template too if `source` is empty.
  // Throws Error if neither holds a template, or if it does not parse.
  explicit ChatTemplate(std::string_view source, std::string_view tokenizer_config_json = {});
  ChatTemplate(ChatTemplate&&) noexcept;
  ChatTemplate& operator=(ChatTemplate&&) noexcept;
  ~ChatTemplate();

  // Throws InvalidInput if the conversation holds malformed JSON, or the template fails on it or refuses it.
  std::string render(const Conversation& conversation) const;

  // The tokens of render(), except that a turn or media marker that the conversation quotes stays plain text: only
  // one that is written out whole in the template, or in tokenizer_config.json, becomes its token.
  ChatPrompt encode(const Conversation& conversation, const Tokenizer& tokenizer) const;

 private:
  struct Impl;
  std::unique_ptr<const Impl> impl_;
};

}  // namespace sluice
