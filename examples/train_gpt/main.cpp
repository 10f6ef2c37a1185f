// Trains a small GPT on the bytes of a text. The strategy changes the layouts, and nothing else.
#include <chrono>
#include <cmath>
#include <cstdio>
#include <filesystem>

#include "common/backends.hpp"
#include "common/training.hpp"
#include "text.hpp"

namespace dt = dtensor;

namespace {

struct Settings {
  std::string backend, strategy = "data", mesh, schedule = "1f1b", text = DTENSOR_OWN_SOURCES, checkpoint;
  int devices = 2;
  std::int64_t steps = 900, batch = 16, seed = 0, checkpoint_every = 200, sample = 300;
  double learning_rate = 2e-3;
  bool json = false, bf16 = false, measure = false, reproducible = false;
  gpt::Config model{.vocabulary = 256, .context = 64, .width = 128, .heads = 4, .blocks = 4};
  gpt::TrainingOptions training{.dropout = 0.1, .microbatches = 0, .clip = 1};
};

/// It warms up, holds and then decays, whatever the length of the run, so that a run can be extended.
double rate_at(std::int64_t step, double peak) {
  const auto now = static_cast<double>(step);
  return peak * std::min({now / 50, 1.0, std::sqrt(300 / now)});
}

/// Prints a line for each step as JSON, or else about twenty for people.
class Progress {
 public:
  explicit Progress(const Settings& settings) : settings_(settings) {}

  void report(std::int64_t step, float loss, std::int64_t bytes_moved) {
    const std::int64_t every = std::clamp<std::int64_t>(settings_.steps / 20, 1, 100);
    if (!settings_.json && step % every != 0 && step != settings_.steps && shown_any_) return void(++unshown_);
    const auto now = std::chrono::steady_clock::now();
    const double seconds = std::chrono::duration<double>(now - std::exchange(since_, now)).count();
    const auto tokens =
        static_cast<double>((std::exchange(unshown_, 0) + 1) * settings_.batch * settings_.model.context);
    if (settings_.json) {
      fmt::print(R"({{"step": {}, "loss": {}, "tokens_per_second": {:.0f}, "bytes_moved": {}}})"
                 "\n",
                 step, loss, tokens / seconds, bytes_moved);
    } else {
      fmt::print("step {:>{}}/{}   loss {:.4f}   {:>7.0f} tokens/s   {:.2f} MB moved a step\n", step,
                 fmt::formatted_size("{}", settings_.steps), settings_.steps, loss, tokens / seconds,
                 static_cast<double>(bytes_moved) / 1e6);
    }
    std::fflush(stdout);
    shown_any_ = true;
  }

