"""The native engine: C++ for data in a CPU's memory, and its adapter."""
