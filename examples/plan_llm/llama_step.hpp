// What one training step of a Llama costs on a cluster that need not exist. No tensor has any memory behind it.
#pragma once
#include <dtensor/dtensor.hpp>
#include <dtensor/llm/config.hpp>
#include <map>

namespace llama {

namespace dt = dtensor;

/// Llama-3 8B, or with another number of `blocks`.
dt::llm::Config llama3_8b(int blocks = 32);
std::int64_t parameters_of(const dt::llm::Config& config);

/// Forward pass, backward pass and AdamW, with bf16 weights and activations, and f32 state.
struct Job {
  dt::llm::Config model = llama3_8b();
  std::int64_t sequences = 64;
  std::int64_t length = 4096;
  std::optional<std::int64_t> memory_limit{};
  std::optional<dt::Machine> machine{};
};

/// Which mesh axes split what.
struct Strategy {
  dt::AxisNames batch{};
  /// Heads, hidden units and the vocabulary.
  dt::AxisNames model{};
  /// The other dimension of each weight.
  dt::AxisNames shard{};
};

struct Planned {
  dt::Report report;
  /// Of the batch, and of the weights and their state. The blocks are alike, so only a middle one is listed.
  std::map<std::string, dt::Layout> layouts;
};

/// Without a strategy, `auto_shard` chooses. Throws Error, with the code `out_of_memory`, if no plan keeps the limit.
Planned plan_step(const Job& job, const dt::Mesh& mesh, const std::optional<Strategy>& strategy = {});

/// Data, fully sharded and tensor parallelism over all of `mesh`, and on two axes their mixes.
std::vector<std::pair<std::string, Strategy>> usual_strategies(const dt::Mesh& mesh);

std::int64_t peak_bytes(const dt::Report& report);

}  // namespace llama
