# Training in int8: all three matmuls of a layer, with a scale for each row and column.
version: 1
target: xla
rules:
  - match: "*"
    ops: [dense, conv, experts]
    weights: {format: int8}
    activations: {format: int8}
    gradients: {format: int8, stochastic: true}
