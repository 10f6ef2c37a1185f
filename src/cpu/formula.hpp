// Runs an Expression over two-dimensional tiles, one leaf loop at a time on blocks that stay in the first-level cache.
#pragma once
#include <optional>
#include <span>
#include <vector>

#include "cpu/loops.hpp"
#include "cpu/scratch.hpp"

namespace dtensor::cpu {

/// The values of an `index` term over a tile.
struct Ramp {
  Index start = 0;
  Index row_step = 0;
  Index column_step = 0;
};

/// An expression as a list of instructions.
class Formula {
 public:
  struct Input {
    DType dtype = DType::f32;
    /// Whether all its elements are one, so that what depends on it alone is computed once.
    bool uniform = false;
  };

  Formula(const backend::Expression& expression, std::span<const Input> inputs, std::span<const DType> outputs,
          const Loops& loops);

  /// Roughly the nanoseconds for each element.
  [[nodiscard]] double cost() const { return cost_; }

  /// A formula that is one loop, from inputs straight to its only output.
  struct SingleLoop {
    BlockLoop loop = nullptr;
    BlockLoop loop_past_caches = nullptr;
    std::array<int, 3> inputs{};
  };
  [[nodiscard]] std::optional<SingleLoop> as_single_loop() const;

 private:
  friend class Evaluator;
  class Builder;

  /// A Link, with the numbers of its operands' values.
  struct ChainLink {
    Link::Op op = Link::Op::start;
    std::array<int, 2> operands{-1, -1};
  };

  /// Makes one value, which has its instruction's number.
  struct Instruction {
    enum class Kind : std::uint8_t { input, constant, parameter, index, loop };
    Kind kind = Kind::loop;
    DType dtype = DType::f32;
    bool uniform = false;
    Scalar immediate{};
    BlockLoop loop = nullptr;
    std::array<int, 3> operands{-1, -1, -1};
    /// The block of scratch memory that holds the value.
    int slot = -1;
    bool is_result = false;
    /// The loops for a first, and for a second, operand that is one element. They may be null.
    std::array<BlockLoop, 2> loop_to_one{};
    BlockLoop loop_past_caches = nullptr;
    /// The operand, if any, that is not spread out whenever it is one element.
    int single_side = -1;
    /// Whether some user needs an element for each index.
    bool is_spread = false;
    /// For a sum, difference or product of floats, its links. If it `is_chain`, they are run in place of `loop`.
    std::vector<ChainLink> links{};
    bool is_chain = false;
  };

  const Loops* loops_;
  std::vector<Instruction> instructions_;
  /// The instructions that run once, and those that run for each block.
  std::vector<int> uniform_;
  std::vector<int> varying_;
  /// The uniform values that varying instructions read.
  std::vector<int> spread_;
  /// The value of each output.
  std::vector<int> results_;
  int slots_ = 0;
  int inputs_ = 0;
  bool has_ramps_ = false;
  bool fetches_ahead_ = false;
  /// The most elements in a block.
  Index block_ = 0;
  Index slot_bytes_ = 0;
  double cost_ = 0;
};

/// One thread's use of a formula. A local variable, best kept for many tiles.
class Evaluator {
 public:
  /// Computes the uniform values. Only the uniform ones of `inputs` are read.
  Evaluator(const Formula& formula, std::span<const Scalar> scalars, const Tile* inputs = nullptr);

  /// An output may be the very same tile as an input. There is a ramp for each of the expression's `index_weights`.
  void run(Index rows, Index columns, const Tile* inputs, const Tile* outputs, const Ramp* ramps = nullptr);

 private:
  struct Block;
  [[nodiscard]] std::byte* slot_of(const Formula::Instruction& instruction) const;
  void spread_uniforms(Index count);
  void run_block(const Block& block, const Tile* inputs, const Tile* outputs, const Ramp* ramps);
  void take_input(int value, const Tile& tile, Index rows, Index columns);
  void call(const Formula::Instruction& instruction, Index rows, Index columns, const Tile& out) const;
  void call_chain(const Formula::Instruction& instruction, Index rows, Index columns, const Tile& out) const;

  const Formula& formula_;
  Scratch scratch_;
  /// A value in the current block.
  struct Place {
    std::byte* data;
    /// Whether the first element of a row stands for all.
    bool is_single;
    Index row_bytes;
    /// Whether a loop can take all the rows as one.
    bool is_flat;
  };
  Place* values_;
  /// How many copies of each uniform value its slot holds.
  Index spread_ = 1;
};

}  // namespace dtensor::cpu