 private:
  const Settings& settings_;
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
  std::int64_t unshown_ = 0;
  bool shown_any_ = false;
};

/// `count` bytes that the model writes after `window`, which fills its context.
template <dt::Backend B>
std::string sample(const gpt::Weights<B>& trained, const gpt::Placement& placement, std::string window,
                   const Settings& settings) {
  using Tensor = dt::TensorWithLayout<B>;
  constexpr double temperature = 0.7;
  const dt::Runtime<B> runtime = trained.tokens.runtime();
  const gpt::Weights<B> weights = gpt::with_output(trained, placement);
  const auto next = dt::compile(runtime, [&](const Tensor& ids, const Tensor& number) {
    const gpt::Model<B> model{weights, placement};
    const Tensor logits = model.logits(dt::slice_axis(model.states(ids), 1, -1, ids.size(1)));
    const Tensor key = dt::random::fold_in(dt::random::key(runtime, settings.seed, logits.mesh()), number);
    return dt::random::categorical(key, logits / temperature);
  });
  const std::size_t context = window.size();
  for (std::int64_t i = 0; i < settings.sample; ++i) {
    std::vector<std::int64_t> ids;
    for (const unsigned char byte : window.substr(window.size() - context)) ids.push_back(byte);
    const Tensor last = dt::broadcast(runtime, dt::HostTensor({1, std::ssize(ids)}, ids), placement.stages[0]);
    window += static_cast<char>(dt::to_host(next(last, i)).template values<std::int64_t>()[0]);
  }
  return window.substr(context);
}

/// What a run must share with the one that it resumes.
dt::Metadata identity_of(const Settings& settings) {
  const auto& [vocabulary, context, width, heads, blocks] = settings.model;
  return {{"context", fmt::to_string(context)},      {"width", fmt::to_string(width)},
          {"heads", fmt::to_string(heads)},          {"blocks", fmt::to_string(blocks)},
          {"batch", fmt::to_string(settings.batch)}, {"seed", fmt::to_string(settings.seed)}};
}

template <dt::Backend B>
void save(const gpt::Trainer<B>& trainer, const Settings& settings) {
  if (settings.checkpoint.empty()) return;
  dt::save(settings.checkpoint, {{"optimizer", trainer.optimizer.state()}}, {.metadata = identity_of(settings)});
}

/// Returns the number of steps done.
template <dt::Backend B>
std::int64_t resume(const dt::Checkpoint& saved, const gpt::Trainer<B>& trainer, const Settings& settings) {
  for (const auto& [name, value] : identity_of(settings)) {
    const auto found = saved.metadata().find(name);
    if (found == saved.metadata().end())
      throw dt::Error("'{}' is not from train_gpt. Name another folder.", saved.path());
    if (found->second != value) {
      throw dt::Error("'{0}' was made with --{1} {2}, not {3}. Pass --{1} {2}, or name another folder.", saved.path(),
                      name, found->second, value);
    }
  }
  saved.restore({{"optimizer", trainer.optimizer.state()}});
  return saved.read("optimizer/updates").values<std::int64_t>()[0];
}

template <dt::Backend B>
void train(const dt::Runtime<B>& runtime, const dt::Mesh& mesh, const gpt::Placement& placement, std::string_view text,
           const Settings& settings) {
  const auto say = [&](const std::string& line) {
    if (examples::speaks(runtime)) fmt::print(settings.json ? stderr : stdout, "{}\n", line);
  };
  gpt::Trainer<B> trainer(runtime, settings.model, placement, settings.training);
  if (placement.is_automatic) trainer.choose_layouts(settings.batch, settings.model.context);
  std::int64_t parameters = 0;
  for (const auto& leaf : dt::tree_leaves<B>(trainer.optimizer.parameters())) parameters += leaf.shape().elements();
  say(fmt::format("Training {} parameters on {} bytes of {}, on the mesh {}.", parameters, text.size(), settings.text,
                  mesh));

  const std::string& folder = settings.checkpoint;
  std::int64_t done = 0;
  if (std::filesystem::exists(folder) && !std::filesystem::is_empty(folder)) {
    done = resume(dt::Checkpoint(folder), trainer, settings);
    say(fmt::format("Resumed after step {}.", done));
  } else {
    save(trainer, settings);  // A folder that cannot be written is found before the work, and not after it.
  }

  const std::int64_t context = settings.model.context;
  Progress progress(settings);
  while (done < settings.steps) {
    const std::int64_t first = done++ * settings.batch;
    const auto batch = trainer.make_batch(first, settings.batch, context, [&](std::int64_t example, std::int64_t t) {
      return static_cast<unsigned char>(example_of(text, settings.seed, first + example, context + 1)[t]);
    });
    const std::int64_t before = runtime.stats().bytes_moved;
    const auto result = trainer.step(batch, rate_at(done, settings.learning_rate));
    const std::int64_t moved = runtime.stats().bytes_moved - before;
    const float loss = dt::to_host(result).template values<float>()[0];
    if (!std::isfinite(loss)) throw dt::Error("the loss is {} at step {}. Lower --learning-rate.", loss, done);
    if (examples::speaks(runtime)) progress.report(done, loss, moved);
    if (done % settings.checkpoint_every == 0 || done == settings.steps) save(trainer, settings);
  }

  const std::vector<std::int64_t> peaks = runtime.stats().peak_bytes;
  say(fmt::format("The fullest device held at most {:.1f} MB.", static_cast<double>(std::ranges::max(peaks)) / 1e6));
  if (settings.sample == 0) return;
  const std::string prompt(example_of(text, settings.seed, done * settings.batch, context));
  say("\nA sample:\n" + printable(sample(trainer.optimizer.parameters(), placement, prompt, settings)));
}

void run(Settings settings, const examples::CommandLine& options) {
  const bool mixed = options.given("mesh");
  if (!options.given("devices"))
    settings.devices = std::max(settings.devices, examples::process_count(settings.backend));
  const dt::Mesh mesh = mixed ? dt::Mesh(settings.mesh) : dt::Mesh({{settings.strategy, settings.devices}});
  if (options.given("devices") && settings.devices != mesh.size()) {
    throw dt::Error("--devices is {}, but the mesh {} has {}. Leave out --devices.", settings.devices, mesh,
                    mesh.size());
  }
  const gpt::Placement placement = gpt::placement_for(mesh, options.given("strategy") ? settings.strategy : "");
  if (settings.model.width % settings.model.heads != 0) {
    throw dt::Error("--width {} is not a multiple of --heads {}. Change one.", settings.model.width,
                    settings.model.heads);
  }

  gpt::TrainingOptions& training = settings.training;
  const std::int64_t stages = std::ssize(placement.stages);
  if (training.microbatches == 0)
    training.microbatches = static_cast<int>(stages == 1 ? 1 : std::min(2 * stages, settings.batch));
  if (training.microbatches > settings.batch) {
    throw dt::Error("--microbatches {} is more than --batch {}. Use fewer.", training.microbatches, settings.batch);
  }
  training.seed = static_cast<std::uint64_t>(settings.seed);
  if (settings.schedule == "gpipe") training.schedule = dt::PipelineSchedule::gpipe;
  if (settings.bf16) training.dtype = dt::DType::bf16;

  const std::string text = read_text(settings.text);
  if (std::ssize(text) <= settings.model.context) {
    throw dt::Error("'{}' has {} bytes, but an example needs {}. Use a longer text, or a smaller --context.",
                    settings.text, text.size(), settings.model.context + 1);
  }
  dt::RuntimeOptions devices{.devices = std::ranges::max(mesh.devices()) + 1, .reproducible = settings.reproducible};
  // The default links are a slow network's, over which a model this small is best not split.
  if (placement.is_automatic && settings.backend != "cuda")
    devices.machine = dt::Machine{.links = {{.latency = 1e-6, .bandwidth = 1e10}}};
  if (settings.measure) {
    examples::with_runtime(settings.backend, devices,
                           [&](const auto& runtime) { devices.machine = dt::measure_machine(runtime); });
  }
  examples::with_runtime(settings.backend, devices,
                         [&](const auto& runtime) { train(runtime, mesh, placement, text, settings); });
}

}  // namespace

