"""One package per back end. Each has `build(operands, problem, device)`, which returns a runner."""
