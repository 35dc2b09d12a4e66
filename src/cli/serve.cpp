#include <fmt/format.h>

#include <chrono>
#include <ctime>
#include <memory>
#include <optional>
#include <string>

#include "base/fail.h"
#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/file.h"
#include "cli/commands.h"
#include "cli/progress_bar.h"
#include "cli/serve_flags.h"
#include "cli/stop_signal.h"
#include "engine/start.h"
#include "net/http_client.h"
#include "server/http_server.h"

namespace sluice {
namespace {

ChatTemplate read_template_flag(const std::string& path, std::string_view tokenizer_config) {
  const std::string source = read_text_file(path);
  if (source.empty()) fail("--chat-template {}: the file is empty", path);
  try {
    return ChatTemplate(source, tokenizer_config);
  } catch (const Error& error) {
    fail("--chat-template {}: {}", path, error.what());
  }
}

ChatTemplate read_template(const Checkpoint& checkpoint, const ServeOptions& options) {
  const std::string tokenizer_config = checkpoint.read_file("tokenizer_config.json").value_or("");
  if (options.template_path) return read_template_flag(*options.template_path, tokenizer_config);
  try {
    return ChatTemplate(checkpoint.read_file("chat_template.jinja").value_or(""), tokenizer_config);
  } catch (const Error& error) {
    fail("{}: {} (--chat-template can supply another)", options.model, error.what());
  }
}

Tokenizer read_tokenizer(const Checkpoint& checkpoint, const ServeOptions& options) {
  const std::optional<std::string> text = checkpoint.read_file("tokenizer.json");
  if (!text) fail("{} has no tokenizer.json", options.model);
  Tokenizer tokenizer(*text);
  if (tokenizer.size() > checkpoint.config().vocabulary) {
    fail("{}: tokenizer.json has {} tokens, but the model has only {}", options.model, tokenizer.size(),
         checkpoint.config().vocabulary);
  }
  return tokenizer;
}

std::unique_ptr<Generator> load_weights(const Checkpoint& checkpoint, const ServeOptions& serving,
                                        const Tokenizer& tokenizer) {
  throw_if_stopped();
  EngineOptions options = serving.engine;
  options.vision = serving.media.most_images > 0 || serving.media.most_videos > 0;
  options.tokens_with_text = tokenizer.size();
  ProgressBar bar("loading weights");
  return start_engine(checkpoint, options, bar.callback());
}

std::unique_ptr<MediaReader> media_reader_for(const Generator& generator, const MediaOptions& options) {
  const std::optional<VisionInput> vision = generator.vision();
  if (vision) return std::make_unique<MediaReader>(options, *vision);
  log_info("there is no vision tower, so an image or a video reaches the model as a note that it was left out");
  return nullptr;
}

// The members are made in order, so whatever is wrong with the small files shows before the weights are read.
struct LoadedModel {
  explicit LoadedModel(const ServeOptions& options)
      : checkpoint(open_checkpoint(options.model)),
        chat_template(read_template(*checkpoint, options)),
        tokenizer(read_tokenizer(*checkpoint, options)),
        generator(load_weights(*checkpoint, options, tokenizer)),
        served{.name = options.served_name.empty() ? checkpoint->name() : options.served_name,
               .tokenizer = tokenizer,
               .chat_template = chat_template,
               .generator = *generator,
               .defaults = checkpoint->generation_defaults(),
               .created = std::time(nullptr),
               .chat_defaults = chat_defaults_of(options),
               .max_queued = options.max_queued,
               .media = media_reader_for(*generator, options.media)} {}

  std::unique_ptr<Checkpoint> checkpoint;
  ChatTemplate chat_template;
  Tokenizer tokenizer;
  std::unique_ptr<Generator> generator;
  ServedModel served;
};

void announce(const LoadedModel& model, const std::string& url, bool needs_key) {
  if (model.checkpoint->has_random_weights()) {
    log_warning("this model has random weights, so its output is noise; for real replies, serve a checkpoint's folder");
  }
  log_info(fmt::format("ready: serving {} at {}/v1, with a window of {} tokens", model.served.name, url,
                       model.generator->window()));
  log_info(fmt::format(
      R"(try: curl {}/v1/chat/completions{} -d '{{"messages": [{{"role": "user", "content": "Hi"}}], "max_tokens": 64}}')",
      url, needs_key ? " -H 'Authorization: Bearer YOUR_KEY'" : ""));
}

void drain(Router& router, const HttpServer& server, std::chrono::seconds most) {
  router.drain();
  const size_t running = server.wait_for_requests({});
  log_info(running == 0 ? "stopping"
                        : fmt::format("stopping: waiting up to {} s for requests in progress ({}); a second signal "
                                      "stops at once",
                                      most.count(), running));
  if (const size_t left = server.wait_for_requests(most); left > 0) {
    log_warning(fmt::format("ending the requests that did not finish in time ({})", left));
  }
}

void serve(const ServeOptions& options) {
  const std::optional<ApiKeys> keys = api_keys_of(options);
  if (options.media.fetching.is_on()) load_http_client();
  catch_stop_signals();
  std::optional<LoadedModel> model;  // declared first, because it must outlive the server
  Router router(keys, Cors(options.allowed_origins));
  const HttpServer server(options.host, static_cast<uint16_t>(options.port), router);
  log_info("listening on " + server.url());

  model.emplace(options);
  throw_if_stopped();
  router.open(model->served);
  announce(*model, server.url(), keys.has_value());

  wait_for_stop_signal();
  drain(router, server, std::chrono::seconds(options.shutdown_seconds));
}

}  // namespace

void add_serve_command(CLI::App& app) {
  const auto options = std::make_shared<ServeOptions>();
  CLI::App& command = *app.add_subcommand("serve", "Serve a model over HTTP");
  add_serve_flags(command, *options);
  command.callback([options] { serve(*options); });
}

}  // namespace sluice