int main(int argc, char** argv) {
  Settings s;
  examples::CommandLine options("Trains a small GPT on the bytes of a text, and then lets it write.");
  options.text("text", "PATH", s.text, "A file, or a folder of them");
  options.integer("steps", s.steps, "The step at which to stop", 0);
  options.choice("strategy", s.strategy, gpt::strategies(), "How the work is split");
  options.flag("reproducible", s.reproducible, "Gives the same bits on any mesh, for the same --microbatches");
  options.flag("measure", s.measure, "Plans by the rates measured here, so that runs may differ in their rounding");
  options.integer("devices", s.devices, "How many devices share it, if not one for each MPI rank", 1, 4096);
  options.text("mesh", "AXES", s.mesh, "Several strategies at once, as in data=2,tensor=2,pipeline=2");
  examples::add_backend_option(options, s.backend);
  options.text("checkpoint", "DIR", s.checkpoint, "Saves there, and resumes from there on any mesh");
  options.integer("checkpoint-every", s.checkpoint_every, "Steps between saves");
  options.flag("json", s.json, "A JSON line for each step; all else goes to stderr");
  options.integer("sample", s.sample, "Bytes to write at the end", 0);
  options.integer("seed", s.seed, "Decides the weights, the examples and dropout", 0);
  options.integer("batch", s.batch, "Examples in a step", 1, 65536);
  options.integer("microbatches", s.training.microbatches, "Parts of a batch (default 1, or 2 for each stage)", 1,
                  1024);
  options.choice("schedule", s.schedule, {"gpipe", "1f1b"}, "The order of a pipeline's passes");
  options.real("learning-rate", s.learning_rate, "AdamW's, at its peak", 0, 1000);
  options.real("dropout", s.training.dropout, "Its rate", 0, 0.99);
  options.real("clip", s.training.clip, "The largest norm of a gradient, or 0 for any", 0, 1e9);
  options.flag("bf16", s.bf16, "Computes in bf16; the weights stay f32");
  options.flag("remat", s.training.remat, "Computes each block again in the backward pass, to save memory");
  options.flag("shard-state", s.training.shard_state, "Splits the optimizer's state over the data-parallel devices");
  options.integer("blocks", s.model.blocks, "Transformer blocks", 1, 1024);
  options.integer("width", s.model.width, "Their width", 1, 65536);
  options.integer("heads", s.model.heads, "Their attention heads", 1, 65536);
  options.integer("context", s.model.context, "Bytes in an example", 1, 65536);
  return options.run(argc, argv, [&] { run(s, options); });
}
