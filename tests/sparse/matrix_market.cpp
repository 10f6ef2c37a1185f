#include "common/matrix_market.hpp"

#include <fstream>

#include "sparse/fixture.hpp"
#include "support/temporary_folder.hpp"

namespace {

dt::HostTensor read(std::string_view text) {
  const TemporaryFolder folder;
  std::ofstream(folder / "graph.mtx", std::ios::binary) << text;
  return dense_of(examples::read_matrix_market(folder / "graph.mtx"));
}

}  // namespace

TEST_CASE("Matrix Market files read the same however they were typed or saved", "[pagerank]") {
  const char* text = GENERATE(
      "%%MatrixMarket matrix coordinate real general\n2 3 2\n1 3 1.5\n2 1 -20\n",
      "\xEF\xBB\xBF%%MatrixMarket matrix coordinate real general\r\n% 1 1 1\r\n\r\n2 3 2\r\n1 3 1.5\r\n2 1 -20",
      "\n%MATRIXMARKET Matrix Coordinate Double General \r 2\t3\t3\r2 1 -2.0D+01 % A note.\r1.0 3e0 +1\r1 3 .5\r\r%\r",
      "%%MatrixMarket matrix array real general\n2 3\n0\n-20\n0\n0\n1.5\n0\n");
  CAPTURE(text);
  CHECK_CLOSE(read(text), tensor_of({2, 3}, {0, 0, 1.5, -20, 0, 0}, DType::f64));
}

TEST_CASE("the missing half of a symmetric matrix is filled in", "[pagerank]") {
  const auto check = [](std::string_view rest, std::vector<double> want) {
    CHECK_CLOSE(read(fmt::format("%%MatrixMarket matrix {}", rest)), tensor_of({3, 3}, std::move(want), DType::f64));
  };
  check("coordinate pattern symmetric\n3 3 3\n2 1\n2 2\n1 3\n", {0, 1, 1, 1, 1, 0, 1, 0, 0});
  check("coordinate integer skew-symmetric\n3 3 1\n3 2 4\n", {0, 0, 0, 0, 0, -4, 0, 4, 0});
  check("array real symmetric\n3 3\n1\n2\n3\n4\n5\n6\n", {1, 2, 3, 2, 4, 5, 3, 5, 6});
  check("array real skew-symmetric\n3 3\n1\n2\n3\n", {0, -1, -2, 1, 0, -3, 2, 3, 0});
}

TEST_CASE("a damaged or ambiguous Matrix Market file is refused with its line", "[pagerank]") {
  const auto refuses = [](std::string_view rest, std::string_view words) {
    return fails_with(words, [&] { return read(fmt::format("%%MatrixMarket matrix coordinate {}", rest)); });
  };
  CHECK(refuses("complex general\n1 1 0\n", "graph.mtx:1: 'complex'"));
  CHECK(refuses("real\n1 1 0\n", "must start with"));
  CHECK(refuses("real general\n2 2\n", ":2: expected the sizes"));
  CHECK(refuses("real general\n1e10 2 0\n", "number of rows"));
  CHECK(refuses("real general\n2 2 1\n0 1 1\n", ":3: the row is 0"));
  CHECK(refuses("real general\n2 2 1\n1 1.5 1\n", "the column is 1.5"));
  CHECK(refuses("real general\n2 2 1\n1 1 1,5\n", "'1,5'"));
  CHECK(refuses("real general\n2 2 1\n1 1 nan\n", "finite"));
  CHECK(refuses("real general\n2 2 1\n1 1\n", "row column value"));
  CHECK(refuses("pattern general\n2 2 1\n1 1 3\n", "'row column'"));
  CHECK(refuses("real general\n2 2 100000000000\n1 1 1\n", "ends after 1 of"));
  CHECK(refuses("real general\n2 2 1\n1 1 1\n2 2 1\n", ":4: there is more"));
  CHECK(refuses("real symmetric\n2 3 0\n", "square"));
  CHECK(refuses("real symmetric\n2 2 2\n1 2 1\n2 1 1\n", "both (2, 1) and (1, 2)"));
  CHECK(refuses(std::string(2000, 'x'), "longer than"));
  CHECK(fails_with("compressed", [] { return read({"\x1F\x8B\x08\0", 4}); }));
  CHECK(fails_with("must start with", [] { return read(""); }));
  CHECK(fails_with("cannot read", [] { return examples::read_matrix_market("no such file"); }));
}
