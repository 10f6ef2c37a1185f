#include <dtensor/passes/lower.ipp>
#include <dtensor/passes/rendezvous.ipp>
