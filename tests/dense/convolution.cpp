#include "dense/arrays.hpp"

namespace dense_test {
namespace {

using dt::backend::Convolution;

/// x, the weights and y.
using Views = std::array<View, 3>;

/// Calls `visit` with the row-major positions in x, the weights and y of each term of the convolution.
template <class Visit>
void for_each_term(const Convolution& kernel, const Views& views, const Visit& visit) {
  const auto& [x, w, y] = views;
  // For each side, the triples of position in x, tap and position in y that meet.
  std::vector<std::array<Index, 3>> meetings[2];
  for (int side = 0; side < 2; ++side) {
    const int d = 3 + side;
    dt::detail::for_each_index({w.shape[d], y.shape[d]}, [&](const Shape& at) {
      const Index source = (y.origin[d] + at[1]) * kernel.strides[side] + at[0] * kernel.dilations[side] -
                           kernel.pads[side] - x.origin[d];
      if (source >= 0 && source < x.shape[d]) meetings[side].push_back({source, at[0], at[1]});
    });
  }
  std::vector<std::array<Index, 3>> terms;
  for (const auto& i : meetings[0]) {
    for (const auto& j : meetings[1])
      terms.push_back({i[0] * x.shape[4] + j[0], i[1] * w.shape[4] + j[1], i[2] * y.shape[4] + j[2]});
  }
  dt::detail::for_each_index({y.shape[0], y.shape[1], y.shape[2], x.shape[2]}, [&](const Shape& at) {
    const auto plane = [](const View& view, Index a, Index b, Index c) {
      return ((a * view.shape[1] + b) * view.shape[2] + c) * view.shape[3] * view.shape[4];
    };
    const Index planes[] = {plane(x, at[0], at[1], at[3]), plane(w, at[1], at[2], at[3]),
                            plane(y, at[0], at[1], at[2])};
    for (const auto& [from, tap, to] : terms) visit(planes[0] + from, planes[1] + tap, planes[2] + to);
  });
}

/// Operands are small whole numbers, so that every sum is exact.
void check_role(Arrays& arrays, const Convolution& kernel, const std::array<Shape, 3>& shapes, Index most_origin) {
  const int result = kernel.role == Convolution::Role::forward          ? 2
                     : kernel.role == Convolution::Role::input_gradient ? 0
                                                                        : 1;
  const int first = result == 0 ? 2 : 0;
  const int second = result == 1 ? 2 : 1;
  const DType dtype = arrays.pick(float_dtypes);
  CAPTURE(dtype, result, shapes[0], shapes[1], shapes[2], kernel.strides, kernel.dilations, kernel.pads);
  Views views;
  views[result] = arrays.place_anyhow(arrays.pick({dtype, dt::detail::widened(dtype)}), shapes[result]);
  for (const int input : {first, second})
    views[input] = arrays.filled(arrays.place_anyhow(dtype, shapes[input], true), 3);
  for (const int image : {0, 2})
    views[image].origin = {0, 0, 0, arrays.between(0, most_origin), arrays.between(0, most_origin)};
  arrays.run(kernel, {.inputs = {views[first], views[second]}, .outputs = {views[result]}});

  const Values left = arrays.read(views[first]);
  const Values right = arrays.read(views[second]);
  Values expected(shapes[result].elements());
  for_each_term(kernel, views,
                [&, sums = expected.data(), a = left.data(), b = right.data()](Index x, Index w, Index y) {
                  const Index at[] = {x, w, y};
                  sums[at[result]] += a[at[first]] * b[at[second]];
                });
  arrays.check(views[result], expected);
}

constexpr Convolution::Role roles[] = {Convolution::Role::forward, Convolution::Role::input_gradient,
                                       Convolution::Role::weight_gradient};

TEST_CASE("each product of a convolution is right for any window on the images", "[convolution]") {
  const int seed = GENERATE(range(0, 300));
  CAPTURE(seed);
  Arrays arrays(seed);
  const auto pair = [&](Index low, Index high) {
    return std::array{arrays.between(low, high), arrays.between(low, high)};
  };
  const bool pointwise = arrays.one_in(5);
  const Convolution kernel{roles[seed % 3], pair(1, pointwise ? 1 : 4), pair(1, 3), pair(0, pointwise ? 0 : 3)};
  const Index least = arrays.one_in(6) ? 0 : 1;
  const auto [n, g] = pair(least, 3);
  const auto [c, o] = pair(least, 6);
  const auto [h, w] = pair(least, 12);
  const auto [kh, kw] = pair(1, pointwise ? 1 : 4);
  const auto [oh, ow] = pointwise ? std::array{h, w} : pair(least, 7);
  check_role(arrays, kernel, {Shape{n, g, c, h, w}, Shape{g, o, c, kh, kw}, Shape{n, g, o, oh, ow}},
             arrays.pick({0, 3}));
}

TEST_CASE("convolutions that span several blocks are right", "[convolution]") {
  // Images, groups, input channels, output channels, height, width and taps on each side.
  const Shape size =
      GENERATE(Shape{1, 1, 31, 7, 15, 15, 3}, Shape{9, 2, 1, 1, 35, 33, 3}, Shape{1, 1, 2, 5, 2, 1100, 2},
               Shape{2, 1, 260, 270, 2, 3, 1}, Shape{1, 1, 59, 3, 6, 30, 3});
  const Convolution::Role role = GENERATE(from_range(std::begin(roles), std::end(roles)));
  Arrays arrays(static_cast<int>(size.elements()) + static_cast<int>(role));
  const Convolution kernel{.role = role, .pads = {size[6] / 2, size[6] / 2}};
  check_role(arrays, kernel,
             {Shape{size[0], size[1], size[2], size[4], size[5]}, Shape{size[1], size[3], size[2], size[6], size[6]},
              Shape{size[0], size[1], size[3], size[4], size[5]}},
             0);
}

TEST_CASE("taps that share their pixels are right for any stride and dilation", "[convolution]") {
  const int seed = GENERATE(range(0, 60));
  CAPTURE(seed);
  Arrays arrays(seed);
  const auto pair = [&](Index low, Index high) {
    return std::array{arrays.between(low, high), arrays.between(low, high)};
  };
  const Convolution kernel{roles[seed % 2], pair(1, 3), pair(1, 2), pair(0, 3)};
  const auto [kh, kw] = pair(3, 7);
  const Index c = arrays.between(1, 3);
  const Index o = arrays.between(1, 4);
  const Index oh = arrays.between(6, 9);
  const Index ow = arrays.between(40, 50);
  const Shape x{1, 1, c, oh * kernel.strides[0], ow * kernel.strides[1]};
  check_role(arrays, kernel, {x, Shape{1, o, c, kh, kw}, Shape{1, 1, o, oh, ow}}, 2);
}

TEST_CASE("3 by 3 windows over many channels are right at any size and padding", "[convolution]") {
  // Images, groups, input channels, output channels, height and width.
  const Shape size = GENERATE(Shape{1, 1, 45, 50, 23, 22}, Shape{2, 2, 50, 43, 14, 14}, Shape{1, 1, 44, 44, 2, 301},
                              Shape{1, 1, 60, 100, 14, 14});
  const int seed = GENERATE(0, 1);
  Arrays arrays(static_cast<int>(size.elements()) + seed);
  const Convolution kernel{.role = roles[seed], .pads = {arrays.between(0, 2), arrays.between(0, 2)}};
  check_role(arrays, kernel,
             {Shape{size[0], size[1], size[2], size[4], size[5]}, Shape{size[1], size[3], size[2], 3, 3},
              Shape{size[0], size[1], size[3], size[4], size[5]}},
             1);
}

TEST_CASE("an infinite pixel gives infinities in its windows, and changes no other", "[convolution]") {
  constexpr Index channels = 64;
  constexpr Index side = 30;
  Arrays arrays(0);
  const Shape order{0, 1, 2, 3, 4};
  const View x = arrays.place(DType::f32, {1, 1, channels, side, side}, order);
  const View w = arrays.place(DType::f32, {1, channels, channels, 3, 3}, order);
  const View y = arrays.place(DType::f32, {1, 1, channels, side - 2, side - 2}, order);
  Values pixels(x.shape.elements(), 1);
  pixels[side + 1] = INFINITY;
  arrays.write(x, pixels);
  arrays.write(w, Values(w.shape.elements(), 1));
  arrays.run(Convolution{}, {.inputs = {x, w}, .outputs = {y}});
  Values expected;
  dt::detail::for_each_index(
      y.shape, [&](const Shape& at) { expected.push_back(at[3] < 2 && at[4] < 2 ? double{INFINITY} : 9 * channels); });
  arrays.check(y, expected);
}

}  // namespace
}  // namespace dense_test
