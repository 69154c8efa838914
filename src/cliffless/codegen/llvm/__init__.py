"""The kernel IR as LLVM IR, for every target."""
