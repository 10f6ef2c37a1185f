#include "cpu/formula.hpp"

#include "cpu/nest.hpp"

namespace dtensor::cpu {
namespace {

using backend::register_type;
using backend::ScalarOp;

/// Whether `op` on values that a dtype can hold gives another such value.
bool is_closed(ScalarOp op) {
  using enum ScalarOp;
  return op == maximum || op == minimum || op == select || op == bit_and || op == bit_or || op == bit_xor;
}

std::optional<Link::Op> link_op(ScalarOp op) {
  if (op == ScalarOp::add) return Link::Op::add;
  if (op == ScalarOp::subtract) return Link::Op::subtract;
  return op == ScalarOp::multiply ? std::optional(Link::Op::multiply) : std::nullopt;
}

constexpr double conversion_cost = 0.04;

/// With this many instructions, unless most are one chain, memory would lie idle for most of each block.
constexpr std::size_t long_formula = 8;

/// Rows of this length cost less to take one by one, where they lie, than to copy together.
Index least_row_in_place(const Loops& loops) { return loops.isa == Isa::avx512 ? 128 : 64; }

/// Starts to fetch the block that follows, which is most likely the next.
[[gnu::always_inline]] inline void fetch_after(const std::byte* block, Index bytes) {
  for (Index at = bytes; at < 2 * bytes; at += 64) __builtin_prefetch(block + at, 0, 2);
}

}  // namespace

/// Gives each term two values, as stored and in its register type, and then drops the instructions that nothing needs.
class Formula::Builder {
 public:
  Builder(Formula& formula, std::span<const Input> inputs)
      : formula_(formula), instructions_(formula.instructions_), inputs_(inputs) {}

  void add(const backend::Term& term) {
    terms_.push_back(backend::arity(term.op) == 0 ? as(leaf(term), term.dtype) : operation(term));
  }

  void add_result(int term, DType dtype) {
    const int value = as(terms_[term], dtype).stored;
    instructions_[value].is_result = true;
    formula_.results_.push_back(value);
    formula_.cost_ += access_cost(dtype);
  }

  void finish() {
    join_chains();
    const std::vector<int> last_use = last_uses();
    std::vector<int> free_slots;
    for (int i = 0; i < std::ssize(instructions_); ++i) {
      if (last_use[i] >= 0) place(i, last_use, free_slots);
    }
    const auto hot_slots = formula_.slots_ - std::ssize(formula_.uniform_) + std::ssize(formula_.spread_);
    formula_.block_ = hot_slots <= 5 ? 1024 : (hot_slots <= 12 ? 512 : 256);
    // A lone loop mostly reads and writes the arrays themselves.
    const auto is_loop = [&](int value) { return instructions_[value].kind == Kind::loop; };
    const auto loops = std::ranges::count_if(formula_.varying_, is_loop);
    if (formula_.spread_.empty() && loops == 1) formula_.block_ = 4096;
    formula_.fetches_ahead_ = formula_.varying_.size() >= long_formula && loops > 2;
    // Slots have one size whatever their dtypes, and the padding keeps them from sharing cache sets.
    constexpr Index usual_element = 8;
    formula_.slot_bytes_ = formula_.block_ * usual_element + 192;
    Index widest = usual_element;
    for (const Instruction& instruction : instructions_) widest = std::max(widest, size_of(instruction.dtype));
    formula_.block_ /= widest / usual_element;
  }

 private:
  using Kind = Instruction::Kind;
  struct Value {
    int stored;
    int wide;
  };

  [[nodiscard]] DType dtype_of(int value) const { return instructions_[value].dtype; }

  int emit(const Instruction& instruction, double cost) {
    instructions_.push_back(instruction);
    costs_.push_back(cost);
    return static_cast<int>(instructions_.size()) - 1;
  }

  int emit_loop(BlockLoop loop, DType dtype, std::array<int, 3> operands, double cost) {
    const bool uniform = std::ranges::all_of(operands, [&](int v) { return v < 0 || instructions_[v].uniform; });
    return emit({.dtype = dtype, .uniform = uniform, .loop = loop, .operands = operands}, cost);
  }

