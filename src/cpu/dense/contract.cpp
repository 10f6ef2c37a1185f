// Contract: a batch of matrix products, cut into tiles for threads, each finished by the epilogue while it is in cache.
#include "cpu/dense/contract.hpp"

#include "cpu/dense/multiplier.hpp"
#include "cpu/formula.hpp"

namespace dtensor::cpu {
namespace dense {
namespace {

using backend::Expression;
using backend::Frame;
using backend::View;

/// Nanoseconds below which a product is not cut further.
constexpr double least_piece_cost = 25e3;

/// The first matrix of a, of b, of each output, and of each further input of the epilogue.
using Matrices = detail::SmallVector<Matrix, 8>;
constexpr int first_result = 2;

/// What turns products into outputs.
class Epilogue {
 public:
  Epilogue(const backend::Contract& kernel, const backend::Task& task, DType product, const Loops& loops)
      : outputs_(static_cast<int>(task.outputs.size())), formula_(formula_of(kernel, task, product, loops)) {}

  [[nodiscard]] double cost() const { return formula_.cost(); }

  /// One thread's use of it.
  class Runner {
   public:
    Runner(const Epilogue& epilogue, std::span<const Scalar> scalars)
        : outputs_(epilogue.outputs_), evaluator_(epilogue.formula_, scalars) {}

    /// `results` has the outputs and then the further inputs, each with the same size as the product.
    void run(const Matrix& product, std::span<const Tile> results) {
      Tile inputs[Expression::max_inputs + 1];
      inputs[0] = product.tile();
      std::copy(results.begin() + outputs_, results.end(), inputs + 1);
      evaluator_.run(product.rows, product.columns, inputs, results.data());
    }

   private:
    int outputs_;
    Evaluator evaluator_;
  };

 private:
  static Formula formula_of(const backend::Contract& kernel, const backend::Task& task, DType product,
                            const Loops& loops) {
    std::vector<Formula::Input> inputs{{product}};
    for (const View& view : std::span(task.inputs).subspan(2)) inputs.push_back({view.dtype});
    std::vector<DType> outputs;
    for (const View& view : task.outputs) outputs.push_back(view.dtype);
    const Expression identity{.terms = {{.op = backend::ScalarOp::input, .dtype = product, .immediate = 0}},
                              .results = {0}};
    return {kernel.epilogue.value_or(identity), inputs, outputs, loops};
  }

  int outputs_;
  Formula formula_;
};

/// For results whose rows and columns each fold into one dimension.
class Products final : public Operation {
 public:
  Products(const backend::Contract& kernel, const backend::Task& task, const Loops& loops)
      : multiplier_(loops),
        dtype_(detail::widened(task.inputs[0].dtype)),
        a_(task.inputs[0], kernel.batch, kernel.batch + kernel.rows, loops),
        b_(task.inputs[1], kernel.batch, kernel.batch + kernel.depth, loops),
        results_(results_of(task)),
        matrices_{a_.matrix(), b_.matrix()},
        batch_(slice(results_[0].shape, 0, kernel.batch), batch_strides(kernel.batch), Nest::Order::row_major) {
    for (const View& view : results_) {
      matrices_.push_back({nullptr, view.dtype, a().rows, b().columns,
                           folded_stride(view.shape, view.strides, rows_of(kernel)).value_or(0),
                           folded_stride(view.shape, view.strides, columns_of(kernel)).value_or(0)});
    }
    fold_batch_into_rows();
    transpose();
    fold_batch_into_rows();
    transpose();
    if (is_better_transposed()) transpose();
    in_place_ = c().dtype == dtype_ && c().column_stride == 1 && (c().rows == 1 || c().row_stride >= c().columns);
    if (kernel.epilogue || !in_place_) epilogue_.emplace(kernel, task, dtype_, loops);
    depth_ = depth_parts();
  }

  void run(const Frame& frame, const Context& context) const override {
    run_into(frame.address(results_[0]), frame, context);
  }

  /// With the first output somewhere else.
  void run_into(std::byte* output, const Frame& frame, const Context& context) const {
    const MatrixInput::Bound left(a_, frame, context);
    const MatrixInput::Bound right(b_, frame, context);
    Matrices matrices = matrices_;
    matrices[swapped_ ? 1 : 0].data = left.data();
    matrices[swapped_ ? 0 : 1].data = right.data();
    matrices[first_result].data = output;
    for (Index i = 1; i < std::ssize(results_); ++i) matrices[first_result + i].data = frame.address(results_[i]);
    if (depth_.count() > 1) return run_in_parts(matrices, frame, context);
    run_in_tiles(matrices, frame, context);
  }

