// The closed set of things that a backend does to views of its buffers.
//
// Views have any strides, zero and negative ones too, and any of their sizes may be 0. Outputs never overlap
// themselves, and overlap inputs only where a kernel says so. f16 and bf16 are computed in f32 and rounded once.
#pragma once
#include <dtensor/core/quantization.hpp>
#include <dtensor/graph/expression.hpp>
#include <dtensor/graph/matrix_kernels.hpp>
#include <dtensor/sharding/pattern.hpp>
#include <dtensor/sharding/reduction.hpp>
#include <optional>
#include <variant>

namespace dtensor::backend {

// Every backend runs these eight.

/// The one exchange. Each task combines its inputs in order, in the inputs' dtype, and stores the result converted to
/// the dtype of its one output. All have one shape. One input is a copy, and none gives zeros. Only here can an input
/// lie in another memory or process, and only here can a task's device be in another process, which makes it a send.
struct Move {
  Reduction reduction = Reduction::sum;
  /// What the step's tasks amount to, over all processes, for a backend with native collectives.
  Pattern pattern = Pattern::local;
  /// For a named pattern, the groups of devices that exchange among themselves and have a member in this process.
  std::vector<std::vector<int>> groups{};
};

/// Evaluates `expression` at each index. Inputs and outputs have one shape, and `index` terms count from the first
/// output's origin. An output may be the very same view as an input. A value must not depend on where in a view it is.
struct Map {
  Expression expression{};
};

/// [kept..., reduced...] to [kept...]. The output's dtype is the input's or wider, and decides how values accumulate.
struct Reduce {
  Reduction reduction = Reduction::sum;
};

/// Inclusive sums along the last dimension, in one dtype: f64, f32, i64, u64 or a complex one.
struct Scan {};

/// a[batch..., rows..., depth...] times b[batch..., depth..., columns...] gives [batch..., rows..., columns...]. The
/// fields count those dimensions. All three have one dtype, except that f32, f16 and bf16 may be mixed. Integers are
/// i64, i32, i8 or u8.
struct Contract {
  int batch = 0;
  int rows = 0;
  int columns = 0;
  int depth = 0;
  /// Optional. Its input 0 is the product and its input i is the task's input i + 1, of the outputs' shape; its results
  /// are the outputs, which overlap no input. It has no `index` term.
  std::optional<Expression> epilogue{};
};

/// source[outer..., n, inner...] and i64 indices of the output's shape [outer..., picked..., inner...], with `axis`
/// outer dimensions. Each output element is the source's at that index, less the source's origin along `axis`. Where
/// that falls outside the source, it is `nothing`. An output may be f32 for a
/// 16-bit source.
struct Gather {
  /// Zero in any dtype, with the sign that leaves a float unchanged when it is added.
  static constexpr std::complex<double> nothing{-0.0, -0.0};
  int axis = 0;
};

/// The mirror of Gather. Inputs are i64 indices and updates, both [outer..., picked..., inner...]; the output
/// [outer..., n, inner...] has the updates' dtype. Updates apply in row-major order, and those whose index less the
/// output's origin falls outside it are skipped.
struct Scatter {
  enum class Mode : std::uint8_t {
    sum,      ///< The output starts as zeros, and updates add to it. Never f16 or bf16.
    replace,  ///< The output keeps what it holds, except where an update replaces it.
  };
  int axis = 0;
  Mode mode = Mode::sum;
};

/// A stable sort along the last dimension, with NaN above all else: [..., n] to the first k values [..., k] and their
/// i64 positions [..., k]. The values are never complex or u64.
struct Sort {
  bool descending = false;
};

// The rest are optional speed. The planner decomposes any that a backend does not claim through `supports`. Their float
// inputs and outputs have one dtype unless said otherwise.

/// [..., n] to the i64 position [...] of the first NaN, or else of the first largest or smallest value. n > 0, and
/// the values are real.
struct ArgReduce {
  bool largest = true;
};

/// Along the last dimension, from x - max(x).
struct Softmax {
  bool log = false;
};

/// Over the last `dims` dimensions: (x - mean) / sqrt(variance + epsilon), or if not centered x / sqrt(mean(x²) +
/// epsilon). With a second and a third input of x's shape, that is multiplied by the second and added to the third.
struct Normalize {
  int dims = 1;
  bool centered = true;
  double epsilon = 0;
};

/// (x, gradient of the normalized x) to the gradient of x.
struct NormalizeGradient {
  Normalize forward{};
};

/// Inputs: q[b, h, queries, d], k[b, g, keys, d], v[b, g, keys, e], then if `masked` a mask [b, h, queries, keys] (bool
/// keeps what is true; a float of any dtype is added), then if `offset` a rank-0 i64.
/// Outputs: softmax(scale q kᵀ + mask) v as [b, h, queries, e], and the scores' logsumexp [b, h, queries] in f32 or
/// f64. Head i reads head (i + q's origin) / group - k's origin. If `causal`, query i sees keys up to i + q's origin +
/// offset. A key that it does not see, or that the mask hides by false or -inf, has the score -inf. What a key holds
/// that no query sees must not matter, be it NaN. A query whose scores are all -inf gives zeros, and the logsumexp
/// +inf.
struct Attention {
  double scale = 1;
  std::int64_t group = 1;
  bool causal = false;
  bool masked = false;
  bool offset = false;
};

/// Attention's inputs, then its two outputs, then the gradient of its first, to the gradients of q, k and v. The group
/// is 1. The gradients of k and v may be f32 for 16-bit inputs. A large logsumexp, as under a mask of -1e9, has lost
/// the weights' sum to rounding, so that must be found again. Nothing of a query that sees no key may matter.
struct AttentionGradient {
  Attention forward{};
};

/// Attention that may be over a part of the keys. It is a kernel of its own, so that a backend claims it knowingly:
/// - The offset may be [b], and negative. Key j is at the position j + k's origin.
/// - k and v may have one 16-bit dtype beside a q and a result of f32.
/// - The second output is [b, h, queries, 2]: the logsumexp as two addends, the largest score and the rest, which keeps
///   it exact enough to join parts by. They are +inf and 0 for a query that sees no key.
struct GeneralAttention {
  Attention basic{};
  /// If `causal`, a query sees only the last so many of the keys up to its position.
  std::optional<std::int64_t> window{};
};

/// As AttentionGradient. The forward results that it is given may be those of more keys than it has.
struct GeneralAttentionGradient {
  GeneralAttention forward{};
};

/// One of the three products of x[n, g, c, h, w], weights[g, o, c, kh, kw] and y[n, g, o, oh, ow], where g counts
/// groups and y[.., i, j] sums x[.., i * stride + ki * dilation - pad, ..] * weights[.., ki, kj]. Positions in x and y
/// are global, so each view's origin counts, and whatever lies outside an input is zero. The output may be f32 for
/// 16-bit inputs.
struct Convolution {
  enum class Role : std::uint8_t {
    forward,          ///< (x, weights) to y.
    input_gradient,   ///< (y, weights) to x.
    weight_gradient,  ///< (x, y) to weights.
  };
  Role role = Role::forward;
  std::array<std::int64_t, 2> strides{1, 1};
  std::array<std::int64_t, 2> dilations{1, 1};
  std::array<std::int64_t, 2> pads{0, 0};
};

/// A Map whose first result is not stored, but is the input of a Reduce to the first output. The inputs, of which there
/// is at least one, and the further outputs are [kept..., reduced...], and `index` terms count from their origin. A
/// further output may be the very same view as an input. Any dtypes.
struct MapReduce {
  Expression expression{};
  Reduction reduction = Reduction::sum;
};

/// A Map whose inputs come in parts. A task has the parts of input 0, then those of input 1, and so on. By their
/// origins and shapes, those of one input cover the outputs' indices exactly once, and none is empty. An output may be
/// the very same view as an input of one part. Any dtypes.
struct JoinedMap {
  Expression expression{};
};

/// A Gather whose source comes in parts, which lie side by side along `axis`. The inputs are each part followed by the
/// indices, which are the same every time, and do not vary along the inner dimensions. Any dtype.
struct JoinedGather {
  int axis = 0;
};

/// A Scatter that sums onto what the output holds. The inputs are any number of pairs of indices and updates, which
/// apply in that order. The dtype is its own register type.
struct ScatterAdd {
  int axis = 0;
};

/// u8 [..., bytes of a block] to f32 [..., elements of a block].
struct Dequantize {
  Quantization quantization{};
};

/// f32 x[..., in] and the u8 blocks [out, blocks, bytes of a block] of weights [out, in], to f32 [..., out]. Each 32
/// elements of x may first be rounded to multiples of a 127th of the largest of them in size.
struct QuantizedLinear {
  Quantization quantization{};
};

/// `scale` times the sums of x[j] exp(-2πi jk / n) over each of the last `dims` dimensions, with a plus if `inverse`,
/// in c64 or c128. If `dims` is 1, the input may be real, or that of an inverse its output. The other then holds the
/// first n / 2 + 1 elements of a spectrum, and the imaginary parts that a real signal cannot have are ignored.
struct Fourier {
  int dims = 1;
  bool inverse = false;
  double scale = 1;
};

/// As Scan, for products.
struct RunningProduct {};

/// The first output of Sort alone, with k = n.
struct SortValues {
  bool descending = false;
};

/// A user's own C++ kernel: calls `frame.host_functions[function](task, frame)` before `run` returns. It has no
/// decomposition, so a backend that does not claim it refuses such kernels.
struct HostCall {
  int function = 0;
};

/// A sparse matrix times a dense one. The inputs are ascending i64 keys [entries], their values [entries], and the
/// dense matrix [k, n]; the output is [m, n]. The last three are all f32 or all f64, and their last strides are 1.
///
/// An entry's key is row * width + column. The output starts as zeros, and each entry adds its value times dense row
/// `column` to output row `row`, or if `transposed`, times dense row `row` to output row `column`. These are global
/// indices, so both origins count, and they always fall inside.
struct SparseContract {
  std::int64_t width = 1;
  bool transposed = false;
};

/// Later releases add optional kernels, so leave a default branch when visiting one.
using Kernel =
    std::variant<Move, Map, Reduce, Scan, Contract, Gather, Scatter, Sort, ArgReduce, Softmax, Normalize,
                 NormalizeGradient, Attention, AttentionGradient, Convolution, HostCall, SparseContract,
                 GeneralAttention, GeneralAttentionGradient, MapReduce, JoinedMap, JoinedGather, ScatterAdd, Dequantize,
                 QuantizedLinear, Factorize, TriangularSolve, Fourier, SortValues, RunningProduct>;

/// Whether a backend may decline `kernel`.
bool is_optional(const Kernel& kernel);

/// Terms of a sum that a reproducible runtime combines first.
inline constexpr std::int64_t ordered_block = 256;

/// Whether a reproducible runtime uses `kernel`. The order of its sums then depends on positions alone:
/// - Reduce takes its dimensions from the last to the first. It combines each `ordered_block` of one, then each block
///   of those results, and so on. In a block of reals, term i meets term i + 128, then i + 64, down to i + 1.
/// - Contract chains fused multiply-adds through each block of its flattened depth, and adds the blocks up in turn.
/// - Scan and Scatter go term by term, and so does SparseContract, which rounds each product first.
/// - QuantizedLinear takes any one order that depends neither on the number of rows nor on that of outputs.
bool has_fixed_order(const Kernel& kernel);

}  // namespace dtensor::backend
