#include <dtensor/passes/lower.ipp>