  [[nodiscard]] double cost() const override {
    return static_cast<double>(batch_.size()) * cost_of(a().rows, b().columns);
  }

 private:
  [[nodiscard]] const Matrix& a() const { return matrices_[0]; }
  [[nodiscard]] const Matrix& b() const { return matrices_[1]; }
  [[nodiscard]] const Matrix& c() const { return matrices_[first_result]; }
  /// The number of a or b among the arrays of `batch_`.
  [[nodiscard]] Index array_of(Index matrix) const { return swapped_ && matrix < first_result ? 1 - matrix : matrix; }

  [[nodiscard]] double cost_of(Index rows, Index columns) const {
    return product_cost(dtype_, rows, columns, a().columns) +
           (epilogue_ ? epilogue_->cost() * static_cast<double>(rows * columns) : 0);
  }

  [[nodiscard]] std::vector<Shape> batch_strides(int rank) const {
    std::vector<Shape> strides{a_.batch_strides(), b_.batch_strides()};
    for (const View& view : results_) strides.push_back(slice(view.strides, 0, rank));
    return strides;
  }

  /// Turns c = a b into cᵀ = bᵀ aᵀ.
  void transpose() {
    for (Matrix& matrix : matrices_) matrix = matrix.transposed();
    std::swap(matrices_[0], matrices_[1]);
    swapped_ = !swapped_;
  }

  [[nodiscard]] bool is_better_transposed() const {
    const bool streams_a =
        b().columns <= skinny_rows && a().rows > b().columns && (a().columns >= 32 || a().row_stride == 1);
    // Weights whose columns are contiguous need no packing as the first operand. A few rows are then the lanes.
    const Index idle_lanes = round_up(a().rows, multiplier_.lanes()) - a().rows;
    const bool spares_packing = b().dtype == DType::f32 && b().row_stride == 1 && a().rows > skinny_rows &&
                                a().rows <= 64 && idle_lanes < register_rows && std::min(b().rows, b().columns) >= 256;
    return streams_a || spares_packing || (a().rows > skinny_rows && c().row_stride == 1 && c().column_stride != 1);
  }

  /// Matrices that share their b are one tall matrix, if they follow each other as its rows do.
  void fold_batch_into_rows() {
    for (std::size_t index = batch_.levels().size(); index-- > 0;) {
      const Level level = batch_.levels()[index];
      const Index rows = a().rows;
      bool folds = level.strides[array_of(1)] == 0;
      for (Index i = 0; i < std::ssize(matrices_); ++i) {
        folds = folds && (i == 1 || rows == 1 || level.strides[array_of(i)] == rows * matrices_[i].row_stride);
      }
      if (!folds) continue;
      batch_.take(index);
      for (Index i = 0; i < std::ssize(matrices_); ++i) {
        if (i == 1) continue;
        if (rows == 1) matrices_[i].row_stride = level.strides[array_of(i)];
        matrices_[i].rows *= level.size;
      }
    }
  }

  /// A single small result with a long sum is shared out by depth, so that each thread reads a stretch of b of its own.
  /// The cut depends on sizes alone, and so does the rounding.
  [[nodiscard]] Pieces depth_parts() const {
    constexpr Index most_parts = 64;
    const bool skinny = Multiplier::is_skinny(a(), b());
    const bool has_long_columns = skinny && b().column_stride != 1 && b().columns >= 64;
    if (multiplier_.keeps_order() || batch_.size() > 1 || has_long_columns || c().rows * c().columns > 8192) return {};
    const auto parts = static_cast<Index>(std::clamp<double>(cost() / (2 * least_piece_cost), 1, most_parts));
    return Pieces::at_most(b().rows,
                           std::max(detail::ceil_divide(b().rows, parts), skinny ? 64 : Multiplier::block_depth), 32);
  }

  struct Tiles {
    Pieces rows;
    Pieces columns;
  };

