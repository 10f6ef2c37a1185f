#include <algorithm>
#include <dtensor/llm/chat.hpp>
#include <set>

#include "process.hpp"
#include "settings.hpp"
#include "vocabulary.hpp"

namespace dtensor::llm {
namespace {

/// Reads {"source", "variables"} and prints the text, in the environment that transformers gives a template.
constexpr const char* renderer = R"(
import sys
sys.path = [folder for folder in sys.path if folder]  # Nothing is imported from the current folder.
import json, signal, time
import jinja2.ext, jinja2.sandbox

class Generation(jinja2.ext.Extension):  # It marks the assistant's text for training.
    tags = {"generation"}
    def parse(self, parser):
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)

def refuse(message):
    raise jinja2.TemplateError(message)

signal.signal(signal.SIGALRM, lambda *_: refuse("it takes more than ten seconds"))
signal.alarm(10)
job = json.load(sys.stdin.buffer)
jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols])
jinja.filters["tojson"] = lambda value, ensure_ascii=False, **how: json.dumps(value, ensure_ascii=ensure_ascii, **how)
jinja.globals.update(raise_exception=refuse, strftime_now=time.strftime)
sys.stdout.buffer.write(jinja.from_string(job["source"]).render(job["variables"]).encode())
)";

constexpr const char* named_tokens[] = {"bos", "eos", "unk", "pad"};

/// tokenizer_config.json has a template, or a list of them by name.
std::string template_in(const Settings& settings) {
  if (!settings.has("chat_template") || !settings.at("chat_template").is_array())
    return settings.text("chat_template", "");
  for (const Json& each : settings.at("chat_template")) {
    const Settings entry(each, settings.origin());
    if (entry.text("name") == "default") return entry.text("template");
  }
  return "";
}

/// Hides from the template, behind a character that occurs nowhere, each character of a message with which a control
/// token could start. So none starts in a message, however the template cuts and joins it.
class Disguise {
 public:
  /// `all_text` is all that could reach the result.
  Disguise(const Tokenizer& tokenizer, std::string_view all_text) {
    std::set<std::string_view, std::less<>> used;
    for (std::size_t at = 0; (at = all_text.find('\xf3', at)) != std::string_view::npos; ++at) {
      used.insert(all_text.substr(at, 4));
    }
    char32_t spare = 0xf0000;  // A plane for private use, whose characters all start with that byte.
    for (const AddedToken& token : tokenizer.added_tokens()) {
      if (token.text.empty()) continue;
      if (!token.is_control) visible_.push_back(token.text);
      const std::string first = token.text.substr(0, character_size(token.text));
      if (!token.is_control || stand_ins_.contains(first)) continue;
      while (used.contains(utf8_of(spare))) ++spare;
      if (spare > 0xfffff) throw Error("chat: the messages use every private character. Remove some.");
      originals_[stand_ins_[first] = utf8_of(spare++)] = first;
    }
    // One that a control token starts with must be hidden too.
    for (const AddedToken& token : tokenizer.added_tokens()) {
      std::erase_if(visible_,
                    [&](const std::string& text) { return token.is_control && token.text.starts_with(text); });
    }
  }

  [[nodiscard]] std::string hide(std::string_view text) const {
    std::string hidden;
    while (!text.empty()) {
      const std::string_view character = text.substr(0, character_size(text));
      const auto stand_in = stand_ins_.find(character);
      const auto starts_here = [&](const std::string& token) { return text.starts_with(token); };
      hidden +=
          stand_in == stand_ins_.end() || std::ranges::any_of(visible_, starts_here) ? character : stand_in->second;
      text.remove_prefix(character.size());
    }
    return hidden;
  }

  /// The parts refer to `text` and to this object.
  [[nodiscard]] std::vector<TextPart> reveal(std::string_view text) const {
    std::vector<TextPart> parts;
    std::size_t start = 0;
    for (std::size_t at = 0; (at = text.find('\xf3', at)) != std::string_view::npos; ++at) {
      const auto original = originals_.find(text.substr(at, 4));
      if (original == originals_.end()) continue;
      parts.push_back({text.substr(start, at - start), true});
      parts.push_back({original->second, false});
      start = at + 4;
    }
    parts.push_back({text.substr(start), true});
    return parts;
  }

 private:
  std::map<std::string, std::string, std::less<>> stand_ins_, originals_;
  /// Added tokens that do not control, such as </think>, which templates look for.
  std::vector<std::string> visible_;
};

}  // namespace

ChatTemplate::ChatTemplate(const ModelFiles& files, Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {
  if (files.is_gguf()) {
    const Settings file = Settings::of_gguf(files, "tokenizer.");
    source_ = file.text("chat_template", "");
    for (const std::string name : named_tokens) {
      const std::string key = fmt::format("ggml.{}_token_id", name == "unk"   ? "unknown"
                                                              : name == "pad" ? "padding"
                                                                              : name);
      if (file.has(key)) variables_[name + "_token"] = tokenizer_.bytes_of(file.size(key, {}, 0));
    }
  } else {
    const Settings file = Settings::of_optional_file(files, "tokenizer_config.json");
    const std::optional<std::string> own_file = files.find("chat_template.jinja");
    source_ = own_file ? read_lines(*own_file) : template_in(file);
    for (const std::string name : named_tokens) {
      const std::string key = name + "_token";
      if (const std::optional<std::string> text = named_token(files, key)) variables_[key] = *text;
    }
  }
  if (source_.empty()) {
    throw Error(ErrorCode::not_found, "'{}' has no chat template. Use a model that was tuned for chat.", files.path());
  }
  require_utf8(source_);
}

std::string ChatTemplate::render(const std::vector<Message>& messages, const ChatOptions& options) const {
  Json variables = variables_;
  variables["messages"] = Json::array();
  for (const auto& [role, content] : messages) {
    if (role != "system" && role != "user" && role != "assistant" && role != "tool") {
      throw Error("chat: a message has the role '{}', but must have system, user, assistant or tool.", role);
    }
    require_utf8(content);
    variables["messages"].push_back({{"role", role}, {"content", content}});
  }
  variables["tools"] = variables["documents"] = nullptr;
  variables["add_generation_prompt"] = options.add_generation_prompt;
  if (options.enable_thinking) variables["enable_thinking"] = *options.enable_thinking;

  constexpr std::string_view remedy =
      "Chat templates need Python with Jinja2: install python3-jinja2, or set DTENSOR_PYTHON to a Python that has it.";
  const Json job{{"source", source_}, {"variables", variables}};
  const Outcome rendered = run_program({environment("DTENSOR_PYTHON", "python3"), "-c", renderer}, job.dump(), remedy);
  if (rendered.succeeded) return rendered.output;
  if (rendered.complaint.starts_with("ModuleNotFoundError")) throw Error(ErrorCode::not_found, "{}", remedy);
  throw Error("chat: the model's template failed: {}.", rendered.complaint);
}

Tokens ChatTemplate::encode(const std::vector<Message>& messages, const ChatOptions& options) const {
  std::string all_text = source_;
  for (const Message& message : messages) {
    require_utf8(message.content);
    all_text += message.content;
  }
  const Disguise disguise(tokenizer_, all_text);
  std::vector<Message> hidden = messages;
  for (Message& message : hidden) message.content = disguise.hide(message.content);
  return tokenizer_.encode(disguise.reveal(render(hidden, options)));
}

}  // namespace dtensor::llm
