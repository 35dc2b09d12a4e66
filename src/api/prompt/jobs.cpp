#include "api/prompt/jobs.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "api/generation/admission.h"
#include "api/prompt/history.h"
#include "api/prompt/truncation.h"
#include "api/wire.h"
#include "text/markers.h"

namespace sluice::api {
namespace {

// The end of a turn counts even where generation_config.json is missing or does not name it.
std::vector<TokenId> stop_tokens(const ReplyOptions& options, const ServedModel& model) {
  std::vector<TokenId> tokens;
  if (!options.ignore_eos) {
    tokens = model.defaults.stop_tokens;
    const std::optional<TokenId> end_of_turn = model.tokenizer.find(text::marker::kEndOfTurn);
    if (end_of_turn && std::ranges::find(tokens, *end_of_turn) == tokens.end()) tokens.push_back(*end_of_turn);
  }
  tokens.insert(tokens.end(), options.stop_tokens.begin(), options.stop_tokens.end());
  return tokens;
}

void check_window(int64_t prompt_tokens, const ReplyOptions& options, const ServedModel& model,
                  const std::string& field) {
  const int window = model.generator.window();
  if (prompt_tokens + (options.max_tokens > 0 ? 1 : 0) > window) throw ContextOverflow(prompt_tokens, window, field);
}

// Parsing takes a request's grammars from the cache if they are there. Preparing compiles them if they were not.
std::optional<text::CompiledRules> find_rules(const ReplyOptions& options, std::span<const text::Tool> tools,
                                              const ServedModel& model) {
  return model.rule_compiler.find(options.rules, tools, options.cache_salt);
}

text::CompiledRules compiled_rules(std::optional<text::CompiledRules> found, const ReplyOptions& options,
                                   std::span<const text::Tool> tools, const ServedModel& model) {
  return found ? std::move(*found) : model.rule_compiler.compile(options.rules, tools, options.cache_salt);
}

Preparation preparation_for(bool has_rules, media::MediaWork media = media::MediaWork::kNone) {
  if (media == media::MediaWork::kVideos) return Preparation::kVideos;
  if (media == media::MediaWork::kImages) return Preparation::kImages;
  if (!has_rules) return Preparation::kGrammar;
  return media == media::MediaWork::kFewImages ? Preparation::kFewImages : Preparation::kNone;
}

Job job_for(engine::GenerationRequest request, text::ReplyParser parser, text::ReplyCheck check,
            const text::CompiledRules& rules, const ReplyOptions& options) {
  text::RepetitionDetector repetition(options.repetition, request.logits_params.min_tokens, request.max_tokens);
  return {.request = std::move(request),
          .parser = std::move(parser),
          .check = std::move(check),
          .has_schemas = rules.calls || (rules.format && rules.format->validator("") != nullptr),
          .repetition = std::move(repetition),
          .reports_progress = options.return_progress};
}

// `resumed` is set if the prompt ends inside a message.
Job chat_job(std::vector<TokenId> prompt, const std::vector<text::Tool>& tools, const ReplyOptions& options,
             std::optional<text::CompiledRules> found, const ServedModel& model, const std::string& field,
             std::optional<text::ReplyStart> resumed = {}) {
  engine::GenerationRequest request = generation_request(std::move(prompt), options, model, field);
  const text::CompiledRules rules = compiled_rules(std::move(found), options, tools, model);
  request.logits_params.constraint =
      text::constraint_for(rules, resumed.value_or(text::start_after(request.prompt, model.tokenizer)));
  text::ReplyParser parser = text::ReplyParser::for_chat(
      model.tokenizer, request.prompt, options.stop_strings,
      {text::ToolSchemas(tools), options.rules.tool_choice != text::ToolChoice::kNone}, options.text);
  using EventKind = text::ReplyEvent::Kind;
  if (resumed) parser.resume_in(resumed == text::ReplyStart::kContent ? EventKind::kContent : EventKind::kReasoning);
  return job_for(std::move(request), std::move(parser), {rules, options.rules.format.field}, rules, options);
}

// The copies share the prompt and every table.
std::vector<Job> with_choices(Job first, int choices) {
  std::vector<Job> jobs;
  jobs.reserve(choices);
  jobs.push_back(std::move(first));
  while (std::ssize(jobs) < choices) {
    Job& job = jobs.emplace_back(jobs.back());
    ++job.request.sampling.seed;
    job.repeats_prompt = true;
  }
  return jobs;
}

void apply_defaults(const ChatDefaults& defaults, text::Conversation& conversation) {
  if (!conversation.thinking) conversation.thinking = defaults.thinking;
  if (!conversation.effort && conversation.thinking != text::Thinking::kDisabled) conversation.effort = defaults.effort;
  Json variables = text::parse_json(defaults.variables_json, "");
  if (variables.empty()) return;
  variables.update(text::parse_json(conversation.variables_json, "chat_template_kwargs"));
  conversation.variables_json = to_text(variables);
}

// Without a tower, each medium's note takes its place, so that an agent which sends a screenshot can go on. A
// document's text needs none.
void hide_media(text::Conversation& conversation, bool reads_documents) {
  for (text::Message& message : conversation.messages) {
    for (text::ContentPart& part : message.content) {
      if (part.media && (!reads_documents || part.media->view.kind != media::MediaKind::kDocument)) part.media.reset();
    }
  }
}

struct EncodedChat {
  text::ChatPrompt prompt;
  std::vector<media::MediaItem> media;  // those that are slow to inspect have no medium yet
};

EncodedChat encode_chat(const text::Conversation& conversation, const ServedModel& model,
                        const std::string& cache_salt) {
  EncodedChat chat{model.chat_template.encode(conversation, model.tokenizer)};
  for (const text::ChatPrompt::Slot& slot : chat.prompt.media) chat.media.push_back({slot.source});
  if (!chat.media.empty()) model.media->inspect_quickly(chat.media, cache_salt);
  return chat;
}

EncodedChat settle_and_encode(text::Conversation& conversation, const ServedModel& model,
                              const std::string& cache_salt) {
  apply_defaults(model.chat_defaults, conversation);
  if (!model.media || !model.generator.vision()) hide_media(conversation, model.media != nullptr);
  settle_history(conversation);
  return encode_chat(conversation, model, cache_salt);
}

MediaPrompt place_media(EncodedChat& chat, const ServedModel& model, const std::string& cache_salt) {
  if (!chat.media.empty()) model.media->inspect(chat.media, cache_salt);
  return {std::exchange(chat.prompt, {}), chat.media, model.generator.vision().value_or(VisionInput{}),
          model.tokenizer};
}

void check_media_fit(const MediaPrompt& prompt, const ReplyOptions& options, const ServedModel& model,
                     const std::string& field) {
  if (options.kept_prompt_tokens.value_or(prompt.size()) < prompt.size()) {
    throw InvalidInput("truncate_prompt_tokens",
                       "truncate_prompt_tokens cannot cut a prompt that has images or videos");
  }
  check_window(prompt.size(), options, model, field);
}

}  // namespace

ContextOverflow::ContextOverflow(int64_t prompt_tokens, int window, const std::string& field)
    : ApiError(400,
               fmt::format("This model's maximum context length is {} tokens. However, your request has {} input "
                           "tokens, which leaves no room for a reply. Shorten the {}.",
                           window, prompt_tokens, field),
               "context_length_exceeded", field),
      prompt_tokens_(prompt_tokens) {}

engine::GenerationRequest generation_request(std::vector<TokenId> prompt, const ReplyOptions& options,
                                             const ServedModel& model, const std::string& field) {
  if (prompt.empty()) throw InvalidInput(field, field + " must not be empty");
  if (const auto kept = options.kept_prompt_tokens; kept && *kept < std::ssize(prompt)) {
    prompt.erase(prompt.begin(), prompt.end() - *kept);
  }
  check_window(std::ssize(prompt), options, model, field);
  if (prompt.size() <= prompt.capacity() / 2) prompt.shrink_to_fit();  // the tokenizer made room for a token a byte
  const int room = model.generator.window() - static_cast<int>(prompt.size());
  engine::GenerationRequest request{.prompt = std::move(prompt),
                                    .sampling = options.sampling,
                                    .max_tokens = std::min({options.max_tokens, model.max_reply_tokens, room}),
                                    .stop_tokens = stop_tokens(options, model),
                                    .logprobs = options.logprobs,
                                    .prompt_logprobs = options.prompt_logprobs,
                                    .logits_params = options.logits_params,
                                    .priority = options.priority,
                                    .cache_salt = options.cache_salt,
                                    .adapter = options.adapter.loaded,
                                    .processed_logprobs = model.rollout.processed_logprobs,
                                    .routed_experts_start = options.routed_experts_start};
  request.sampling.seed = options.seed ? *options.seed : random_bits();
  if (!options.draft) request.draft_depth = 0;
  return request;
}

Parsed<MediaPrompt> chat_prompt(text::Conversation conversation, const std::string& cache_salt,
                                const ServedModel& model) {
  EncodedChat chat = settle_and_encode(conversation, model, cache_salt);
  const Preparation needs = preparation_for(/*has_rules=*/true, media::work_to_inspect(chat.media));
  return {needs,
          [chat = std::move(chat), cache_salt, &model]() mutable { return place_media(chat, model, cache_salt); }};
}

Parsed<int64_t> count_tokens(text::Conversation conversation, const std::string& cache_salt, const ServedModel& model) {
  Parsed<MediaPrompt> parsed = chat_prompt(std::move(conversation), cache_salt, model);
  if (parsed.needs == Preparation::kNone) return {.prepare = [count = parsed.prepare().size()] { return count; }};
  return {parsed.needs, [prepare = std::move(parsed.prepare)] { return prepare().size(); }};
}

ParsedJobs chat_jobs(text::Conversation conversation, ReplyOptions options, const ApiRequest& request,
                     std::string field, Overflow overflow) {
  const ServedModel& model = request.model;
  check_queue(request);
  EncodedChat chat = settle_and_encode(conversation, model, options.cache_salt);
  std::optional<text::CompiledRules> rules = find_rules(options, conversation.tools, model);
  const Preparation needs = preparation_for(rules.has_value(), media::work_to_decode(chat.media));

  auto prepare = [conversation = std::move(conversation), options = std::move(options), field = std::move(field),
                  chat = std::move(chat), rules = std::move(rules), memory = request.memory,
                  peak_bytes = request.memory->bytes(), overflow, &model]() mutable {
    MediaPrompt prompt = place_media(chat, model, options.cache_salt);
    const int window = model.generator.window();
    if (const int most = window - std::min(options.max_tokens, window / kWindowsPerReplyRoom);
        overflow == Overflow::kDropOldest && prompt.size() > most) {
      memory->reserve(peak_bytes);
      prompt.take_tokens();  // frees them
      const auto place = [&](const text::Conversation& shorter) {
        chat = encode_chat(shorter, model, options.cache_salt);
        return place_media(chat, model, options.cache_salt);
      };
      drop_oldest_turns(conversation, most, window, model.tokenizer,
                        [&place](const text::Conversation& shorter) { return place(shorter).size(); });
      prompt = place(conversation);
    }
    if (!chat.media.empty()) check_media_fit(prompt, options, model, field);
    std::optional<text::ReplyStart> resumed;
    if (conversation.continue_final_message) {
      resumed = conversation.messages.back().text().empty() ? text::ReplyStart::kReasoning : text::ReplyStart::kContent;
    }
    Job job = chat_job(prompt.take_tokens(), conversation.tools, options, std::move(rules), model, field, resumed);
    if (!chat.media.empty()) model.media->decode(chat.media);  // last, when nothing else can refuse the request
    job.request.media = prompt.placed();
    if (options.choices == 1 && !resumed && !options.kept_prompt_tokens && !options.prompt_logprobs) {
      job.next_turn.emplace(std::move(conversation), std::move(chat.media), options.cache_salt, memory, peak_bytes);
      job.next_turn->adapter = options.adapter.loaded;
    }
    return with_choices(std::move(job), options.choices);
  };
  return {needs, std::move(prepare)};
}

ParsedJobs chat_jobs(std::vector<TokenId> prompt, std::vector<text::Tool> tools, ReplyOptions options,
                     const ApiRequest& request, std::string field) {
  const ServedModel& model = request.model;
  std::optional<text::CompiledRules> rules = find_rules(options, tools, model);
  const Preparation needs = preparation_for(rules.has_value());
  auto prepare = [prompt = std::move(prompt), tools = std::move(tools), options = std::move(options),
                  field = std::move(field), rules = std::move(rules), &model]() mutable {
    return with_choices(chat_job(std::move(prompt), tools, options, std::move(rules), model, field), options.choices);
  };
  return {needs, std::move(prepare)};
}

ParsedJobs completion_jobs(std::vector<engine::GenerationRequest> requests, ReplyOptions options,
                           const ServedModel& model) {
  std::optional<text::CompiledRules> rules = find_rules(options, {}, model);
  const Preparation needs = preparation_for(rules.has_value());
  auto prepare = [requests = std::move(requests), options = std::move(options), rules = std::move(rules),
                  &model]() mutable {
    const text::CompiledRules compiled = compiled_rules(std::move(rules), options, {}, model);
    const ConstraintMaker constraint = text::constraint_for(compiled, text::ReplyStart::kPlainText);
    const text::ReplyCheck check(compiled, options.rules.format.field);
    const text::ReplyParser parser =
        text::ReplyParser::for_completion(model.tokenizer, options.stop_strings, options.text);
    std::vector<Job> jobs;
    for (engine::GenerationRequest& request : requests) {
      request.logits_params.constraint = constraint;
      std::ranges::move(with_choices(job_for(std::move(request), parser, check, compiled, options), options.choices),
                        std::back_inserter(jobs));
    }
    return jobs;
  };
  return {needs, std::move(prepare)};
}

}  // namespace sluice::api