  /// Tiles as large as one pass handles well, but small enough to come out even among the threads.
  [[nodiscard]] Tiles tiles_for(Index threads) const {
    const Index rows = a().rows;
    const Index columns = b().columns;
    const bool reads_a_in_place = Multiplier::reads_in_place(a(), columns);
    const Index widest =
        Multiplier::is_skinny(a(), b()) ? skinny_columns() : Multiplier::block_columns * (reads_a_in_place ? 1 : 4);
    Index down = detail::ceil_divide(rows, Multiplier::block_rows);
    Index across = detail::ceil_divide(columns, widest);
    for (;;) {
      const Index count = batch_.size() * down * across;
      if (count % threads == 0 || count >= 8 * threads) break;
      if (cost_of(rows / down, columns / across) < 2 * least_piece_cost) break;
      ++(rows / down > 2 * (columns / across) ? down : across);
    }
    return {Pieces::at_most(rows, detail::ceil_divide(rows, down), register_rows),
            Pieces::at_most(columns, detail::ceil_divide(columns, across), multiplier_.panel_width(dtype_))};
  }

  /// Rows of b stream best when they are long, and columns in any number.
  [[nodiscard]] Index skinny_columns() const {
    return b().column_stride == 1 ? 4096 : std::clamp<Index>((1 << 18) / (b().rows + 1), 64, 4096);
  }

  /// Points `matrices` at entry `position` of the batch.
  void move_to(Index position, const Matrices& first, Matrices& matrices) const {
    Offsets offsets(first.size(), 0);
    batch_.advance(position, offsets);
    for (Index i = 0; i < std::ssize(first); ++i)
      matrices[i].data = first[i].data + offsets[array_of(i)] * size_of(first[i].dtype);
  }

  static void finish(Epilogue::Runner& runner, const Matrix& product, const Matrices& matrices, Index row,
                     Index column) {
    detail::SmallVector<Tile, 8> tiles;
    for (const Matrix& matrix : std::span(matrices).subspan(first_result))
      tiles.push_back({matrix.at(row, column), matrix.row_stride, matrix.column_stride});
    runner.run(product, tiles);
  }

  void run_tile(const Matrices& matrices, Interval rows, Interval columns, Epilogue::Runner* runner) const {
    std::optional<Temporary> room;
    const Matrix product =
        in_place_ ? matrices[first_result].block(rows, columns) : room.emplace(dtype_, rows.size(), columns.size());
    Upcoming upcoming;
    const auto finish_block = [&](Interval down, Interval across) {
      finish(*runner, product.block(down, across), matrices, rows.start + down.start, columns.start + across.start);
      upcoming.clear();
      const Interval next{down.stop, std::min(down.stop + down.size(), rows.size())};
      for (const Matrix& matrix : std::span(matrices).subspan(first_result + (in_place_ ? 1 : 0))) {
        upcoming.add(matrix.block(rows, columns).block(next, across));
      }
    };
    const Multiplier::Finished finished = finish_block;
    multiplier_.multiply(matrices[0].row_range(rows), matrices[1].column_range(columns), product,
                         {.finished = runner != nullptr ? &finished : nullptr, .upcoming = &upcoming});
  }

  void run_in_tiles(const Matrices& matrices, const Frame& frame, const Context& context) const {
    const Tiles tiles = tiles_for(context.threads());
    const Index across = tiles.columns.count();
    const Index per_matrix = tiles.rows.count() * across;
    const Index count = batch_.size() * per_matrix;
    for_each_range(context, count, cost() / static_cast<double>(count), [&](Interval items) {
      std::optional<Epilogue::Runner> runner;
      if (epilogue_) runner.emplace(*epilogue_, frame.scalars);
      Matrices current = matrices;
      for (Index item = items.start; item < items.stop; ++item) {
        const Index tile = item % per_matrix;
        move_to(item / per_matrix, matrices, current);
        run_tile(current, tiles.rows[tile / across], tiles.columns[tile % across], runner ? &*runner : nullptr);
      }
    });
  }

  void run_in_parts(const Matrices& matrices, const Frame& frame, const Context& context) const {
    const Temporary parts(dtype_, depth_.count() + 1, c().rows * c().columns);
    const auto part = [&](Index i) { return Matrix{parts.at(i, 0), dtype_, c().rows, c().columns, c().columns, 1}; };
    context.parallel_for(depth_.count(), [&](Index i) {
      multiplier_.multiply(matrices[0].column_range(depth_[i]), matrices[1].row_range(depth_[i]), part(i + 1), {});
    });
    multiplier_.sum_rows(parts.row_range({1, parts.rows}), parts.row_range({0, 1}));
    if (!epilogue_) return multiplier_.copy(part(0), matrices[first_result]);
    Epilogue::Runner runner(*epilogue_, frame.scalars);
    finish(runner, part(0), matrices, 0, 0);
  }

