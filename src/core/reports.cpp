#include <dtensor/function/explain.ipp>
#include <dtensor/runtime/report.ipp>
#include <dtensor/sharding/diagram.ipp>