  int convert(int value, DType dtype) {
    if (dtype_of(value) == dtype) return value;
    return emit_loop(formula_.loops_->convert[dtype_of(value)][dtype], dtype, {value, -1, -1}, conversion_cost);
  }

  Value from_stored(int stored) { return {stored, convert(stored, register_type(dtype_of(stored)))}; }

  Value as(Value value, DType dtype) {
    return dtype_of(value.stored) == dtype ? value : from_stored(convert(value.wide, dtype));
  }

  Value leaf(const backend::Term& term) {
    if (term.op == ScalarOp::input) {
      const Input input = inputs_[term.immediate.bits()];
      return from_stored(emit({Kind::input, input.dtype, input.uniform, term.immediate}, access_cost(input.dtype)));
    }
    if (term.op == ScalarOp::index) return from_stored(emit({Kind::index, DType::i64, false, term.immediate}, 0.3));
    const Kind kind = term.op == ScalarOp::constant ? Kind::constant : Kind::parameter;
    return from_stored(emit({kind, term.dtype, true, term.immediate}, 0));
  }

  Value operation(const backend::Term& term) {
    const int arity = backend::arity(term.op);
    const Value last = terms_[term.operands[arity - 1]];
    if (term.op == ScalarOp::cast) return as(last, term.dtype);
    const bool as_stored =
        formula_.loops_->apply[term.op][dtype_of(last.stored)] != nullptr && term.dtype == dtype_of(last.stored);
    const auto form = as_stored ? &Value::stored : &Value::wide;
    const DType computed = dtype_of(last.*form);
    const BlockLoop loop = formula_.loops_->apply[term.op][computed];
    if (loop == nullptr) {
      throw Error("scalar op {} does not take {}", term.op, dtype_of(last.stored));
    }
    std::array<int, 3> operands{-1, -1, -1};
    for (int i = 0; i < arity; ++i)
      operands[i] = terms_[term.operands[i]].*(term.op == ScalarOp::select ? &Value::wide : form);
    const bool compares = is_comparison(term.op);
    const DType given = result_dtype(term.op, computed);
    const int result =
        emit_loop(loop, compares ? DType::i32 : given, operands, formula_.loops_->cost[term.op][computed]);
    for (const int side : {0, 1})
      instructions_[result].loop_to_one[side] = formula_.loops_->apply_to_one[side][term.op][computed];
    instructions_[result].loop_past_caches = formula_.loops_->apply_past_caches[term.op][computed];
    if (const std::optional<Link::Op> op = link_op(term.op); op && formula_.loops_->chain[computed] != nullptr) {
      instructions_[result].links = {{Link::Op::start, {operands[0], -1}}, {*op, {operands[1], -1}}};
    }
    if (term.op == ScalarOp::check_range) checks_.push_back(result);
    const DType exact = is_closed(term.op) ? dtype_of(last.stored) : given;
    return as({convert(result, exact), convert(result, register_type(exact))}, term.dtype);
  }

  /// The values that an instruction reads, and maybe -1.
  static detail::SmallVector<int> operands_of(const Instruction& instruction) {
    detail::SmallVector<int> operands;
    if (!instruction.is_chain) operands.append(instruction.operands);
    for (std::size_t i = 0; instruction.is_chain && i < instruction.links.size(); ++i)
      operands.append(instruction.links[i].operands);
    return operands;
  }

  /// Lets arithmetic go on from the links of one operand, and take the other as a product, if nothing else needs those.
  void join_chains() {
    const std::vector<int> last_use = last_uses();
    std::vector<int> uses(instructions_.size());
    for (std::size_t i = 0; i < uses.size(); ++i) {
      for (const int operand : instructions_[i].operands) {
        if (operand >= 0 && last_use[i] >= 0) ++uses[operand];
      }
    }
    const auto links_to_take = [&](int value) {
      const Instruction& maker = instructions_[value];
      return maker.uniform || maker.is_result || uses[value] != 1 || maker.links.size() == Link::most
                 ? 0
                 : maker.links.size();
    };
    for (std::size_t i = 0; i < uses.size(); ++i) {
      Instruction& instruction = instructions_[i];
      if (instruction.links.empty()) continue;
      const bool swaps = links_to_take(instruction.operands[1]) > links_to_take(instruction.operands[0]);
      const int spine = instruction.operands[swaps ? 1 : 0];
      const int other = instruction.operands[swaps ? 0 : 1];
      if (links_to_take(spine) == 0) continue;
      ChainLink link{instruction.links[1].op, {other, -1}};
      if (swaps && link.op == Link::Op::subtract) link.op = Link::Op::subtract_from;
      if (links_to_take(other) == 2 && instructions_[other].links[1].op == Link::Op::multiply) {
        link.operands = {instructions_[other].operands[0], instructions_[other].operands[1]};
      }
      instruction.links = instructions_[spine].links;
      instruction.links.push_back(link);
      instruction.is_chain = true;
      costs_[i] += costs_[spine];
    }
  }