  Multiplier multiplier_;
  /// In which products are summed.
  DType dtype_;
  MatrixInput a_;
  MatrixInput b_;
  std::vector<View> results_;
  Matrices matrices_;
  Nest batch_;
  /// Whether `matrices_` describes the transposed product.
  bool swapped_ = false;
  /// Whether products are summed in the first output.
  bool in_place_ = false;
  std::optional<Epilogue> epilogue_;
  Pieces depth_;
};

/// For other results, and for matrices too small to finish one by one: all the products first, then the epilogue.
class StagedProducts final : public Operation {
 public:
  StagedProducts(const backend::Contract& kernel, const backend::Task& task, const Loops& loops)
      : results_(results_of(task)),
        product_{.dtype = detail::widened(task.inputs[0].dtype),
                 .shape = results_[0].shape,
                 .strides = detail::row_major_strides(results_[0].shape)},
        bare_task_{task.device, {task.inputs[0], task.inputs[1]}, {product_}},
        products_({kernel.batch, kernel.rows, kernel.columns, kernel.depth}, bare_task_, loops),
        epilogue_(kernel, task, product_.dtype, loops),
        tiling_(product_.shape, strides(), epilogue_.cost()) {}

  void run(const Frame& frame, const Context& context) const override {
    const Scratch product(detail::checked_bytes(product_.shape, product_.dtype));
    products_.run_into(product.data(), frame, context);
    context.parallel_for(tiling_.chunks(), [&](Index chunk) {
      Epilogue::Runner runner(epilogue_, frame.scalars);
      tiling_.for_each_tile(chunk, [&](Index rows, Index columns, const Offsets& offsets) {
        const auto tile_of = [&](const View& view, std::byte* data, std::size_t array) {
          return Tile{data + offsets.data()[array] * size_of(view.dtype), tiling_.row_stride(array),
                      tiling_.column_stride(array)};
        };
        detail::SmallVector<Tile, 8> tiles;
        for (const View& view : results_) tiles.push_back(tile_of(view, frame.address(view), tiles.size()));
        const Tile from = tile_of(product_, product.data(), results_.size());
        runner.run({from.data, product_.dtype, rows, columns, from.row_stride, from.column_stride}, tiles);
      });
    });
  }

  [[nodiscard]] double cost() const override {
    return products_.cost() + epilogue_.cost() * static_cast<double>(product_.shape.elements());
  }

 private:
  [[nodiscard]] std::vector<Shape> strides() const {
    std::vector<Shape> all;
    for (const View& view : results_) all.push_back(view.strides);
    all.push_back(product_.strides);
    return all;
  }

  std::vector<View> results_;
  View product_;
  backend::Task bare_task_;
  Products products_;
  Epilogue epilogue_;
  Tiling tiling_;
};

bool needs_staging(const backend::Contract& kernel, const std::vector<View>& results) {
  const Shape& shape = results[0].shape;
  const bool tiny =
      size_of_dimensions(shape, {kernel.batch, shape.rank()}) < 256 && size_of_dimensions(shape, {0, kernel.batch}) > 8;
  if (tiny && (kernel.epilogue || detail::is_half(results[0].dtype))) return true;
  return std::any_of(results.begin(), results.end(), [&](const View& view) {
    return !folds(view, rows_of(kernel)) || !folds(view, columns_of(kernel));
  });
}

}  // namespace
}  // namespace dense

OperationPtr prepare(const backend::Contract& kernel, const backend::Task& task, const Loops& loops) {
  if (is_complex(task.inputs[0].dtype)) return prepare_complex(kernel, task, loops);
  if (OperationPtr operation = dense::prepare_peeled(kernel, task, loops)) return operation;
  if (dense::needs_staging(kernel, dense::results_of(task)))
    return std::make_unique<dense::StagedProducts>(kernel, task, loops);
  return std::make_unique<dense::Products>(kernel, task, loops);
}

}  // namespace dtensor::cpu
