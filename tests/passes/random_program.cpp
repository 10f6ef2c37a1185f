#include "passes/random_program.hpp"

#include <numeric>

namespace dtensor::testing {
namespace {

using Tensor = TensorWithLayout<Cpu>;
using Tensors = std::vector<Tensor>;

Shape permutation(Random& random, int rank) {
  std::vector<std::int64_t> dims(rank);
  std::iota(dims.begin(), dims.end(), 0);
  random.shuffle(dims);
  return dims;
}

/// Values come from one stream of draws and placements from another, so that `moves` changes no value.
class Builder {
 public:
  Builder(const RandomProgram& program, Tensors arguments)
      : program_(program), random_(program.seed), placing_(~program.seed), pool_(std::move(arguments)) {}

  Tensors run() && {
    for (int steps = random_.between(1, 12); steps > 0; --steps) {
      const Tensor next = step(pick());
      constexpr int most_elements = 4000;
      if (next.rank() <= 5 && next.shape().elements() <= most_elements) pool_.push_back(next);
    }
    Tensors results{pool_.back()};
    for (int more = random_.between(0, 2); more > 0; --more) results.push_back(pick());
    return results;
  }

 private:
  int below(std::int64_t count) { return random_.between(0, static_cast<int>(count) - 1); }
  bool coin() { return below(2) == 0; }
  Tensor pick() { return coin() ? pool_.back() : pool_[below(std::ssize(pool_))]; }
  static Tensor bounded(const Tensor& x) { return is_float(x.dtype()) ? tanh(x) : x % 7; }

  /// Another tensor that broadcasts to the shape of `x`.
  Tensor partner_of(const Tensor& x) {
    for (int tries = 0; tries < 4; ++tries) {
      Tensor other = pick();
      if (other.shape() == x.shape() || other.rank() == 0) return other;
    }
    return x.rank() == 0 ? x : sum(x, below(x.rank()), {.keepdims = true});
  }

  Tensor indices(const Tensor& x, const Shape& shape, std::int64_t size) {
    const DefaultLayout where(program_.moves ? random_layout(placing_, x.mesh(), shape.rank())
                                             : Layout::replicated(x.mesh(), shape.rank()));
    return (iota(x.runtime(), shape, shape.rank() - 1) * 3 + below(5)) % size;
  }

  Tensor step(const Tensor& x) {
    const int family = below(7);
    if (family == 0) return moved(x);
    if (family == 1 || x.rank() == 0) return elementwise(x);
    const int axis = below(x.rank());
    if (family <= 3) return reshaped(x, axis);
    if (family == 4) return reduced(x, axis);
    return family == 5 || x.size(axis) == 0 ? product(x, axis) : along(x, axis);
  }

  Tensor moved(const Tensor& x) {
    const bool visits = coin();
    if (!program_.moves) return visits ? x * 2 : x;
    const Layout here = random_layout(placing_, x.mesh(), x.rank());
    if (!visits) return relayout(x, here, random_order(placing_, x.rank()));
    const Layout there = random_layout(placing_, random_mesh(placing_, program_.devices), x.rank());
    return copy_to_mesh(copy_to_mesh(x, there) * 2, here);
  }

  Tensor elementwise(const Tensor& x) {
    const int choice = below(7);
    if (choice == 0) return -x + 1;
    if (choice == 1) return bounded(x);
    if (choice == 2) return expand_dims(x, below(x.rank() + 1));
    const Tensor y = partner_of(x);
    if (choice == 3) return x + y;
    if (choice == 4) return y - x;
    return choice == 5 ? bounded(x) * y : x + ones_like(y);
  }

