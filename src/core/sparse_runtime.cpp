#include <dtensor/passes/sparse_steps.ipp>
#include <dtensor/runtime/batch.ipp>
#include <dtensor/runtime/sparse_run.ipp>
#include <dtensor/tensor/sparse.ipp>
