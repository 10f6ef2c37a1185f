#include <dtensor/passes/planner.ipp>
