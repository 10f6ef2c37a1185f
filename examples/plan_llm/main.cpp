// Finds the best way to train a Llama on a cluster, and prices the usual ways beside it, without having any device.
#include <fmt/os.h>

#include <cstdio>
#include <filesystem>
#include <numeric>

#include "common/command_line.hpp"
#include "llama_step.hpp"

namespace dt = dtensor;

namespace {

constexpr double gib = 0x1p30;

struct Settings {
  std::string model, pages;
  int devices = 64, host_devices = 8, blocks = 0;
  std::int64_t sequences = 0, length = 4096;
  double memory = 80, teraflops = 400, memory_rate = 2000, host_rate = 200, network_rate = 25;
  bool details = false;
};

dt::llm::Config model_of(const Settings& s) {
  dt::llm::Config config = s.model.empty()              ? llama::llama3_8b()
                           : s.model.ends_with(".json") ? dt::llm::read_config_json(s.model)
                                                        : dt::llm::read_config(dt::llm::ModelFiles(s.model));
  if (s.blocks > 0) config.blocks.resize(s.blocks, config.blocks.back());
  return config;
}

llama::Job job_of(const Settings& s) {
  llama::Job job{model_of(s), s.sequences > 0 ? s.sequences : s.devices, s.length,
                 static_cast<std::int64_t>(s.memory * gib)};
  job.machine = dt::Machine{
      .flops = s.teraflops * 1e12,
      .memory_bandwidth = s.memory_rate * 1e9,
      .kernel_latency = 3e-6,
      .links = {{s.host_devices, 5e-6, s.host_rate * 1e9}, {.latency = 2e-5, .bandwidth = s.network_rate * 1e9}}};
  return job;
}

/// One axis; and the devices of a host, or failing that half of them, as an inner axis.
std::vector<dt::Mesh> meshes_of(const Settings& s) {
  std::vector<dt::Mesh> meshes{dt::Mesh({{"x", s.devices}})};
  int inner = std::gcd(s.devices, s.host_devices);
  if (inner == s.devices && inner % 2 == 0) inner /= 2;
  if (inner > 1 && inner < s.devices) meshes.push_back(dt::Mesh({{"x", s.devices / inner}, {"y", inner}}));
  return meshes;
}

/// Prints a row of the table. Nothing, if no plan fits.
std::optional<llama::Planned> price(const Settings& s, const llama::Job& job, const dt::Mesh& mesh,
                                    const std::string& name, const std::optional<llama::Strategy>& strategy) {
  fmt::print("{:22} {:12} ", name, to_string(mesh));
  std::fflush(stdout);
  std::optional<llama::Planned> planned;
  try {
    planned = llama::plan_step(job, mesh, strategy);
  } catch (const dt::Error& error) {
    if (error.code() != dt::ErrorCode::out_of_memory) throw;
    fmt::print("does not fit{}\n", s.details ? std::string(": ") + error.what() : "");
    return std::nullopt;
  }
  const dt::Report& report = planned->report;
  fmt::print("{:>10.3f} {:>18.1f} {:>16.1f}\n", report.seconds,
             static_cast<double>(report.bytes_moved) / mesh.size() / gib,
             static_cast<double>(llama::peak_bytes(report)) / gib);
  if (s.details) fmt::print("\n{}\n\n", report);
  if (!s.pages.empty()) {
    std::filesystem::create_directories(s.pages);
    fmt::output_file(fmt::format("{}/{} on {}.html", s.pages, name, mesh)).print("{}", dt::to_html(report));
  }
  return planned;
}

void compare(const Settings& s) {
  const llama::Job job = job_of(s);
  fmt::print("A training step of {:.2f} billion parameters, for {} sequences of {} tokens, on {} devices of {} GiB\n\n",
             static_cast<double>(llama::parameters_of(job.model)) / 1e9, job.sequences, job.length, s.devices,
             s.memory);
  fmt::print("{:22} {:12} {:>10} {:>18} {:>16}\n", "layout", "mesh", "seconds", "GiB moved/device", "most GiB/device");
  const std::vector<dt::Mesh> meshes = meshes_of(s);
  for (const auto& [name, strategy] : llama::usual_strategies(meshes.back()))
    price(s, job, meshes.back(), name, strategy);
  std::optional<llama::Planned> best;
  for (const dt::Mesh& mesh : meshes) {
    std::optional<llama::Planned> found = price(s, job, mesh, "automatic", std::nullopt);
    if (found && (!best || found->report.seconds < best->report.seconds)) best = std::move(found);
  }
  if (!best) throw dt::Error("no layout fits. Use more --devices or --memory, or a smaller --batch or --length.");
  fmt::print("\nThe best is on the mesh {}:\n", best->layouts.begin()->second.mesh());
  for (const auto& [name, layout] : best->layouts) fmt::print("  {:64} [{}]\n", name, layout);
}

}  // namespace

int main(int argc, char** argv) {
  Settings s;
  examples::CommandLine line("Finds the best mesh and layouts to train a Llama on a cluster. Nothing is computed.");
  line.operand("model", "MODEL", s.model, "A config.json, or a model as dtensor-llm takes it (default: Llama-3 8B)");
  line.integer("devices", s.devices, "How many devices there are", 1, 16384);
  line.real("memory", s.memory, "GiB on each", 0.001, 1e6);
  line.integer("batch", s.sequences, "Sequences in a step (default: one for each device)", 1, 1 << 20);
  line.integer("length", s.length, "Tokens in each", 1, 1 << 20);
  line.integer("blocks", s.blocks, "Transformer blocks, if not the model's own", 1, 10000);
  line.real("teraflops", s.teraflops, "Of one device", 1e-6, 1e6);
  line.real("memory-rate", s.memory_rate, "GB/s between a device and its memory", 1e-3, 1e6);
  line.integer("host-devices", s.host_devices, "Devices in a host", 1, 16384);
  line.real("host-rate", s.host_rate, "GB/s that a device receives from its own host", 1e-3, 1e6);
  line.real("network-rate", s.network_rate, "GB/s that it receives from others", 1e-3, 1e6);
  line.flag("details", s.details, "Lists every transfer");
  line.text("html", "DIR", s.pages, "Writes a page for each layout into this folder");
  return line.run(argc, argv, [&] { compare(s); });
}