  /// The last instruction that needs each value, or -1 if none does.
  [[nodiscard]] std::vector<int> last_uses() const {
    const auto end = static_cast<int>(instructions_.size());
    std::vector<int> last_use(end, -1);
    for (const int value : checks_) last_use[value] = end;
    for (const int value : formula_.results_) last_use[value] = end;
    for (int i = end - 1; i >= 0; --i) {
      for (const int operand : operands_of(instructions_[i])) {
        if (operand >= 0 && last_use[i] >= 0) last_use[operand] = std::max(last_use[operand], i);
      }
    }
    return last_use;
  }

  /// Which of two operands is uniform, or else an input, which may be broadcast. That is the second more often.
  [[nodiscard]] int likelier_single(const Instruction& instruction) const {
    const Instruction& first = instructions_[instruction.operands[0]];
    const Instruction& second = instructions_[instruction.operands[1]];
    return first.uniform || (!second.uniform && second.kind != Kind::input) ? 0 : 1;
  }

  void place(int value, const std::vector<int>& last_use, std::vector<int>& free_slots) {
    Instruction& instruction = instructions_[value];
    if (instruction.uniform || free_slots.empty()) free_slots.push_back(formula_.slots_++);
    instruction.slot = free_slots.back();
    free_slots.pop_back();
    (instruction.uniform ? formula_.uniform_ : formula_.varying_).push_back(value);
    if (instruction.uniform) return;
    formula_.cost_ += costs_[value];
    const auto add_once = [](std::vector<int>& list, int entry) {
      if (std::ranges::find(list, entry) == list.end()) list.push_back(entry);
    };
    if (instruction.loop_to_one[1] != nullptr)
      instruction.single_side = instruction.loop_to_one[0] == nullptr ? 1 : likelier_single(instruction);
    const detail::SmallVector<int> operands = operands_of(instruction);
    for (int side = 0; side < std::ssize(operands); ++side) {
      const int operand = operands[side];
      if (operand < 0) continue;
      const bool is_spread = !instruction.is_chain && side != instruction.single_side;
      instructions_[operand].is_spread |= is_spread;
      if (instructions_[operand].uniform) {
        if (is_spread) add_once(formula_.spread_, operand);
      } else if (last_use[operand] == value) {
        add_once(free_slots, instructions_[operand].slot);
      }
    }
  }

