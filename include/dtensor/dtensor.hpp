// All that a user of the CPU backend, or of a backend of their own, needs.
#pragma once
#include <dtensor/backends/cpu.hpp>
#include <dtensor/function/compile.hpp>
#include <dtensor/function/explain.hpp>
#include <dtensor/function/grad.hpp>
#include <dtensor/function/map_shards.hpp>
#include <dtensor/function/split.hpp>
#include <dtensor/io/checkpoint.hpp>
#include <dtensor/io/reports.hpp>
#include <dtensor/io/manager.hpp>
#include <dtensor/io/save.hpp>
#include <dtensor/ops/convolution.hpp>
#include <dtensor/ops/creation.hpp>
#include <dtensor/ops/elementwise.hpp>
#include <dtensor/ops/index.hpp>
#include <dtensor/ops/linalg.hpp>
#include <dtensor/ops/nn.hpp>
#include <dtensor/ops/random.hpp>
#include <dtensor/ops/reduce.hpp>
#include <dtensor/ops/relayout.hpp>
#include <dtensor/ops/shape.hpp>
#include <dtensor/ops/shape_of.hpp>
#include <dtensor/ops/sort.hpp>
#include <dtensor/runtime/dry_run.hpp>
#include <dtensor/sharding/tensorflow_text.hpp>
#include <dtensor/sharding/xla_text.hpp>
#include <dtensor/tensor/data.hpp>
#include <dtensor/tensor/resource.hpp>
#include <dtensor/tensor/scopes.hpp>
#include <dtensor/tensor/tree.hpp>
#include <dtensor/train/gradients.hpp>
#include <dtensor/train/optimizer.hpp>
#include <dtensor/train/pipeline.hpp>

#ifndef DTENSOR_COMPILED
#include <dtensor/definitions.hpp>
#endif
