#if __has_include(<catch2/catch_session.hpp>)
#include <catch2/catch_session.hpp>
#include <catch2/interfaces/catch_interfaces_capture.hpp>
#else
#define CATCH_CONFIG_RUNNER
#include <catch2/catch.hpp>
#endif

#include <filesystem>
#include <iostream>

#include "skip.hpp"

namespace {

constexpr int skipped_exit_code = 77;
bool skipped_any = false;

}  // namespace

bool dtensor::testing::skip_without(const std::string& path) {
  if (std::filesystem::exists(path)) return false;
  std::cout << "SKIPPED: " << Catch::getResultCapture().getCurrentTestName() << ": " << path << " is absent\n";
  skipped_any = true;
  return true;
}

int main(int argc, char** argv) {
  if (Catch::Session().run(argc, argv) != 0) return 1;
  return skipped_any ? skipped_exit_code : 0;
}