  Formula& formula_;
  std::vector<Instruction>& instructions_;
  std::span<const Input> inputs_;
  std::vector<Value> terms_;
  std::vector<double> costs_;
  /// These run even if no result needs them.
  std::vector<int> checks_;
};

Formula::Formula(const backend::Expression& expression, std::span<const Input> inputs, std::span<const DType> outputs,
                 const Loops& loops)
    : loops_(&loops), inputs_(static_cast<int>(inputs.size())), has_ramps_(!expression.index_weights.empty()) {
  Builder builder(*this, inputs);
  for (const backend::Term& term : expression.terms) builder.add(term);
  for (std::size_t i = 0; i < outputs.size(); ++i) builder.add_result(expression.results[i], outputs[i]);
  builder.finish();
}

std::optional<Formula::SingleLoop> Formula::as_single_loop() const {
  if (!uniform_.empty() || results_.size() != 1 || results_[0] != varying_.back()) return std::nullopt;
  const Instruction& last = instructions_[results_[0]];
  const auto is_input = [&](int value) { return instructions_[value].kind == Instruction::Kind::input; };
  if (last.loop == nullptr || last.is_chain || !std::all_of(varying_.begin(), varying_.end() - 1, is_input))
    return std::nullopt;
  SingleLoop single{last.loop, last.loop_past_caches};
  for (int i = 0; i < 3; ++i) {
    single.inputs[i] = static_cast<int>(instructions_[last.operands[last.operands[i] < 0 ? 0 : i]].immediate.bits());
  }
  return single;
}

struct Evaluator::Block {
  Index row;
  Index column;
  Index rows;
  Index columns;
};

Evaluator::Evaluator(const Formula& formula, std::span<const Scalar> scalars, const Tile* inputs)
    : formula_(formula),
      scratch_(formula.slots_ * formula.slot_bytes_ + std::ssize(formula.instructions_) * Index{sizeof(Place)}),
      values_(reinterpret_cast<Place*>(scratch_.data() + formula.slots_ * formula.slot_bytes_)) {
  using Kind = Formula::Instruction::Kind;
  for (const int value : formula.uniform_) {
    const Formula::Instruction& instruction = formula.instructions_[value];
    std::byte* const slot = slot_of(instruction);
    values_[value] = {slot, true, 0, true};
    const Index number = instruction.immediate.bits();
    if (instruction.kind == Kind::constant) instruction.immediate.store(instruction.dtype, slot);
    if (instruction.kind == Kind::parameter) scalars[number].store(instruction.dtype, slot);
    if (instruction.kind == Kind::input) std::memcpy(slot, inputs[number].data, size_of(instruction.dtype));
    if (instruction.kind == Kind::loop) call(instruction, 1, 1, {slot});
  }
}

std::byte* Evaluator::slot_of(const Formula::Instruction& instruction) const {
  return scratch_.data() + instruction.slot * formula_.slot_bytes_;
}

void Evaluator::call_chain(const Formula::Instruction& instruction, Index rows, Index columns, const Tile& out) const {
  bool is_flat = out.is_dense(rows, columns);
  const auto operand = [&](int value) {
    if (value < 0) return Link::Operand{};
    is_flat = is_flat && values_[value].is_flat;
    return Link::Operand{values_[value].data, values_[value].is_single, values_[value].row_bytes};
  };
  Link links[Link::most];
  int length = 0;
  for (const auto& [op, operands] : instruction.links)
    links[length++] = {op, {operand(operands[0]), operand(operands[1])}};
  formula_.loops_->chain[instruction.dtype](is_flat ? 1 : rows, is_flat ? rows * columns : columns, out, links, length);
}

void Evaluator::call(const Formula::Instruction& instruction, Index rows, Index columns, const Tile& out) const {
  if (instruction.is_chain) return call_chain(instruction, rows, columns, out);
  static constexpr Place none{nullptr, true, 0, true};
  const auto operand = [&](int i) { return instruction.operands[i] < 0 ? none : values_[instruction.operands[i]]; };
  const Place a = operand(0);
  const Place b = operand(1);
  const Place c = operand(2);
  const int side = instruction.single_side;
  const BlockLoop loop = side >= 0 && operand(side).is_single ? instruction.loop_to_one[side] : instruction.loop;
  if (a.is_flat && b.is_flat && c.is_flat && out.is_dense(rows, columns))
    return loop(rows * columns, out.data, a.data, b.data, c.data);
  const Index out_bytes = out.row_stride * size_of(instruction.dtype);
  for (Index i = 0; i < rows; ++i)
    loop(columns, out.data + i * out_bytes, a.data + i * a.row_bytes, b.data + i * b.row_bytes,
         c.data + i * c.row_bytes);
}

void Evaluator::spread_uniforms(Index count) {
  if (count <= spread_) return;
  for (const int value : formula_.spread_) {
    formula_.loops_->copy[formula_.instructions_[value].dtype](1, count, {values_[value].data, 0, 0},
                                                               {values_[value].data});
  }
  spread_ = count;
}

void Evaluator::run(Index rows, Index columns, const Tile* inputs, const Tile* outputs, const Ramp* ramps) {
  if (rows == 0 || columns == 0) return;
  if (formula_.varying_.empty()) return run_block({0, 0, rows, columns}, inputs, outputs, ramps);
  // Rows that follow each other in every array are one long row.
  const auto all_flat = [&](const Tile* tiles, Index count) {
    return std::all_of(tiles, tiles + count,
                       [&](const Tile& tile) { return tile.row_stride == columns * tile.column_stride; });
  };
  if (rows > 1 && !formula_.has_ramps_ && all_flat(inputs, formula_.inputs_) &&
      all_flat(outputs, std::ssize(formula_.results_))) {
    columns *= std::exchange(rows, 1);
  }
  const auto any_transposed = [](const Tile* tiles, Index count) {
    return std::any_of(tiles, tiles + count, [](const Tile& tile) { return tile.is_transposed(); });
  };
  const bool transposed =
      rows > 1 && (any_transposed(inputs, formula_.inputs_) || any_transposed(outputs, std::ssize(formula_.results_)));
  const Extent block = block_extent(rows, columns, formula_.block_, transposed);
  spread_uniforms(block.rows * block.columns);
  for (Index r = 0; r < rows; r += block.rows) {
    for (Index c = 0; c < columns; c += block.columns) {
      run_block({r, c, std::min(block.rows, rows - r), std::min(block.columns, columns - c)}, inputs, outputs, ramps);
    }
  }
}

void Evaluator::take_input(int value, const Tile& tile, Index rows, Index columns) {
  const Formula::Instruction& instruction = formula_.instructions_[value];
  const Index size = size_of(instruction.dtype);
  const bool is_single = tile.column_stride == 0 && !instruction.is_spread;
  const bool is_flat = is_single ? rows == 1 || tile.row_stride == 0 : tile.is_dense(rows, columns);
  const bool has_long_rows = (is_single || tile.column_stride == 1) && columns >= least_row_in_place(*formula_.loops_);
  // An input that is also a result could be overwritten before it is stored.
  if (instruction.is_result || !(is_flat || has_long_rows))
    return formula_.loops_->copy[instruction.dtype](rows, columns, tile, {values_[value].data, columns, 1});
  values_[value] = {tile.data, is_single, tile.row_stride * size, is_flat};
  if (formula_.fetches_ahead_ && is_flat && !is_single) fetch_after(tile.data, rows * columns * size);
}

void Evaluator::run_block(const Block& block, const Tile* inputs, const Tile* outputs, const Ramp* ramps) {
  using Kind = Formula::Instruction::Kind;
  const auto [row, column, rows, columns] = block;
  const std::vector<int>& results = formula_.results_;
  const auto output_of = [&](std::size_t i) {
    return outputs[i].from(block.row, block.column, formula_.instructions_[results[i]].dtype);
  };
  // The last instruction may write straight to its output, as nothing reads an input after it.
  std::size_t direct = results.size();
  Tile last;
  for (const int value : formula_.varying_) {
    const Formula::Instruction& instruction = formula_.instructions_[value];
    last = {slot_of(instruction), columns, 1};
    values_[value] = {last.data, false, columns * size_of(instruction.dtype), true};
    if (instruction.kind == Kind::input) {
      take_input(value, inputs[instruction.immediate.bits()].from(row, column, instruction.dtype), rows, columns);
    } else if (instruction.kind == Kind::index) {
      const Ramp& ramp = ramps[instruction.immediate.bits()];
      const Index first = ramp.start + row * ramp.row_step + column * ramp.column_step;
      for (Index i = 0; i < rows; ++i) {
        formula_.loops_->count(columns, reinterpret_cast<Index*>(last.data) + i * columns, first + i * ramp.row_step,
                               ramp.column_step);
      }
    } else {
      if (instruction.is_result && value == formula_.varying_.back()) {
        const std::size_t i = std::ranges::find(results, value) - results.begin();
        if (outputs[i].is_dense(rows, columns) ||
            (outputs[i].column_stride == 1 && columns >= least_row_in_place(*formula_.loops_)))
          last = output_of(direct = i);
      }
      call(instruction, rows, columns, last);
    }
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (i == direct) continue;
    const Formula::Instruction& instruction = formula_.instructions_[results[i]];
    const bool is_last = direct < results.size() && results[i] == results[direct];
    const Tile held{values_[results[i]].data, instruction.uniform ? 0 : columns, instruction.uniform ? 0 : 1};
    formula_.loops_->copy[instruction.dtype](rows, columns, is_last ? last : held, output_of(i));
  }
}

}  // namespace dtensor::cpu
