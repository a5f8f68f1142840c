"""The server: wires the round machine, the tensors and the store together, and exports metrics."""