  Tensor reshaped(const Tensor& x, int axis) {
    const std::int64_t size = x.size(axis);
    const std::int64_t start = below(size + 1);
    switch (below(11)) {
      case 0:
        return transpose(x, permutation(random_, x.rank()));
      case 1:
        return flatten(x, axis, random_.between(axis, x.rank() - 1));
      case 2: {
        Shape shape = x.shape();
        std::reverse(shape.begin(), shape.end());
        return reshape(x, shape);
      }
      case 3: {
        const std::int64_t stop = start + below(size - start + 1);
        return slice_axis(x, axis, start, stop, 1 + below(3));
      }
      case 4:
        return concat({x, slice_axis(x, axis, start, size), bounded(x)}, axis);
      case 5: {
        const Tensors parts = split(x, {start, size - start}, axis);
        pool_.push_back(parts[0]);
        return parts[1];
      }
      case 6:
        return flip(x, axis);
      case 7:
        return roll(x, start, axis);
      case 8:
        return repeat(x, below(3), axis);
      case 9: {
        Pads pads(x.rank(), {0, 0});
        pads[axis] = {start, below(3)};
        return pad(x, pads, {.value = 2});
      }
      default:
        return stack({x, broadcast_to(partner_of(x), x.shape())}, axis);
    }
  }

  Tensor reduced(const Tensor& x, int axis) {
    const ReduceOptions options{.keepdims = coin()};
    const int choice = below(5);
    if (choice == 0) return sum(x, all_axes, options);
    if (choice == 1) return cumsum(x, axis);
    if (choice == 2 && x.size(axis) > 0) return max(x, axis, options);
    if (choice == 3) return prod(bounded(x), axis, options);
    return sum(x, axis, options);
  }

  Tensor product(const Tensor& x, int axis) {
    const Tensor y = bounded(pick());
    if (y.rank() == 2 && y.size(0) == x.size(-1)) return matmul(x, y);
    if (x.rank() == 1) return matmul(x, bounded(x));
    Shape swapped = Shape::filled(x.rank(), 0);
    std::iota(swapped.begin(), swapped.end(), 0);
    std::swap(swapped[x.rank() - 1], swapped[x.rank() - 2]);
    const Tensor other = transpose(bounded(x), swapped);
    return axis % 2 == 0 ? matmul(x, other) : matmul(other, x);
  }

  Tensor along(const Tensor& x, int axis) {
    const std::int64_t size = x.size(axis);
    const std::int64_t count = below(size + 1);
    switch (below(is_float(x.dtype()) ? 11 : 7)) {
      case 0:
        return take(x, indices(x, {below(4), count}, size), axis);
      case 1:
        return scatter_add(x, indices(x, {count}, size), slice_axis(x, axis, 0, count), axis);
      case 2:
        return update_slice(x, bounded(slice_axis(x, axis, 0, count)), below(size - count + 1), axis);
      case 3:
        return dynamic_slice(x, below(size - count + 1), count, axis);
      case 4:
        return sort(x, axis);
      case 5:
        return top_k(x, count, axis).values;
      case 6:
        return x.rank() > 1 ? tril(x) : x;
      case 7:
        return softmax(x, axis);
      case 8:
        return logsumexp(x, axis);
      case 9:
        return layer_norm(x, -1, {.eps = 0.1});
      default: {
        if (x.shape().elements() == 0) return x;
        const Tensor heads = bounded(reshape(x, {1, x.size(0), -1, x.rank() > 1 ? x.size(-1) : 1}));
        return attention(heads, -heads, heads, {.causal = coin()});
      }
    }
  }

  const RandomProgram& program_;
  Random random_;
  Random placing_;
  Tensors pool_;
};

}  // namespace

MemoryOrder random_order(Random& random, int rank) { return MemoryOrder(permutation(random, rank)); }

std::vector<HostTensor> RandomProgram::inputs() const {
  Random random(seed * 31 + 7);
  const DType dtype = random.between(0, 3) == 0 ? DType::i64 : DType::f64;
  std::vector<HostTensor> hosts;
  for (int count = random.between(1, 3); count > 0; --count) {
    const bool repeats = !hosts.empty() && random.between(0, 1) == 0;
    const Shape shape = repeats ? hosts.back().shape() : random_shape(random, random.between(1, 3));
    hosts.push_back(random_tensor(random, shape, dtype));
  }
  return hosts;
}

Tensors RandomProgram::operator()(const Tensors& arguments) const { return Builder(*this, arguments).run(); }

}  // namespace dtensor::testing
