#include <fmt/format.h>

#include <ctime>
#include <memory>
#include <optional>
#include <string>

#include "base/fail.h"
#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/file.h"
#include "cli/commands.h"
#include "cli/engine_flags.h"
#include "cli/progress_bar.h"
#include "cli/stop_signal.h"
#include "engine/start.h"
#include "server/http_server.h"

namespace sluice {
namespace {

struct ServeOptions {
  std::string model = "synthetic:tiny";
  std::string host = "127.0.0.1";
  int port = 8000;
  std::string served_name;
  std::optional<std::string> api_key;
  std::optional<std::string> template_path;
  EngineOptions engine;
};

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

std::unique_ptr<Generator> load_weights(const Checkpoint& checkpoint, EngineOptions options,
                                        const Tokenizer& tokenizer) {
  throw_if_stopped();
  options.tokens_with_text = tokenizer.size();
  ProgressBar bar("loading weights");
  return start_engine(checkpoint, options, bar.callback());
}

// The members are made in order, so whatever is wrong with the small files shows before the weights are read.
struct LoadedModel {
  explicit LoadedModel(const ServeOptions& options)
      : checkpoint(open_checkpoint(options.model)),
        chat_template(read_template(*checkpoint, options)),
        tokenizer(read_tokenizer(*checkpoint, options)),
        generator(load_weights(*checkpoint, options.engine, tokenizer)),
        served{.name = options.served_name.empty() ? checkpoint->name() : options.served_name,
               .tokenizer = tokenizer,
               .chat_template = chat_template,
               .generator = *generator,
               .defaults = checkpoint->generation_defaults(),
               .created = std::time(nullptr)} {}

  std::unique_ptr<Checkpoint> checkpoint;
  ChatTemplate chat_template;
  Tokenizer tokenizer;
  std::unique_ptr<Generator> generator;
  ServedModel served;
};

void announce(const LoadedModel& model, const std::string& url, const ServeOptions& options) {
  if (model.checkpoint->has_random_weights()) {
    log_warning("this model has random weights, so its output is noise; for real replies, serve a checkpoint's folder");
  }
  log_info(fmt::format("ready: serving {} at {}/v1, with a window of {} tokens", model.served.name, url,
                       model.generator->window()));
  log_info(fmt::format(
      R"(try: curl {}/v1/chat/completions{} -d '{{"messages": [{{"role": "user", "content": "Hi"}}], "max_tokens": 64}}')",
      url, options.api_key ? " -H 'Authorization: Bearer YOUR_KEY'" : ""));
}

void serve(const ServeOptions& options) {
  catch_stop_signals();
  std::optional<LoadedModel> model;  // declared first, because it must outlive the server
  Router router(options.api_key);
  const HttpServer server(options.host, static_cast<uint16_t>(options.port), router);
  log_info("listening on " + server.url());

  model.emplace(options);
  throw_if_stopped();
  router.open(model->served);
  announce(*model, server.url(), options);

  wait_for_stop_signal();
  log_info("stopping");
}

}  // namespace

void add_serve_command(CLI::App& app) {
  const auto options = std::make_shared<ServeOptions>();
  const CLI::Validator not_empty([](const std::string& text) { return text.empty() ? "must not be empty" : ""; }, "");
  CLI::App& command = *app.add_subcommand("serve", "Serve a model over HTTP");
  command
      .add_option("MODEL", options->model,
                  "A checkpoint's folder, or random weights: synthetic:tiny (the default), synthetic:slice or "
                  "synthetic:full")
      ->check(not_empty)
      ->type_name("");
  command.add_option("--host", options->host, "Address to listen on (default: 127.0.0.1)")
      ->check(not_empty)
      ->type_name("HOST");
  command.add_option("--port", options->port, "Port to listen on; 0 picks a free one (default: 8000)")
      ->transform(whole_number(0, 65535))
      ->type_name("N");
  command.add_option("--served-model-name", options->served_name, "The name that clients use (default: the folder's)")
      ->check(not_empty)
      ->type_name("NAME");
  command.add_option("--api-key", options->api_key, "Require this key on every route but /health")
      ->check(not_empty)
      ->type_name("KEY");
  command.add_option("--chat-template", options->template_path, "A Jinja file to use instead of the checkpoint's")
      ->check(CLI::Validator(CLI::ExistingFile).description(""))
      ->type_name("FILE");
  add_engine_flags(command, options->engine);
  command.callback([options] { serve(*options); });
}

}  // namespace sluice
