// The commands `run` and `explain`.
#include <charconv>
#include <dtensor/io/checkpoint.hpp>
#include <dtensor/io/save.hpp>
#include <dtensor/ops/elementwise.hpp>
#include <dtensor/runtime/dry_run.hpp>
#include <filesystem>

#include "tool.hpp"

namespace onnx_tool {
namespace {

/// The values of an option that is given as NAME=VALUE, by name.
std::map<std::string, std::string> by_name(std::string_view option, const std::vector<std::string>& texts) {
  std::map<std::string, std::string> all;
  for (const std::string& text : texts) {
    const std::size_t sign = text.find('=');
    if (sign == std::string::npos) throw dt::Error("--{} is '{}', but must start with a name and '='.", option, text);
    if (!all.emplace(text.substr(0, sign), text.substr(sign + 1)).second) {
      throw dt::Error("--{} names '{}' twice.", option, text.substr(0, sign));
    }
  }
  return all;
}

dt::Shape parse_sizes(const std::string& text) {
  dt::Shape shape;
  const char* const end = text.data() + text.size();
  for (const char* next = text.data(); next != end;) {
    std::int64_t size = -1;
    next = std::from_chars(next, end, size).ptr;
    if (size < 0) throw dt::Error("'{}' is not a shape. Write it as in 8x128.", text);
    shape.push_back(size);
    while (next != end && std::string_view("xX, ").find(*next) != std::string_view::npos) ++next;
  }
  return shape;
}

/// The options that both commands have.
struct Job {
  explicit Job(examples::CommandLine& command_line) {
    command_line.operand("model", "MODEL", path, "The .onnx file");
    command_line.texts("input", "NAME=FILE", input_files, "An input, from a .npy file");
    command_line.texts("layout", "NAME=LAYOUT", pins, "Pins an input, a weight or a node's result, as in w=-,x");
    command_line.integer("memory-limit", memory_limit, "The most bytes that a device may hold", 1,
                         std::int64_t{1} << 62);
  }

  [[nodiscard]] dt::onnx::Model model(const dt::Mesh& mesh) const {
    if (path.empty()) throw dt::Error("there is no model. Name an .onnx file.");
    dt::onnx::Layouts layouts;
    for (const auto& [name, text] : by_name("layout", pins)) layouts.emplace(name, dt::Layout(mesh, text));
    return dt::onnx::Model(path).with_layouts(layouts);
  }

  [[nodiscard]] dt::onnx::HostTensors inputs() const {
    dt::onnx::HostTensors all;
    for (const auto& [name, file] : by_name("input", input_files)) {
      const dt::Checkpoint stored(file);
      if (stored.names().size() != 1) throw dt::Error("'{}' must hold one tensor, as a .npy file does.", file);
      all[name] = stored.read(stored.names()[0]);
    }
    return all;
  }

  [[nodiscard]] dt::onnx::SessionOptions options() const {
    return {memory_limit > 0 ? std::optional(memory_limit) : std::nullopt, static_cast<std::uint64_t>(seed)};
  }

  std::string path;
  std::vector<std::string> input_files;
  std::vector<std::string> pins;
  std::int64_t memory_limit = 0;
  std::int64_t seed = 0;
};

}  // namespace

int run(int argc, char** argv) {
  examples::CommandLine command_line("Runs an ONNX model, in layouts that it chooses.");
  Job job(command_line);
  Placement placement(command_line);
  std::string folder;
  command_line.text("output", "DIR", folder, "Writes output i to DIR/i.npy; without it, prints a part of each");
  command_line.integer("seed", job.seed, "For ops that draw random numbers", 0);
  return command_line.run(argc, argv, [&] {
    placement.with_devices([&](const Devices& runtime, const dt::Mesh& mesh) {
      const dt::onnx::Model model = job.model(mesh);
      const auto outputs = dt::onnx::Session(runtime, model, mesh, job.options()).run(job.inputs());
      if (!folder.empty()) std::filesystem::create_directories(folder);
      for (std::size_t i = 0; i < model.outputs().size(); ++i) {
        const std::string& name = model.outputs()[i].name;
        dt::TensorWithLayout<dt::AnyBackend> output = outputs.at(name);
        if (!folder.empty() && output.dtype() == dt::DType::bf16) output = dt::astype(output, dt::DType::f32);
        const std::string file = (std::filesystem::path(folder) / fmt::format("{}.npy", i)).string();
        if (!folder.empty()) dt::save(file, {{"output", output}}, {.sync = false});
        const std::string shown = folder.empty() ? to_string(dt::to_host(output))
                                                 : fmt::format("{}{} in {}", output.dtype(), output.shape(), file);
        if (runtime.process_index() == 0) fmt::print("{}: {}\n", name, shown);
      }
    });
  });
}

int explain(int argc, char** argv) {
  examples::CommandLine command_line(
      "Shows the layouts, time and memory of an ONNX model on a mesh, and runs nothing.");
  Job job(command_line);
  std::string mesh_text = "x=1";
  std::vector<std::string> shape_texts;
  command_line.text("mesh", "MESH", mesh_text, "The devices, as in x=2,y=2; there may be any number");
  command_line.texts("shape", "NAME=SIZES", shape_texts,
                     "The shape of an input, as in ids=8x128, in place of its file");
  return command_line.run(argc, argv, [&] {
    const dt::Mesh mesh(mesh_text);
    std::map<std::string, dt::Shape> shapes;
    for (const auto& [name, text] : by_name("shape", shape_texts)) shapes[name] = parse_sizes(text);
    const dt::Runtime<dt::DryRun> runtime({.devices = devices_for(mesh)});
    auto [layouts, report] =
        dt::onnx::Session(runtime, job.model(mesh), mesh, job.options()).explain(shapes, job.inputs());
    report.lines.clear();  // They are the importer's, and say nothing of the model.
    std::size_t width = 0;
    for (const auto& each : layouts) width = std::max(width, each.first.size());
    fmt::print("Layouts on {{{}}}\n", mesh);
    for (const auto& [name, layout] : layouts) fmt::print("  {:{}}  [{}]\n", name, width, layout);
    fmt::print("\n{}\n", report);
  });
}

}  // namespace onnx_tool
