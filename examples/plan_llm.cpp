// Compares ways to split a 70-billion-parameter transformer over 1024 devices, without having any of them.
#include <fmt/os.h>

#include <filesystem>

#include "common/command_line.hpp"
#include "common/large_gpt.hpp"

namespace dt = dtensor;

int main(int argc, char** argv) {
  int data = 128;
  int model = 8;
  int blocks = 80;
  bool details = false;
  std::string pages;
  examples::CommandLine line("Prices one training step of a large GPT under several layouts. Nothing is computed.");
  line.integer("data", data, "devices along the data axis of the mixed layouts");
  line.integer("model", model, "devices along their model axis");
  line.integer("blocks", blocks, "transformer blocks", 1, 10000);
  line.flag("details", details, "list every transfer");
  line.text("html", "DIR", pages, "write a page for each layout into this folder");

  return line.run(argc, argv, [&] {
    const dt::Mesh mesh({{"data", data}, {"model", model}});
    const dt::AxisNames all{"data", "model"};
    const std::pair<const char*, gpt::Placement> choices[] = {
        {"data", {.stages = {mesh}, .batch_axes = all}},
        {"tensor", {.stages = {mesh}, .model_axes = all}},
        {"mixed", {.stages = {mesh}, .batch_axes = {"data"}, .model_axes = {"model"}}},
        {"mixed-sharded", {.stages = {mesh}, .batch_axes = {"data"}, .model_axes = {"model"}, .shard_axes = {"data"}}}};

    const gpt::Config config = gpt::large_config(blocks);
    fmt::print("Gradients of {} blocks of width {} in bf16, for {} sequences of {} tokens, on mesh {}\n\n", blocks,
               config.width, mesh.size(), config.context, mesh);
    fmt::print("{:14} {:>10} {:>18} {:>20} {:>16}\n", "layout", "transfers", "GiB moved/device", "most TFLOP/device",
               "most GiB/device");
    for (const auto& [name, placement] : choices) {
      const dt::Report report = gpt::explain_gradients(config, placement, mesh.size());
      double flops = 0;
      double peak = 0;
      for (const dt::Report::Device& device : report.devices) {
        flops = std::max(flops, device.flops);
        peak = std::max(peak, static_cast<double>(device.peak_bytes));
      }
      constexpr double gib = 0x1p30;
      fmt::print("{:14} {:>10} {:>18.1f} {:>20.1f} {:>16.1f}\n", name, report.transfers.size(),
                 static_cast<double>(report.bytes_moved) / mesh.size() / gib, flops / 1e12, peak / gib);
      if (details) fmt::print("\n{}\n\n", report);
      if (pages.empty()) continue;
      std::filesystem::create_directories(pages);
      fmt::output_file(fmt::format("{}/{}.html", pages, name)).print("{}", dt::to_html(report));
    }
  });
}
